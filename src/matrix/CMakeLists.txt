dstrain_library(matrix TORCH SOURCES comparison.cpp outcome.cpp section.cpp trial.cpp
  USES dstrain_engine nlohmann_json::nlohmann_json utf8proc::utf8proc)
