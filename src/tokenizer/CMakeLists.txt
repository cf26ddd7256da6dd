dstrain_library(tokenizer
  SOURCES added_tokens.cpp bpe.cpp characters.cpp decoder.cpp files.cpp normalizer.cpp older_files.cpp
          pipeline.cpp post_processor.cpp pre_tokenizer.cpp tokenizer.cpp tokenizer_config.cpp vocabulary.cpp
          wordpiece.cpp
  USES dstrain_base nlohmann_json::nlohmann_json utf8proc::utf8proc)
