# Finds nvcc and chooses the GPU architectures. Sets WEIGHTCAST_HAS_CUDA and WEIGHTCAST_CUDART.

set(WEIGHTCAST_HAS_CUDA OFF)
if(NOT WEIGHTCAST_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT WEIGHTCAST_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "WEIGHTCAST_CUDA is on, but no working nvcc was found: put it on PATH or set CUDACXX")
  endif()
  message(STATUS "No nvcc: building the host back end alone")
  return()
endif()

# Machine code for each architecture that this toolkit knows, and PTX for later ones.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  set(CMAKE_CUDA_ARCHITECTURES 90-virtual)
  foreach(architecture 75 80 86 89 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

# The PTX stays plain text, for the simulator to interpret. The host flags drop libstdc++.
set(cuda_flags --no-compress -Xcompiler=-fno-exceptions,-fno-threadsafe-statics)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
set(WEIGHTCAST_HAS_CUDA ON)
set(WEIGHTCAST_CUDART CUDA::cudart_static)
