# The reducer and the moving average.

set(kit kit.c ../kernels/reference.c)
weightcast_test(reducer SOURCES ${kit} arithmetic.c average.c means.c sums.c workers.c ON host sim gpu)
weightcast_test(reducer_gpu SOURCES ${kit} cost.c ON sim)
weightcast_sweep(reducer_faults SOURCES kit.c ../kernels/reference.c faults.c HOST 150 SIM 12)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_test(cublas SOURCES cublas.c ON host)
  weightcast_test(cublas_teeth SOURCES teeth.c ON sim)
  foreach(program reducer_sim reducer_gpu_sim reducer_faults cublas_teeth_sim)
    target_link_libraries(test_${program} PRIVATE gpusim_cublas)
  endforeach()
endif()
