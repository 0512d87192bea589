weightcast_command_test(inspect SOURCES inspect.c ../channel/weights.c ON host sim)
weightcast_test(reclaim SOURCES reclaim.c ON host)
weightcast_test(inspect_damage SOURCES damage.c ON host)
target_link_options(test_inspect_damage PRIVATE LINKER:--wrap=wc_file_map)
