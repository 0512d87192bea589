weightcast_command_test(inspect SOURCES inspect.c ../channel/weights.c ON host sim)
