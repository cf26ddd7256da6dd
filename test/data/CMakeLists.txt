dstrain_test(data
  SOURCES cifar_test.cpp sample_order_test.cpp splits_test.cpp squad_dataset_test.cpp
          squad_reader_test.cpp text_test.cpp
  USES dstrain_data)

# The Python tests' view of the library.
add_executable(dump_data dump_data.cpp)
target_link_libraries(dump_data PRIVATE dstrain_data)
set_target_properties(dump_data PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
