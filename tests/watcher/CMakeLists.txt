# Waiting for versions on a file descriptor.

weightcast_test(watcher SOURCES ../relay/job.c keys.c promises.c ON host sim)
weightcast_sweep(watcher_faults SOURCES ../relay/job.c keys.c faults.c HOST 12)

foreach(program IN ITEMS watcher watcher_sim)
  if(TARGET test_${program})
    target_link_libraries(test_${program} PRIVATE test_witness)
    target_link_options(test_${program} PRIVATE LINKER:--wrap=syscall)
  endif()
endforeach()
