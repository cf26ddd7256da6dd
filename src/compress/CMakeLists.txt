dstrain_library(compress TORCH
  SOURCES compressed_optimizer.cpp frozen_unit.cpp sign_all_reduce.cpp timetable.cpp
  USES dstrain_zero)
