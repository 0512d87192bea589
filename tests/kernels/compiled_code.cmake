# Compiles one CUDA source for every architecture, and fails unless its kernels keep to registers
# and have 128-bit loads and stores. The machine code is read too if cuobjdump is there.
#   cmake -D NVCC=... -D ROOT=... -D SOURCE=... -D FOLDER=... -D ARCHITECTURES=75,80 -P THIS_FILE

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output ERROR_VARIABLE output RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${ARGN}\n${output}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(check text_name WANTS wanted REFUSES refused)
  foreach(pattern IN LISTS wanted)
    if(NOT ${text_name} MATCHES "${pattern}")
      message(FATAL_ERROR "sm_${architecture}: the ${text_name} lacks ${pattern}")
    endif()
  endforeach()
  if(${text_name} MATCHES "${refused}")
    message(FATAL_ERROR "sm_${architecture}: the ${text_name} has ${CMAKE_MATCH_0}")
  endif()
endfunction()

cmake_path(GET NVCC PARENT_PATH toolkit)
cmake_path(GET SOURCE STEM stem)
find_program(cuobjdump cuobjdump HINTS ${toolkit})
find_program(nvdisasm nvdisasm HINTS ${toolkit})
if(NOT cuobjdump OR NOT nvdisasm)
  message("skipped: the machine code, for want of cuobjdump and nvdisasm; the PTX is checked")
endif()
file(MAKE_DIRECTORY ${FOLDER})
string(REPLACE "," ";" architectures ${ARCHITECTURES})

foreach(architecture IN LISTS architectures)
  run(${NVCC} -std=c++17 -O3 -I${ROOT} -I${ROOT}/include -I${ROOT}/src -arch=sm_${architecture}
      -Xptxas=-v --keep --keep-dir ${FOLDER} -cubin ${SOURCE} -o ${FOLDER}/code.cubin)
  set(report "${output}")
  check(report WANTS " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
        REFUSES "[1-9][0-9]* bytes (stack frame|spill|lmem)")
  file(READ ${FOLDER}/${stem}.ptx ptx)
  check(ptx WANTS "ld\\.global(\\.nc)?\\.(v4\\.[ubf]32|v2\\.[ubf]64);st\\.global\\.(v4\\.[ubf]32|v2\\.[ubf]64)"
        REFUSES "\\.local|[ \t](bar\\.sync|barrier\\.|shfl\\.)")
  if(report MATCHES "'wc_copy_kernel'[^U]*Used ([0-9]+) registers" AND CMAKE_MATCH_1 GREATER 48)
    message(FATAL_ERROR "sm_${architecture}: the lean kernel takes ${CMAKE_MATCH_1} registers")
  endif()
  if(cuobjdump AND nvdisasm)
    run(${cuobjdump} -sass ${FOLDER}/code.cubin)
    set(machine_code "${output}")
    check(machine_code WANTS "LDG\\.E\\.128;STG\\.E\\.128" REFUSES " (LDL|STL)[ .]")
  endif()
  string(REGEX MATCHALL "[0-9]+ registers" registers "${report}")
  message(STATUS "sm_${architecture}: ${registers}, no spills, 128-bit loads and stores")
endforeach()
