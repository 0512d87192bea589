# Relays: over a link of the tests' own, over NCCL, and as a command.

set(common wire.c job.c)
weightcast_test(relay SOURCES ${common} pair.c protocol.c versions.c usage.c ON host sim gpu)
weightcast_test(relay_changes SOURCES ${common} pair.c model.c changes.c histories.c ON host sim gpu)
weightcast_sweep(relay_faults SOURCES ${common} faults.c HOST 60 SIM 6)

if(NCCL_HEADER)
  weightcast_test(relay_nccl SOURCES job.c model.c nccl.c ON sim)
  target_link_libraries(relay_nccl_objects PRIVATE ncclsim)
  target_link_libraries(test_relay_nccl_sim PRIVATE ncclsim)
  target_link_options(test_relay_nccl_sim PRIVATE LINKER:--wrap=syscall)
  weightcast_test(relay_pip SOURCES pip.c ON sim)
  target_compile_definitions(relay_pip_objects PRIVATE NCCL_STAND_IN="$<TARGET_FILE:ncclsim>")
  target_link_options(test_relay_pip_sim PRIVATE LINKER:--wrap=dlopen)
  add_dependencies(test_relay_pip_sim ncclsim)
  weightcast_command_test(relay_command SOURCES job.c command.c ON sim)
endif()

# The real library, loaded and no more.
if(WEIGHTCAST_HAS_CUDA)
  weightcast_test(relay_library SOURCES library.c ON host)
endif()

foreach(program IN ITEMS relay relay_sim relay_changes relay_changes_sim
                         relay_nccl_sim relay_command_sim)
  if(TARGET test_${program})
    target_link_libraries(test_${program} PRIVATE test_witness)
  endif()
endforeach()
