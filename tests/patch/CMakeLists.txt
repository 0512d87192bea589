# Whole patches. tests/kernels has the code of one piece, and tests/fuzz any bytes.

weightcast_test(patch SOURCES patches.c ../kernels/steps.c ON host)
target_link_libraries(test_patch PRIVATE weightcast_static)
set_tests_properties(patch.host PROPERTIES WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/fixtures)
