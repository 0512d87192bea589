cmake_minimum_required(VERSION 3.25)

# The release is stated once, in the public header. pyproject.toml reads it there too.
file(STRINGS include/weightcast/base.h release REGEX "^#define WCAST_VERSION_[A-Z]+ [0-9]+$")
list(TRANSFORM release REPLACE ".* " "")
list(JOIN release . release)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/weightcast/base.h)

project(weightcast VERSION ${release} LANGUAGES C
        DESCRIPTION "Broadcasts model weights from a learner to actor processes")

set(WEIGHTCAST_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO when nvcc is found")
set(WEIGHTCAST_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
option(WEIGHTCAST_TESTS "Build the tests and benchmarks" OFF)
option(WEIGHTCAST_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${WEIGHTCAST_WERROR})

# Without contraction the host rounds exactly where the CUDA kernels do. A square root that must set
# errno cannot be vectorised.
set(c_flags -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -ffp-contract=off
    -fno-math-errno)
if(WEIGHTCAST_SANITIZE)
  list(APPEND c_flags -fsanitize=${WEIGHTCAST_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${WEIGHTCAST_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
add_compile_definitions(_GNU_SOURCE)
include_directories(include src .)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib) # in a wheel, wherever it was built
endif()
include(GNUInstallDirs)
find_package(Threads REQUIRED)
include(cmake/cuda.cmake)

# Each source is compiled once; the tests link these same objects against the simulator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     src/*.c kernels/*.c kernels/*.cu)
list(FILTER sources EXCLUDE REGEX "^src/(cli|python)/")
if(WEIGHTCAST_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/no_cuda\\.c$")
else()
  list(FILTER sources EXCLUDE REGEX "/cuda/")
endif()
add_library(weightcast_objects OBJECT ${sources})
target_include_directories(weightcast_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

# A library of those objects, with `runtime` as its CUDA runtime.
function(weightcast_library target type runtime)
  add_library(${target} ${type} $<TARGET_OBJECTS:weightcast_objects>)
  target_link_libraries(${target} PRIVATE ${runtime} Threads::Threads ${CMAKE_DL_LIBS} m)
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE C)
endfunction()

weightcast_library(weightcast SHARED "${WEIGHTCAST_CUDART}")
weightcast_library(weightcast_static STATIC "${WEIGHTCAST_CUDART}")
set_target_properties(weightcast PROPERTIES SOVERSION 0)
set_target_properties(weightcast_static PROPERTIES OUTPUT_NAME weightcast)
# Worker threads outlive the calls that start them, so the code must never be unloaded.
target_link_options(weightcast PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:-z,nodelete)

add_subdirectory(src/cli)
include(cmake/install.cmake)

if(WEIGHTCAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

# A sanitized extension module cannot be loaded by an ordinary interpreter.
if(SKBUILD OR (WEIGHTCAST_TESTS AND NOT WEIGHTCAST_SANITIZE))
  add_subdirectory(src/python)
endif()
