# Long runs, in their short forms. `make soak` sets SOAK_KILLS and SOAK_PUBLISHES for the full ones.

weightcast_test(soak SOURCES kills.c flat.c readers.c ON host sim gpu)
foreach(program test_soak test_soak_sim)
  if(TARGET ${program})
    target_link_libraries(${program} PRIVATE test_witness)
  endif()
endforeach()
foreach(test soak.host soak.sim)
  if(TEST ${test})
    set_property(TEST ${test} APPEND PROPERTY LABELS soak)
  endif()
endforeach()
