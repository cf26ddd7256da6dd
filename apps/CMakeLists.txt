dstrain_library(commands TORCH
  SOURCES check.cpp eval.cpp export.cpp matrix.cpp models.cpp plan.cpp predict.cpp prepare.cpp report.cpp schema.cpp shared.cpp
          train.cpp trained_model.cpp verify.cpp
  USES dstrain_engine dstrain_matrix dstrain_predict dstrain_report)

add_executable(dstrain main.cpp)
target_compile_definitions(dstrain PRIVATE DSTRAIN_VERSION="${PROJECT_VERSION}")
target_link_libraries(dstrain PRIVATE dstrain_commands CLI11::CLI11)
set_target_properties(dstrain PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
