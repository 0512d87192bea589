# Puts PyTorch's CUDA build on the simulator, in every Python that has python-sim on its path.
#
# The one library has the driver's soname and the runtime's symbol version, and so stands for both.

set(versions ${CMAKE_CURRENT_BINARY_DIR}/versions.map)
file(CONFIGURE OUTPUT ${versions} CONTENT "libcudart.so.${CUDAToolkit_VERSION_MAJOR} { *; };\n")

add_library(gpusim_pytorch SHARED shim.c)
target_link_libraries(gpusim_pytorch PRIVATE gpusim)
target_link_options(gpusim_pytorch PRIVATE LINKER:--version-script=${versions})
set_target_properties(gpusim_pytorch PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      C_VISIBILITY_PRESET default)

file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/python-sim/sitecustomize.py
     INPUT ${CMAKE_CURRENT_SOURCE_DIR}/sitecustomize.py)
