# Only this file is compiled with OpenMP, under which the precompiled header would not match.
add_library(dstrain_data_parallel OBJECT parallel.cpp)
target_link_libraries(dstrain_data_parallel PRIVATE dstrain_options OpenMP::OpenMP_CXX)

dstrain_library(data EXCEPT parallel.cpp table/parquet/module.cpp
                USES dstrain_base dstrain_jinja dstrain_tokenizer csv::csv utf8proc::utf8proc ${OpenMP_CXX_LIBRARIES} ${CMAKE_DL_LIBS})
target_sources(dstrain_data PRIVATE $<TARGET_OBJECTS:dstrain_data_parallel>)

# Only this module links Arrow. The program loads it for a Parquet file.
if(TARGET arrow::parquet)
  add_library(dstrain_parquet MODULE table/parquet/module.cpp)
  target_link_libraries(dstrain_parquet PRIVATE dstrain_options arrow::parquet)
  set_target_properties(dstrain_parquet PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/dstrain INSTALL_RPATH $ORIGIN)
  add_dependencies(dstrain_data dstrain_parquet)
endif()
