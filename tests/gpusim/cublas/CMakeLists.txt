# The stand-in for cuBLAS. It has the real one's soname, so once a program has loaded it, by linking
# or with ctypes, the library's own dlopen finds it.

add_library(gpusim_cublas SHARED cublas.c)
target_link_libraries(gpusim_cublas PRIVATE gpusim m)
target_link_options(gpusim_cublas INTERFACE LINKER:--no-as-needed)
set_target_properties(gpusim_cublas PROPERTIES OUTPUT_NAME cublas C_VISIBILITY_PRESET default
                      SOVERSION ${CUDAToolkit_VERSION_MAJOR})
