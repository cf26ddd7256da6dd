dstrain_library(data
  SOURCES cache.cpp cache_file.cpp cifar.cpp containers.cpp corpus.cpp corpus_builder.cpp corpus_format.cpp
          documents.cpp entities.cpp file_notes.cpp first_release.cpp folder_listing.cpp framing.cpp json_lines.cpp
          masking.cpp parallel.cpp sample_order.cpp split_names.cpp splits.cpp squad_answers.cpp squad_dataset.cpp
          squad_files.cpp squad_locate.cpp squad_reader.cpp squad_score.cpp squad_tables.cpp synthetic.cpp
          table_cache.cpp text_file.cpp token_cache.cpp token_file.cpp
  USES dstrain_base dstrain_tokenizer utf8proc::utf8proc)
