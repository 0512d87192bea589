# A project of somebody else's, which uses the installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer C CXX)
find_package(weightcast 0.1 REQUIRED) # as one written for the first release would ask
add_compile_definitions(FOUND_MAJOR=${weightcast_VERSION_MAJOR} FOUND_MINOR=${weightcast_VERSION_MINOR}
                        FOUND_PATCH=${weightcast_VERSION_PATCH} FOUND="${weightcast_VERSION}")

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 11)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON) # so that a warning in the headers counts
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

foreach(language c cpp)
  add_executable(${language}_shared main.${language})
  target_link_libraries(${language}_shared weightcast::weightcast)
  if(TARGET weightcast::weightcast_static)
    add_executable(${language}_static main.${language})
    target_link_libraries(${language}_static weightcast::weightcast_static)
  endif()
endforeach()

# It has no search path of its own, as if it were installed on another machine.
add_library(extension MODULE extension.c)
target_link_libraries(extension weightcast::weightcast)
set_target_properties(extension PROPERTIES SKIP_BUILD_RPATH ON)
