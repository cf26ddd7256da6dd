dstrain_library(models TORCH
  SOURCES bert.cpp flops.cpp footprint.cpp gpt.cpp hub_config.cpp model.cpp registry.cpp resnet.cpp usage.cpp
  USES dstrain_ops nlohmann_json::nlohmann_json)
