dstrain_library(checkpoint
  SOURCES checksum.cpp export.cpp hub_cache.cpp inventory.cpp manifest.cpp part_writer.cpp pretrained.cpp reader.cpp safetensors.cpp
          safetensors_header.cpp shelf.cpp tensor_spec.cpp
  USES dstrain_base nlohmann_json::nlohmann_json xxhash::headers)
