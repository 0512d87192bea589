# The conformance suite: the same programs on the host, the simulator and a real GPU.
weightcast_test(channel SOURCES weights.c versions.c tensors.c lifetime.c meta.c
                slots.c pairings.c placings.c
                overwrite.c streamed.c regions.c restarts.c ON host sim gpu)
weightcast_test(stress SOURCES weights.c stress.c ON host sim gpu)
weightcast_test(early_wake SOURCES weights.c early_wake.c ON host)
weightcast_test(window SOURCES weights.c window.c ON host sim gpu)
weightcast_test(growth SOURCES weights.c growth.c roster.c ../faults/usage.c ON host)
target_link_options(test_growth PRIVATE LINKER:--wrap=posix_fallocate,--wrap=fcntl)
# What only the simulator can count, hold back or break.
weightcast_test(channel_gpu SOURCES weights.c placings.c order.c fallbacks.c pinning.c queues.c cost.c
                device_slots.c orphans.c spread.c ../../bench/models.c ON sim)

# channel_gpu_cases(NAME GPUS CASE...) runs cases of channel_gpu that use none of those controls on
# real GPUs. NAME.unaided.sim shows without a GPU that each of them exists and needs no control.
function(channel_gpu_cases name gpus)
  set(cases ${gpus} ${ARGN})
  list(LENGTH cases count)
  add_test(NAME ${name}.gpu COMMAND sh -c "\"$0\" ${gpus} && exec \"$0\" \"$@\""
           $<TARGET_FILE:test_channel_gpu> ${ARGN})
  set_tests_properties(${name}.gpu PROPERTIES LABELS gpu SKIP_RETURN_CODE 77
                       ENVIRONMENT TEST_ON_GPU=1)
  add_test(NAME ${name}.unaided.sim COMMAND test_channel_gpu_unaided ${cases})
  set_tests_properties(${name}.unaided.sim PROPERTIES LABELS sim ENVIRONMENT TEST_ON_GPU=1
                       PASS_REGULAR_EXPRESSION "\n${count} passed, 0 failed, 0 skipped")
endfunction()

if(TARGET channel_gpu_objects)
  foreach(program test_channel_gpu test_channel_gpu_unaided)
    add_executable(${program} $<TARGET_OBJECTS:channel_gpu_objects> ../../bench/gpu/no_controls.c)
    set_target_properties(${program} PROPERTIES LINKER_LANGUAGE C)
  endforeach()
  target_link_libraries(test_channel_gpu PRIVATE test_support weightcast_static ${WEIGHTCAST_CUDART} m)
  target_link_libraries(test_channel_gpu_unaided PRIVATE test_support weightcast_sim gpusim m)
  channel_gpu_cases(channel_gpu has_1_gpu
    the_learner_waits_for_its_own_stream_past_its_timeout
    a_pull_that_the_gpu_refuses_has_not_written_the_tensors_on_the_host
    a_cpu_actor_gets_the_last_version_and_follows_a_successor
    a_new_channel_serves_nothing_from_an_old_ones_mirror
    a_publisher_that_waits_for_a_slot_learns_that_their_owner_is_gone
    a_writer_lets_go_of_slots_that_were_given_back_without_claiming_one
    a_further_publisher_builds_on_the_version_that_a_finished_owner_left)
  channel_gpu_cases(channel_two_gpus has_2_gpus
    a_stream_that_one_gpu_refuses_leaves_every_tensor_as_it_was)
endif()
