# The conformance suite: the same programs on the host, the simulator and a real GPU.
weightcast_test(channel SOURCES weights.c versions.c tensors.c lifetime.c meta.c
                slots.c pairings.c placings.c
                overwrite.c streamed.c regions.c ON host sim gpu)
weightcast_test(stress SOURCES weights.c stress.c ON host sim gpu)
weightcast_test(window SOURCES weights.c window.c ON host sim gpu)
# What only the simulator can count, hold back or break.
weightcast_test(channel_gpu SOURCES weights.c placings.c order.c fallbacks.c pinning.c queues.c cost.c
                device_slots.c orphans.c spread.c ../../bench/models.c ON sim)
