# Bad input, random histories, and the fuzz targets: seeded here, under libFuzzer in `make fuzz`.

weightcast_test(refusals SOURCES refusals.c ON host)
target_link_libraries(test_refusals PRIVATE test_witness weightcast_static)
weightcast_test(histories SOURCES histories.c strided.c ../kernels/reference.c ON host sim gpu)

function(fuzz_target name runs)
  if(WEIGHTCAST_SANITIZE)
    math(EXPR runs "${runs} / 5")
  endif()
  weightcast_test(fuzz_${name} SOURCES ${name}.c mutate.c ON host)
  target_link_libraries(test_fuzz_${name} PRIVATE ${ARGN} weightcast_static)
  set_tests_properties(fuzz_${name}.host PROPERTIES ENVIRONMENT FUZZ_RUNS=${runs}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  if(WEIGHTCAST_SANITIZE MATCHES "fuzzer")
    add_executable(fuzz_${name} ${name}.c)
    target_link_libraries(fuzz_${name} PRIVATE ${ARGN} weightcast_static)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endif()
endfunction()

fuzz_target(safetensors 50000)
fuzz_target(index 30000)
fuzz_target(config 10000)
fuzz_target(segment 3000)
fuzz_target(patch 10000)
fuzz_target(listing 50000)
fuzz_target(log 3000)
