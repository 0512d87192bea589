weightcast_command_test(inspect SOURCES inspect.c ../channel/weights.c ON host sim)
weightcast_test(reclaim SOURCES reclaim.c ON host)
