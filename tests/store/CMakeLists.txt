# The stores behind remotes. Here the conformance suite runs on a folder. tests/python/test_stores.py
# runs it through real servers, and test_store_faults.py puts the driver before a faulty one.

weightcast_test(store SOURCES conformance.c folder.c addresses.c declarations.c kit.c ON host)

add_executable(store_driver driver.c)
target_link_libraries(store_driver PRIVATE weightcast_static ${WEIGHTCAST_CUDART})
