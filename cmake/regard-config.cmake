include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/regard-targets.cmake)
if(TARGET regard::cuda)
  find_package(CUDAToolkit QUIET) # Only a program that links it needs this.
endif()
