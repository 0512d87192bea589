# Relays: over a link of the tests' own, over NCCL, and as a command.

set(common wire.c job.c)
weightcast_test(relay SOURCES ${common} pair.c protocol.c runs.c versions.c usage.c ON host sim gpu)
weightcast_test(relay_changes SOURCES ${common} pair.c model.c changes.c histories.c ON host sim gpu)
weightcast_test(relay_silence SOURCES ${common} pair.c model.c silence.c ON host sim)
weightcast_sweep(relay_faults SOURCES ${common} faults.c HOST 60 SIM 6)
weightcast_sweep(relay_takeover SOURCES ${common} pair.c takeover.c HOST 20 SIM 2)

foreach(program IN ITEMS relay_silence relay_silence_sim)
  if(TARGET test_${program})
    target_link_options(test_${program} PRIVATE LINKER:--wrap=clock_gettime)
  endif()
endforeach()

# A GPU has the real NCCL, which needs no header and talks over loopback. The stand-in adds the
# cases that count or break its calls.
set(nccl_places gpu)
if(NCCL_HEADER)
  list(APPEND nccl_places sim)
endif()
weightcast_test(relay_nccl SOURCES job.c ranks.c crossing.c ON ${nccl_places})
if(TEST relay_nccl.gpu)
  set_property(TEST relay_nccl.gpu APPEND PROPERTY
               ENVIRONMENT NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0)
endif()

if(NCCL_HEADER)
  target_sources(test_relay_nccl_sim PRIVATE model.c nccl.c)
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
                         relay_silence relay_silence_sim
                         relay_nccl relay_nccl_sim relay_command_sim)
  if(TARGET test_${program})
    target_link_libraries(test_${program} PRIVATE test_witness)
  endif()
endforeach()
