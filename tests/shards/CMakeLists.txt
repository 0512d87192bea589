# Sharded learners, with each rank in a process, and where there are GPUs on a GPU, of its own.
weightcast_test(shards SOURCES rank.c versions.c mistakes.c ON host sim gpu)
weightcast_test(shards_gpu SOURCES rank.c streams.c ON sim)
weightcast_sweep(shards_faults SOURCES rank.c faults.c HOST 40 SIM 12)
