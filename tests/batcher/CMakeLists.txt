# The batcher: its promises, clients that die or stall, its GPU copies, and a fault at each step.

weightcast_test(batcher SOURCES games.c promises.c losses.c misuse.c ON host)
weightcast_test(batcher_copies SOURCES games.c copies.c ON host sim gpu)
weightcast_test(batcher_late SOURCES games.c late.c ON sim)
weightcast_sweep(batcher_faults SOURCES games.c faults.c HOST 100 SIM 8)

# For tests/python/test_batcher.py to run.
add_executable(example_game ${PROJECT_SOURCE_DIR}/docs/examples/batched_games/game.c)
target_link_libraries(example_game PRIVATE weightcast)
