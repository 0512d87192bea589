# What `cmake --install` puts in place. No installed file names the prefix, so the tree can move.
# In a wheel, the prefix is the Python package's folder.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/weightcast)

install(DIRECTORY include/weightcast TYPE INCLUDE)
if(SKBUILD)
  # A wheel cannot hold a symbolic link, so a linker script stands in for the one that -l finds.
  # It has no static library, which would put a second copy beside the package's.
  install(TARGETS weightcast EXPORT weightcast LIBRARY NAMELINK_SKIP
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  file(GENERATE OUTPUT wheel/libweightcast.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:weightcast>)\n")
  install(FILES ${PROJECT_BINARY_DIR}/wheel/libweightcast.so TYPE LIB)
  install(TARGETS weightcast_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  # `python -m weightcast` runs a copy inside the package, since installers differ in where they
  # put scripts, and PATH may lead to another release.
  install(TARGETS weightcast_cli DESTINATION bin)
  set(static_needs_cuda OFF)
else()
  set_target_properties(weightcast PROPERTIES VERSION ${PROJECT_VERSION})
  install(TARGETS weightcast weightcast_static EXPORT weightcast
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(TARGETS weightcast_cli)
  install(FILES LICENSE TYPE DOC)
  set(static_needs_cuda ${WEIGHTCAST_HAS_CUDA})
endif()

install(EXPORT weightcast NAMESPACE weightcast:: FILE weightcast-targets.cmake
        DESTINATION ${package_folder})
configure_file(cmake/weightcast-config.cmake.in weightcast-config.cmake @ONLY)
# A release keeps the API of the earlier ones with its major number, so it serves a request for them.
write_basic_package_version_file(weightcast-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/weightcast-config.cmake
              ${PROJECT_BINARY_DIR}/weightcast-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pc_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH pc_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH pc_lib ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
string(REGEX REPLACE "/$" "" pc_prefix ${pc_prefix})
if(static_needs_cuda)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  cmake_path(GET cudart PARENT_PATH cudart_folder)
  set(pc_cudart "-L${cudart_folder} -lcudart_static -lrt ")
endif()
configure_file(cmake/weightcast.pc.in weightcast.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/weightcast.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
