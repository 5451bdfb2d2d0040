# `cmake --install`, and what `find_package(regard)` reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/regard)
install(TARGETS regard regard_model EXPORT regard-targets)
install(DIRECTORY include/regard TYPE INCLUDE)
install(EXPORT regard-targets NAMESPACE regard:: DESTINATION ${package_dir})
write_basic_package_version_file(regard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/regard-config.cmake ${PROJECT_BINARY_DIR}/regard-config-version.cmake
  DESTINATION ${package_dir})
