option(DSTRAIN_FUZZ "Build fuzz_parsers, and instrument everything for it. Needs Clang; see scripts/fuzz" OFF)

add_library(dstrain_fuzz_targets STATIC chat_targets.cpp config_targets.cpp data_targets.cpp labelled_targets.cpp run_targets.cpp
            table_targets.cpp targets.cpp)
target_include_directories(dstrain_fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR}/test)
target_link_libraries(dstrain_fuzz_targets PUBLIC dstrain_checkpoint dstrain_config dstrain_data)

add_library(dstrain_fuzz_entry OBJECT libfuzzer.cpp)
target_link_libraries(dstrain_fuzz_entry PUBLIC dstrain_fuzz_targets)

if(DSTRAIN_FUZZ)
  target_compile_options(dstrain_options INTERFACE
    -O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  target_compile_definitions(dstrain_options INTERFACE _GLIBCXX_ASSERTIONS)
  # Instrumenting is slow, so of the larger libraries only the parsers are compiled.
  set(parsers matrix/section models/hub_config models/moe_options models/transformer_options tasks/columns tasks/max_length
              tasks/squad/keys monitor/metrics_file plan/limits report/confusion report/curves report/history
              report/runs)
  list(TRANSFORM parsers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
  target_sources(dstrain_fuzz_targets PRIVATE ${parsers})
  add_executable(fuzz_parsers)
  target_link_libraries(fuzz_parsers PRIVATE dstrain_fuzz_entry)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer,address,undefined)
else()
  target_link_libraries(dstrain_fuzz_targets PRIVATE dstrain_matrix dstrain_models dstrain_plan dstrain_report)
  dstrain_use_unity(dstrain_fuzz_targets)
  dstrain_skip_optimising(dstrain_fuzz_targets)
  dstrain_skip_optimising(dstrain_fuzz_entry)
  dstrain_test(fuzz SOURCES replay_test.cpp USES dstrain_fuzz_targets)
endif()
