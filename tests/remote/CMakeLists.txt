# Remotes, through a folder. tests/store has the stores themselves.

set(common world.c job.c stored.c)
weightcast_test(remote SOURCES ${common} disk.c pruning.c writers.c damage.c channels.c ON host)
weightcast_test(remote_kept SOURCES ${common} disk.c kept.c ON host sim gpu)
weightcast_test(remote_gpu SOURCES ${common} disk.c gpu_failures.c ON sim)
foreach(program IN ITEMS remote remote_kept remote_kept_sim remote_gpu_sim)
  if(TARGET test_${program})
    target_link_libraries(test_${program} PRIVATE test_witness)
    target_link_options(test_${program} PRIVATE
      LINKER:--wrap=wc_store_put,--wrap=wc_store_get,--wrap=wc_store_sync
      LINKER:--wrap=pwrite,--wrap=renameat)
  endif()
endforeach()

weightcast_test(remote_histories SOURCES ${common} histories.c ON host)
target_link_libraries(test_remote_histories PRIVATE test_witness)

weightcast_sweep(remote_faults SOURCES ${common} steps.c pusher_faults.c fetcher_faults.c HOST 6)
target_link_options(test_remote_faults PRIVATE LINKER:--wrap=wc_thread_start,--wrap=wc_store_get)
