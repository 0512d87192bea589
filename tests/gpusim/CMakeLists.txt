# The stand-in for cudart, and the tests of its own strictness.

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.c)
file(GLOB interpreter CONFIGURE_DEPENDS ptx/*.c)
add_library(gpusim SHARED ${runtime} ${interpreter})
target_include_directories(gpusim PUBLIC .)
target_link_libraries(gpusim PRIVATE Threads::Threads m)
# A symbol version of its own keeps callers from binding to a real cudart in the same process.
target_link_options(gpusim PRIVATE LINKER:--default-symver LINKER:-Bsymbolic LINKER:-z,nodelete)

# A warp's lanes become the host's vector lanes.
set(fast -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math)
if(NOT CMAKE_CROSSCOMPILING)
  list(APPEND fast -march=native)
endif()
set_source_files_properties(${interpreter} PROPERTIES COMPILE_OPTIONS "${fast}")
# These touch nothing but registers, under the one lock.
set_property(SOURCE ptx/integer.c ptx/float.c ptx/warp.c APPEND PROPERTY
             COMPILE_OPTIONS -fno-sanitize=thread)

add_subdirectory(nccl)

file(GLOB teeth CONFIGURE_DEPENDS teeth/*.c teeth/*.cu)
weightcast_test(gpusim SOURCES ${teeth} ON sim)
# TSan would sleep for a second at the end of many of the short processes.
set_property(TEST gpusim.sim PROPERTY
             ENVIRONMENT_MODIFICATION "TSAN_OPTIONS=string_append: atexit_sleep_ms=0")

add_subdirectory(cublas)
add_subdirectory(pytorch)
