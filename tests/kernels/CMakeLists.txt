set(root ${PROJECT_SOURCE_DIR})
set(suite casts.c layouts.c patches.c reference.c scene.c steps.c)
weightcast_test(kernels SOURCES ${suite} ON host sim gpu)
weightcast_test(kernel_traffic SOURCES traffic.c reference.c scene.c ${root}/bench/models.c ON sim)

weightcast_test(isa SOURCES isa.c ON host)
weightcast_test(workers SOURCES workers.c ON host)
target_link_options(test_workers PRIVATE LINKER:--wrap=pthread_create)

# What follows builds its own code, which no sanitizer would see.
if(WEIGHTCAST_SANITIZE)
  return()
endif()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  file(GLOB kernels CONFIGURE_DEPENDS ${root}/kernels/host/*.c)
  add_test(NAME kernels.neon WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMAND sh emulated.sh ${CMAKE_CURRENT_BINARY_DIR}/test_kernels_aarch64
      ${c_flags} -I${root} -I${root}/include -I${root}/src -I${root}/tests
      ${suite} ${kernels} ../support/check.c ../support/memory.c
      ${root}/src/base/status.c ${root}/src/base/text.c
      ${root}/src/base/workers.c ${root}/src/tensor/dtype.c)
  set_tests_properties(kernels.neon PROPERTIES LABELS host SKIP_RETURN_CODE 77)
endif()

if(WEIGHTCAST_HAS_CUDA)
  string(REGEX MATCHALL "[0-9]+" architectures "${CMAKE_CUDA_ARCHITECTURES}")
  list(REMOVE_DUPLICATES architectures)
  list(JOIN architectures "," architectures)
  foreach(kernel copy reduce)
    add_test(NAME compiled_code.${kernel}
      COMMAND ${CMAKE_COMMAND} -D NVCC=${CMAKE_CUDA_COMPILER} -D ROOT=${root}
        -D SOURCE=${root}/kernels/cuda/${kernel}.cu -D FOLDER=${CMAKE_CURRENT_BINARY_DIR}/${kernel}
        -D ARCHITECTURES=${architectures} -P ${CMAKE_CURRENT_SOURCE_DIR}/compiled_code.cmake)
    set_tests_properties(compiled_code.${kernel} PROPERTIES LABELS host)
  endforeach()
endif()
