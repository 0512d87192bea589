# NVTX's headers come with the CUDA toolkit.
if(WEIGHTCAST_HAS_CUDA)
  add_library(nvtx_recorder MODULE recorder.c)
  weightcast_test(nvtx SOURCES nvtx.c ../channel/weights.c ON host sim)
  target_compile_definitions(nvtx_objects PRIVATE RECORDER="$<TARGET_FILE:nvtx_recorder>")
endif()
