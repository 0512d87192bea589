# Sharded learners, with each rank in a process, and where there are GPUs on a GPU, of its own.
weightcast_test(shards SOURCES rank.c versions.c mistakes.c ON host sim gpu)
weightcast_test(shards_gpu SOURCES rank.c streams.c ON sim)
weightcast_sweep(shards_faults SOURCES rank.c faults.c HOST 40 SIM 12)

# Every failure is played: rank 1 maps the slots from a GPU that is not its current one.
if(TEST shards_faults.sim AND NOT WEIGHTCAST_SANITIZE)
  add_test(NAME shards_failures.sim COMMAND test_shards_faults a_rank_meets_a_failure)
  set_tests_properties(shards_failures.sim PROPERTIES LABELS sim
    ENVIRONMENT "SWEEP_ALL=1;TEST_ON_GPU=1")
endif()
