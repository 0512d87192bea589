# The stand-in for NCCL. A program that links it has it loaded, so the library's dlopen finds it
# before the real one. Without nccl.h it is empty, and NCCL counts as absent.

find_file(NCCL_HEADER nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_HEADER)
  add_library(ncclsim SHARED comm.c collectives.c)
  cmake_path(GET NCCL_HEADER PARENT_PATH nccl_folder)
  target_include_directories(ncclsim SYSTEM PUBLIC ${nccl_folder})
else()
  file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
  add_library(ncclsim SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
endif()
set_target_properties(ncclsim PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_include_directories(ncclsim PUBLIC .)
target_link_libraries(ncclsim PUBLIC gpusim)
target_link_options(ncclsim INTERFACE LINKER:--no-as-needed)
