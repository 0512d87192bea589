# The extension module. It keeps to the stable ABI of Python 3.10, so any later headers will do.

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND)
  message(STATUS "No Python 3.10 or later with headers: leaving out the Python package")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS ext/*/*.c)
add_library(python_objects OBJECT ${sources})
target_compile_definitions(python_objects PRIVATE Py_LIMITED_API=0x030a0000)
target_include_directories(python_objects PRIVATE ext)
target_include_directories(python_objects SYSTEM PRIVATE ${Python_INCLUDE_DIRS})

# build/PRESET/FOLDER/weightcast is the package over these libraries, its sources linked in.
function(weightcast_python target folder)
  set(package ${PROJECT_BINARY_DIR}/${folder}/weightcast)
  add_library(${target} MODULE $<TARGET_OBJECTS:python_objects>)
  target_link_libraries(${target} PRIVATE ${ARGN})
  # Hiding the archives' symbols keeps the static cudart apart from a framework's.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                        LIBRARY_OUTPUT_DIRECTORY ${package} LINKER_LANGUAGE C)
  # `python -m weightcast` finds the command in the package, as it does in a wheel.
  file(MAKE_DIRECTORY ${package}/bin)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/weightcast ${package}/bin/weightcast SYMBOLIC)
  add_dependencies(${target} weightcast_cli)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS weightcast/*.py)
  foreach(file IN LISTS files)
    file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR}/weightcast ${file})
    get_filename_component(parent ${package}/${name} DIRECTORY)
    file(MAKE_DIRECTORY ${parent})
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
  # vLLM and verl find their plug-ins in the metadata of installed packages, which this stands in for.
  set(project_file ${PROJECT_SOURCE_DIR}/pyproject.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${project_file})
  file(STRINGS ${project_file} plugins REGEX "^(.project.entry-points|weightcast = )")
  string(REGEX REPLACE "project.entry-points.|\"" "" plugins "${plugins}")
  string(REPLACE ";" "\n" plugins "${plugins}")
  file(WRITE ${package}_build-0.dist-info/METADATA "Name: weightcast-build\nVersion: 0\n")
  file(WRITE ${package}_build-0.dist-info/entry_points.txt "${plugins}\n")
endfunction()

# Installed, the module uses the shared library beside it, as users' own extensions do.
if(SKBUILD)
  weightcast_python(weightcast_python python weightcast)
  set_target_properties(weightcast_python PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS weightcast_python DESTINATION .)
  return()
endif()

weightcast_python(weightcast_python python weightcast_static)
add_test(NAME install.python_symbols COMMAND_EXPAND_LISTS
         COMMAND sh ${PROJECT_SOURCE_DIR}/tests/install/public_only.sh $<TARGET_OBJECTS:python_objects>)
set_tests_properties(install.python_symbols PROPERTIES LABELS host)
if(TARGET weightcast_sim)
  weightcast_python(weightcast_python_sim python-sim weightcast_sim gpusim)
  add_dependencies(weightcast_python_sim gpusim_pytorch)
endif()
