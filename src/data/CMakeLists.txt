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

# Linked statically or as headers, so that the binary can be copied to a cluster that lacks them.
foreach(library exif jpeg png webpdemux webp)
  find_library(DSTRAIN_${library}_LIBRARY NAMES lib${library}.a ${library} REQUIRED)
  target_link_libraries(dstrain_data PRIVATE ${DSTRAIN_${library}_LIBRARY})
endforeach()
target_link_libraries(dstrain_data PRIVATE ZLIB::ZLIB)
foreach(header libexif/exif-data.h jpeglib.h png.h webp/demux.h stb_image.h)
  string(MAKE_C_IDENTIFIER ${header} name)
  find_path(DSTRAIN_${name}_INCLUDE ${header} PATH_SUFFIXES stb REQUIRED)
  target_include_directories(dstrain_data SYSTEM PRIVATE ${DSTRAIN_${name}_INCLUDE})
endforeach()
# The decoders' headers define macros with common names, and the loops over pixels need the vectoriser.
set_source_files_properties(images/decoders.cpp images/resize.cpp PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(images/resize.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
