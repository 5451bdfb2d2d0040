# The shared libraries for other languages and runtimes. Each has all of Regard that it needs within it.
function(regard_interface target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${regard_SOURCE_DIR}/src/${folder}/*.cpp)
  add_library(${target} SHARED ${sources})
  regard_configure(${target})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${REGARD_UNITY} INTERFACE_COMPILE_FEATURES "")
  target_link_libraries(${target} PRIVATE regard)
  regard_export(${target} exports_${folder}.map)
endfunction()

regard_interface(regard_c c)
add_library(regard::c ALIAS regard_c)
target_compile_definitions(regard_c PRIVATE REGARD_C_BUILD REGARD_VERSION="${PROJECT_VERSION}")
target_include_directories(regard_c INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The interface only grows, so the 1 stays.
set_target_properties(regard_c PROPERTIES EXPORT_NAME c VERSION 1.0 SOVERSION 1)

regard_interface(regard_onnx onnx)
set_target_properties(regard_onnx PROPERTIES SUFFIX "${CMAKE_SHARED_MODULE_SUFFIX}") # On macOS too, it is .so.
