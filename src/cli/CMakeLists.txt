# The weightcast command. All but main() is a library, which the tests link too.

file(GLOB parts CONFIGURE_DEPENDS */*.c)
add_library(weightcast_cli_parts STATIC ${parts})

add_executable(weightcast_cli main.c)
target_link_libraries(weightcast_cli PRIVATE weightcast_cli_parts weightcast_static)
set_target_properties(weightcast_cli PROPERTIES
  OUTPUT_NAME weightcast RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINKER_LANGUAGE C)
