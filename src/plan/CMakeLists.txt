dstrain_library(plan TORCH
  SOURCES admission.cpp advice.cpp allocator.cpp anatomy.cpp estimate.cpp forecast.cpp forecast_report.cpp limits.cpp network.cpp
          output.cpp planner.cpp report.cpp room.cpp timeline.cpp
  USES dstrain_compress dstrain_config dstrain_models dstrain_monitor dstrain_zero)
