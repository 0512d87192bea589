# The programs that check.py runs, and their twins on the simulator.

include_directories(.. ${PROJECT_SOURCE_DIR}/tests)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})
add_library(gpu_rig OBJECT gpu_rig.c ../measure.c ../models.c ../rig.c)
add_library(gpu_bench_objects OBJECT copy.c)
add_library(gpu_probe_objects OBJECT probe_ipc.c probe_latency.c probe_pinning.c probe_capture.c)

foreach(program gpu_bench gpu_probe)
  set(objects $<TARGET_OBJECTS:${program}_objects> $<TARGET_OBJECTS:gpu_rig>)
  set(harness $<$<STREQUAL:${program},gpu_probe>:test_support>)
  add_executable(${program} ${objects})
  add_executable(${program}_sim ${objects})
  target_link_libraries(${program} PRIVATE ${harness} weightcast_static ${WEIGHTCAST_CUDART})
  target_link_libraries(${program}_sim PRIVATE ${harness} weightcast_sim gpusim)
  set_target_properties(${program} ${program}_sim PROPERTIES LINKER_LANGUAGE C)
endforeach()
