# Namespaces, resource limits, other users and forks.

weightcast_test(containers SOURCES namespaces.c limits.c forks.c ON host)
target_link_libraries(test_containers PRIVATE test_witness)

weightcast_test(cgroups SOURCES cgroups.c ON host sim)
foreach(program test_cgroups test_cgroups_sim)
  if(TARGET ${program})
    target_link_libraries(${program} PRIVATE test_witness)
    target_link_options(${program} PRIVATE LINKER:--wrap=fopen)
  endif()
endforeach()
