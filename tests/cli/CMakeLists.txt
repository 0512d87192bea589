# The command's parts, called directly, and the command itself, run as a user would.

weightcast_test(cli_parts SOURCES test_safetensors.c test_text.c test_atomic_file.c test_model.c
                                  files.c ON host)
target_link_libraries(test_cli_parts PRIVATE weightcast_cli_parts weightcast_static)
target_link_options(test_cli_parts PRIVATE LINKER:--wrap=openat)

if(TARGET gpusim)
  add_executable(weightcast_cli_sim ${PROJECT_SOURCE_DIR}/src/cli/main.c)
  target_link_libraries(weightcast_cli_sim PRIVATE weightcast_cli_parts weightcast_sim gpusim ncclsim)
  set_target_properties(weightcast_cli_sim PROPERTIES LINKER_LANGUAGE C)
endif()

# weightcast_command_test(NAME SOURCES file... ON host sim gpu)
# As weightcast_test, for tests that use run.h: on the simulator they run the command's twin.
function(weightcast_command_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;ON")
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  weightcast_test(${name} SOURCES ${test_SOURCES} ${here}/run.c ${here}/files.c ON ${test_ON})
  foreach(place IN LISTS test_ON)
    set(twin "")
    set(library weightcast_static)
    if(place STREQUAL "sim")
      set(twin _sim)
      set(library weightcast_sim)
    endif()
    if(TEST ${name}.${place})
      target_link_libraries(test_${name}${twin} PRIVATE weightcast_cli_parts ${library})
      add_dependencies(test_${name}${twin} weightcast_cli${twin})
      set_property(TEST ${name}.${place} APPEND PROPERTY ENVIRONMENT
                   TEST_COMMAND=$<TARGET_FILE:weightcast_cli${twin}>)
    endif()
  endforeach()
endfunction()

weightcast_command_test(cli SOURCES test_demo.c test_checkpoints.c ON host sim gpu)
weightcast_command_test(cli_host SOURCES test_usage.c test_failures.c ON host)
weightcast_command_test(cli_folders SOURCES test_folders.c test_metadata.c ON host)
set_property(TEST cli_folders.host APPEND PROPERTY ENVIRONMENT
             TEST_FIXTURES=${CMAKE_CURRENT_SOURCE_DIR}/fixtures)
weightcast_command_test(cli_configs SOURCES test_configs.c ON host)
target_link_options(test_cli_configs PRIVATE LINKER:--wrap=renameat,--wrap=unlink)
weightcast_command_test(cli_faults SOURCES test_gpu_faults.c ON sim)
