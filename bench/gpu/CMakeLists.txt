# The programs that check.py runs, and their twins on the simulator.

include_directories(.. ${PROJECT_SOURCE_DIR}/tests)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})
add_library(gpu_rig OBJECT gpu_rig.c ../measure.c ../models.c ../rig.c)
add_library(gpu_bench_objects OBJECT copy.c)
add_library(gpu_probe_objects OBJECT probe_ipc.c probe_latency.c probe_pinning.c probe_capture.c
                                     probe_release.c probe_vmm.c probe_word.cu)

foreach(program gpu_bench gpu_probe)
  set(objects $<TARGET_OBJECTS:${program}_objects> $<TARGET_OBJECTS:gpu_rig>)
  set(harness $<$<STREQUAL:${program},gpu_probe>:test_support>)
  add_executable(${program} ${objects})
  add_executable(${program}_sim ${objects})
  target_link_libraries(${program} PRIVATE ${harness} weightcast_static ${WEIGHTCAST_CUDART})
  target_link_libraries(${program}_sim PRIVATE ${harness} weightcast_sim gpusim)
  set_target_properties(${program} ${program}_sim PROPERTIES LINKER_LANGUAGE C)
endforeach()

# The fold against gemv, if the toolkit has cuBLAS.
if(TARGET CUDA::cublas)
  add_library(gpu_fold_objects OBJECT fold.c ../fold_rig.c)
  set(objects $<TARGET_OBJECTS:gpu_fold_objects> $<TARGET_OBJECTS:gpu_rig>)
  add_executable(gpu_fold ${objects})
  add_executable(gpu_fold_sim ${objects})
  target_link_libraries(gpu_fold PRIVATE weightcast_static ${WEIGHTCAST_CUDART} CUDA::cublas)
  target_link_libraries(gpu_fold_sim PRIVATE weightcast_sim gpusim gpusim_cublas)
  set_target_properties(gpu_fold gpu_fold_sim PROPERTIES LINKER_LANGUAGE C)
  add_test(NAME gpu_fold.sim COMMAND gpu_fold_sim 0.05)
  set_tests_properties(gpu_fold.sim PROPERTIES LABELS sim)
endif()
