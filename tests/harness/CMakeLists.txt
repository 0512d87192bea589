weightcast_test(harness SOURCES descriptors.c ON host)
