# The library as its users get it. A sanitized one needs its runtime, and is nobody's to install.

if(WEIGHTCAST_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()
set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME install.package COMMAND sh ${here}/package.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})
add_test(NAME install.symbols
         COMMAND sh ${here}/symbols.sh $<TARGET_FILE:weightcast> ${PROJECT_SOURCE_DIR}/include/weightcast)
add_test(NAME install.old_nvcc COMMAND sh ${here}/old_nvcc.sh ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR})
set_tests_properties(install.package install.symbols install.old_nvcc
                     PROPERTIES LABELS host SKIP_RETURN_CODE 77)
