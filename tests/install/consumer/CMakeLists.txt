# A project of somebody else's, which uses the installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer C CXX)
find_package(weightcast 0.1 REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 11)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON) # so that a warning in the headers counts
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

foreach(language c cpp)
  add_executable(${language}_shared main.${language})
  target_link_libraries(${language}_shared weightcast::weightcast)
  add_executable(${language}_static main.${language})
  target_link_libraries(${language}_static weightcast::weightcast_static)
endforeach()
