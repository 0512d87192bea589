# The stepped copy of the library, and weightcast_sweep(). See sweep.h.

set(stepped ${sources})
list(FILTER stepped INCLUDE REGEX "^src/")
list(TRANSFORM stepped PREPEND ${PROJECT_SOURCE_DIR}/)
set(stepped_cuda ${stepped})
list(FILTER stepped_cuda INCLUDE REGEX "/cuda/[^/]*$")
set_source_files_properties(${stepped_cuda} PROPERTIES COMPILE_DEFINITIONS STEP_CUDA)

add_library(stepped_objects OBJECT ${stepped})
target_compile_definitions(stepped_objects PRIVATE
  $<TARGET_PROPERTY:weightcast_objects,COMPILE_DEFINITIONS>)
target_include_directories(stepped_objects PRIVATE
  $<TARGET_PROPERTY:weightcast_objects,INCLUDE_DIRECTORIES>)
target_compile_options(stepped_objects PRIVATE -O0 -w -include ${CMAKE_CURRENT_LIST_DIR}/interpose.h
  -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
set_target_properties(stepped_objects PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# Leak checks, and weights that show whether they are whole. Other suites use them too.
add_library(test_witness STATIC faults/usage.c faults/payload.c)
target_link_libraries(test_witness PUBLIC test_support)

add_library(test_sweep STATIC faults/sweep.c faults/heap.c $<TARGET_OBJECTS:stepped_objects>
  "$<FILTER:$<TARGET_OBJECTS:weightcast_objects>,INCLUDE,weightcast_objects.dir/+(\\./)?kernels/>")
set_target_properties(test_sweep PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(test_sweep PUBLIC $<$<BOOL:${WEIGHTCAST_HAS_CUDA}>:gpusim> Threads::Threads
  ${CMAKE_DL_LIBS} m)

# weightcast_sweep(NAME SOURCES file... [HOST plays] [SIM plays])
# Builds test_NAME and registers NAME.host and NAME.sim, which play at most that many steps of each
# sweep, and a tenth as many under a sanitizer. A build with CUDA plays a quarter of the host's, since
# it has the simulator's too, and leaves the rest to `make test-host`. `make soak` plays them all.
function(weightcast_sweep name)
  cmake_parse_arguments(PARSE_ARGV 1 sweep "" "HOST;SIM" "SOURCES")
  if(NOT WEIGHTCAST_HAS_CUDA)
    unset(sweep_SIM)
  endif()
  add_executable(test_${name} ${sweep_SOURCES})
  target_link_libraries(test_${name} PRIVATE
    "$<LINK_GROUP:RESCAN,test_witness,test_support,test_sweep>")
  foreach(place IN ITEMS host sim)
    string(TOUPPER ${place} keyword)
    set(plays ${sweep_${keyword}})
    if(NOT plays)
      continue()
    elseif(WEIGHTCAST_SANITIZE)
      math(EXPR plays "(${plays} + 9) / 10")
    elseif(WEIGHTCAST_HAS_CUDA AND place STREQUAL "host")
      math(EXPR plays "(${plays} + 3) / 4")
    endif()
    add_test(NAME ${name}.${place} COMMAND test_${name})
    set_tests_properties(${name}.${place} PROPERTIES LABELS "${place};sweep" SKIP_RETURN_CODE 77
      ENVIRONMENT SWEEP_PLAYS=${plays})
    if(place STREQUAL "sim")
      set_property(TEST ${name}.${place} APPEND PROPERTY ENVIRONMENT TEST_ON_GPU=1)
    endif()
  endforeach()
endfunction()
