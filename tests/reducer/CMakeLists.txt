# The reducer and the moving average.

set(kit kit.c ../kernels/reference.c)
weightcast_test(reducer SOURCES ${kit} arithmetic.c average.c mean_std.c means.c moments.c sums.c
  workers.c ON host sim gpu)
weightcast_test(reducer_gpu SOURCES ${kit} cost.c ON sim)
weightcast_sweep(reducer_faults SOURCES kit.c ../kernels/reference.c faults.c HOST 400 SIM 12)
weightcast_sweep(mean_std_faults SOURCES kit.c ../kernels/reference.c mean_std_faults.c
  HOST 60 SIM 6)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_test(cublas SOURCES cublas.c ON host)
  weightcast_test(cublas_teeth SOURCES teeth.c ON sim)
  foreach(program reducer_sim reducer_gpu_sim reducer_faults cublas_teeth_sim)
    target_link_libraries(test_${program} PRIVATE gpusim_cublas)
  endforeach()
endif()

# The same arithmetic with NEON, under qemu. It builds its own code, which no sanitizer would see.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT WEIGHTCAST_SANITIZE)
  set(root ${PROJECT_SOURCE_DIR})
  set(library ${sources} src/device/no_cuda.c)
  list(REMOVE_DUPLICATES library)
  list(FILTER library INCLUDE REGEX
    "^(kernels/host|src/(base|shm|tensor|device|copy|patch|channel/[a-z]+|remote.*|reducer))/[^/]*$")
  list(TRANSFORM library PREPEND ${root}/)
  add_test(NAME reducer.neon WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMAND sh ../kernels/emulated.sh ${CMAKE_CURRENT_BINARY_DIR}/test_reducer_aarch64
      ${c_flags} -I${root} -I${root}/include -I${root}/src -I${root}/tests
      ${kit} arithmetic.c moments.c ${library}
      ../support/check.c ../support/memory.c)
  set_tests_properties(reducer.neon PROPERTIES LABELS host SKIP_RETURN_CODE 77)
endif()
