dstrain_test(data
  SOURCES cifar_test.cpp class_folders_test.cpp sample_order_test.cpp splits_test.cpp squad_dataset_test.cpp
          squad_reader_test.cpp text_test.cpp
  USES dstrain_data)

# The Python tests' view of the library.
foreach(program dump_data dump_images)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE dstrain_data)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
endforeach()
