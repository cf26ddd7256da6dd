# The libraries other than LibTorch, Arrow and CUDA. scripts/build installs them.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 REQUIRED)

# The CPU kernels share LibTorch's threads, so they link its OpenMP runtime where it brings one.
if(EXISTS ${DSTRAIN_TORCH_DIR}/lib/libgomp.so.1)
  set(OpenMP_gomp_LIBRARY ${DSTRAIN_TORCH_DIR}/lib/libgomp.so.1 CACHE FILEPATH "" FORCE)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Linked statically or as headers, so that the binary can be copied to a cluster that lacks them.
find_library(DSTRAIN_UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)
find_path(DSTRAIN_UTF8PROC_INCLUDE utf8proc.h REQUIRED)
add_library(utf8proc::utf8proc INTERFACE IMPORTED)
target_include_directories(utf8proc::utf8proc INTERFACE ${DSTRAIN_UTF8PROC_INCLUDE})
target_link_libraries(utf8proc::utf8proc INTERFACE ${DSTRAIN_UTF8PROC_LIBRARY})

find_library(DSTRAIN_PCRE2_LIBRARY NAMES libpcre2-8.a pcre2-8 REQUIRED)
find_path(DSTRAIN_PCRE2_INCLUDE pcre2.h REQUIRED)
add_library(pcre2::pcre2 INTERFACE IMPORTED)
target_include_directories(pcre2::pcre2 INTERFACE ${DSTRAIN_PCRE2_INCLUDE})
target_link_libraries(pcre2::pcre2 INTERFACE ${DSTRAIN_PCRE2_LIBRARY})

find_library(DSTRAIN_CSV_LIBRARY NAMES libcsv.a csv REQUIRED)
find_path(DSTRAIN_CSV_INCLUDE csv.h REQUIRED)
add_library(csv::csv INTERFACE IMPORTED)
target_include_directories(csv::csv INTERFACE ${DSTRAIN_CSV_INCLUDE})
target_link_libraries(csv::csv INTERFACE ${DSTRAIN_CSV_LIBRARY})

find_path(DSTRAIN_XXHASH_INCLUDE xxhash.h REQUIRED)
add_library(xxhash::headers INTERFACE IMPORTED)
target_include_directories(xxhash::headers INTERFACE ${DSTRAIN_XXHASH_INCLUDE})

# LibTorch's include folder may carry its own fmt, which would shadow the system's in some files only.
# Every file gets the same copy, which is compiled here.
find_path(DSTRAIN_FMT_INCLUDE fmt/format.h HINTS ${DSTRAIN_TORCH_DIR}/include REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${DSTRAIN_FMT_INCLUDE}/fmt ${PROJECT_BINARY_DIR}/include/fmt SYMBOLIC)
add_library(dstrain_fmt STATIC ${PROJECT_SOURCE_DIR}/src/base/fmt_library.cpp)
target_include_directories(dstrain_fmt SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/include)
