dstrain_library(base
  SOURCES cgroups.cpp files.cpp hash.cpp json_file.cpp log.cpp scratch_file.cpp shipped.cpp text.cpp units.cpp
  USES ZLIB::ZLIB nlohmann_json::nlohmann_json utf8proc::utf8proc xxhash::headers)
