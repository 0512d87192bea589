# Runs clang-tidy once on each C file of a configured build:
#   cmake -D BUILD=build/default -D JOBS=2 -P cmake/tidy.cmake
# A file that several targets compile would otherwise be checked once for each of them.

cmake_minimum_required(VERSION 3.25)

get_filename_component(BUILD ${BUILD} ABSOLUTE)
file(READ ${BUILD}/compile_commands.json commands)
string(REGEX MATCHALL "{\n[^\n]*\n[^\n]*\n  \"file\": \"[^\n]*\\.c\"[^}]*}" commands "${commands}")
set(files "")
set(kept "")
foreach(command IN LISTS commands)
  string(JSON file GET "${command}" file)
  if(NOT file IN_LIST files)
    list(APPEND files "${file}")
    list(APPEND kept "${command}")
  endif()
endforeach()
if(NOT files)
  message(FATAL_ERROR "${BUILD}/compile_commands.json names no C file")
endif()

list(JOIN kept ",\n" kept)
list(JOIN files "\n" files)
file(WRITE ${BUILD}/tidy/compile_commands.json "[${kept}]\n")
file(WRITE ${BUILD}/tidy/files "${files}\n")
execute_process(COMMAND xargs -d "\\n" -n 1 -P ${JOBS} clang-tidy --quiet -p ${BUILD}/tidy
                INPUT_FILE ${BUILD}/tidy/files ERROR_VARIABLE errors RESULT_VARIABLE failed)
if(failed)
  string(REGEX REPLACE "[0-9]+ warnings? generated.\n" "" errors "${errors}")
  message(FATAL_ERROR "clang-tidy failed\n${errors}")
endif()
