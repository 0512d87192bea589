add_executable(bench_copy copy.c flat.c measure.c models.c rig.c wake.c)
target_link_libraries(bench_copy PRIVATE weightcast_static)

# The quickest rows, for their count of wrong elements. No time is judged.
if(NOT WEIGHTCAST_SANITIZE)
  add_test(NAME bench_copy.host COMMAND bench_copy policy)
  set_tests_properties(bench_copy.host PROPERTIES LABELS host)
endif()

add_executable(bench_readers readers.c measure.c models.c rig.c)
target_link_libraries(bench_readers PRIVATE weightcast_static)

add_executable(bench_fold fold.c fold_rig.c flat.c measure.c models.c rig.c)
target_link_libraries(bench_fold PRIVATE weightcast_static)
add_test(NAME bench_fold.host COMMAND bench_fold 1)
set_tests_properties(bench_fold.host PROPERTIES LABELS host)

# Only this benchmark needs zstd.
find_package(zstd CONFIG QUIET)
if(zstd_FOUND)
  add_executable(bench_patch patch.c measure.c)
  target_link_libraries(bench_patch PRIVATE weightcast_static zstd::libzstd_shared)
endif()

if(WEIGHTCAST_HAS_CUDA)
  add_subdirectory(gpu)
endif()
