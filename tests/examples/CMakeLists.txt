# The C example, which tests/python/test_examples.py runs.
add_executable(example_actor ${PROJECT_SOURCE_DIR}/docs/examples/actor.c)
target_link_libraries(example_actor PRIVATE weightcast)
