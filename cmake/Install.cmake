# `cmake --install` and `cpack`. The installed tree can be moved:
#
#   bin/            dstrain, and links to the scripts
#   lib/dstrain/    LibTorch and NVIDIA's libraries, laid out as they came, because they find each other by relative paths;
#                   and Arrow, with the module that reads Parquet through it
#   share/dstrain/  configs/ and scripts/, laid out as in the checkout
#
# The components `libtorch` and `arrow` are the second, and `program` is all the rest.

# PyTorch's own builds bring all that they need, down to the OpenMP runtime. Others lean on their distribution.
file(GLOB torch_openmp ${DSTRAIN_TORCH_DIR}/lib/libgomp*.so*)
if(torch_openmp AND NOT IS_SYMLINK ${DSTRAIN_TORCH_DIR}/lib/libtorch_cpu.so)
  set(torch_stands_alone ON)
endif()
option(DSTRAIN_BUNDLE_TORCH "Install a copy of LibTorch, instead of using the one that was built with" ${torch_stands_alone})

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)

install(TARGETS dstrain RUNTIME DESTINATION bin)
install(DIRECTORY configs DESTINATION share/dstrain)
install(PROGRAMS scripts/download scripts/convert_bin.py DESTINATION share/dstrain/scripts)
install(FILES scripts/lib/common.sh scripts/lib/datasets.sh scripts/lib/datasets.txt scripts/lib/fetch.sh scripts/lib/hub.sh
        DESTINATION share/dstrain/scripts/lib)
install(PROGRAMS scripts/slurm/dstrain-slurm DESTINATION share/dstrain/scripts/slurm)
install(FILES scripts/slurm/one_node.sbatch scripts/slurm/many_nodes.sbatch DESTINATION share/dstrain/scripts/slurm)
install(FILES packaging/dstrain.bash DESTINATION share/bash-completion/completions RENAME dstrain)
install(FILES README.md LICENSE DESTINATION share/doc/dstrain)
install(FILES LICENSE DESTINATION share/doc/dstrain RENAME copyright)
install(DIRECTORY docs examples DESTINATION share/doc/dstrain)

function(dstrain_install_link name script)
  install(CODE "
    set(link \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bin/${name}\")
    file(CREATE_LINK ../share/dstrain/scripts/${script} \"\${link}\" SYMBOLIC)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES \"\${CMAKE_INSTALL_PREFIX}/bin/${name}\")")
endfunction()
dstrain_install_link(dstrain-download download)
dstrain_install_link(dstrain-slurm slurm/dstrain-slurm)

# Sets `out` to the folder's place under lib/dstrain, or to nothing if it is not bundled.
function(dstrain_bundled_place folder out)
  cmake_path(ABSOLUTE_PATH folder NORMALIZE)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${DSTRAIN_TORCH_DIR} OUTPUT_VARIABLE relative)
  set(${out} "" PARENT_SCOPE)
  if(DSTRAIN_BUNDLE_TORCH AND relative MATCHES "^(lib$|\\.\\./nvidia/)")
    cmake_path(SET place NORMALIZE torch/${relative})
    set(${out} ${place} PARENT_SCOPE)
  endif()
endfunction()

# Whole folders, because cuDNN and LibTorch open libraries that no linker lists.
function(dstrain_bundle_torch)
  set(folders ${DSTRAIN_TORCH_DIR}/lib)
  set(unused "libtorch_python|libtorch_cuda_linalg|test\\.so|libcusolverMg|\\.alt\\.so")
  if(EXISTS ${DSTRAIN_TORCH_DIR}/lib/libtorch_cuda.so)
    # A CUDA LibTorch's CPU half loads some of them too.
    file(GLOB wheels ${DSTRAIN_TORCH_DIR}/../nvidia/*/lib)
    list(APPEND folders ${wheels})
  endif()
  foreach(folder ${folders})
    dstrain_bundled_place(${folder} place)
    file(GLOB libraries ${folder}/*.so ${folder}/*.so.*)
    list(FILTER libraries EXCLUDE REGEX "(${unused})[^/]*$")
    install(FILES ${libraries} DESTINATION lib/dstrain/${place} COMPONENT libtorch)
  endforeach()
  file(GLOB wheels ${DSTRAIN_TORCH_DIR}/../torch-*.dist-info ${DSTRAIN_TORCH_DIR}/../nvidia_*.dist-info)
  foreach(wheel ${wheels})
    cmake_path(GET wheel STEM LAST_ONLY name)
    file(GLOB_RECURSE licences ${wheel}/[Ll][Ii][Cc][Ee][Nn]* ${wheel}/NOTICE*)
    install(FILES ${licences} DESTINATION share/doc/dstrain/licences/${name} COMPONENT libtorch)
  endforeach()
endfunction()

function(dstrain_set_library_path)
  foreach(library ${DSTRAIN_TORCH_DIR}/lib/libc10.so ${DSTRAIN_CUDART_LIBRARY} ${DSTRAIN_CUBLAS_LIBRARY}
                  ${DSTRAIN_NCCL_LIBRARY} ${MPI_CXX_LIBRARIES})
    cmake_path(GET library PARENT_PATH folder)
    dstrain_bundled_place(${folder} place)
    if(place)
      list(APPEND folders $ORIGIN/../lib/dstrain/${place})
    elseif(IS_DIRECTORY ${folder} AND NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
      list(APPEND folders ${folder})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES folders)
  set_property(TARGET dstrain APPEND PROPERTY INSTALL_RPATH ${folders})
endfunction()

if(DSTRAIN_BUNDLE_TORCH)
  dstrain_bundle_torch()
endif()
dstrain_set_library_path()

if(TARGET dstrain_parquet)
  install(TARGETS dstrain_parquet LIBRARY DESTINATION lib/dstrain COMPONENT arrow)
  install(FILES ${DSTRAIN_ARROW_LIBRARIES} DESTINATION lib/dstrain COMPONENT arrow)
  file(GLOB arrow_licences ${DSTRAIN_ARROW_DIR}-*.dist-info/licenses/*)
  install(FILES ${arrow_licences} DESTINATION share/doc/dstrain/licences/arrow COMPONENT arrow)
endif()

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_FILE_NAME dstrain-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The dstrain authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trains BERT, GPT and ResNet models from DeepSpeed configs")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "One program with ZeRO stages 0 to 3, offload and checkpoints that resume on any
number of ranks. It runs under mpirun or SLURM, and needs no Python.")
set(CPACK_THREADS 0)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# By hand: dpkg-shlibdeps would ask for a package of the GPU's driver, which the program can do without.
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE libc ERROR_QUIET)
string(REGEX MATCH "[0-9.]+" libc "${libc}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "openmpi-bin (>= 4), libc6 (>= ${libc}), libstdc++6, libgcc-s1, zlib1g")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "curl, unzip, ca-certificates, bash-completion")
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/([.][a-z_]*(git|cache)/|build|data/|runs/|scratch/)")
include(CPack)
