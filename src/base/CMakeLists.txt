dstrain_library(base
  SOURCES cgroups.cpp
          files.cpp hash.cpp log.cpp scratch_file.cpp shipped.cpp text.cpp units.cpp
  USES ZLIB::ZLIB utf8proc::utf8proc xxhash::headers)
