dstrain_library(config
  SOURCES batch_section.cpp data_section.cpp fingerprint.cpp keys.cpp layers.cpp memory_section.cpp model_section.cpp
          moe_section.cpp node.cpp optimizer_section.cpp parser.cpp precision_section.cpp quoting.cpp reference.cpp
          report.cpp resolve.cpp rule.cpp run_section.cpp schedule_section.cpp screen.cpp settings.cpp values.cpp
  USES dstrain_base nlohmann_json::nlohmann_json utf8proc::utf8proc)
