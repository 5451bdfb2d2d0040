# `cmake --install`, and what `find_package(regard)` and pkg-config read.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/regard)
install(TARGETS regard regard_model regard_c EXPORT regard-targets)
install(DIRECTORY include/regard TYPE INCLUDE)
install(EXPORT regard-targets NAMESPACE regard:: DESTINATION ${package_dir})
write_basic_package_version_file(regard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/regard-config.cmake ${PROJECT_BINARY_DIR}/regard-config-version.cmake
  DESTINATION ${package_dir})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/regard.pc.in regard.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/regard.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
