# Namespaces, resource limits, other users and forks.

weightcast_test(containers SOURCES namespaces.c limits.c forks.c ON host)
target_link_libraries(test_containers PRIVATE test_witness)
