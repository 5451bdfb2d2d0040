cmake_minimum_required(VERSION 3.25)
project(regard VERSION 0.1.0 DESCRIPTION "Attention and transformers for CPUs" LANGUAGES CXX)

option(REGARD_BUILD_CUDA "Build regard::cuda, which needs nvcc" OFF)
option(REGARD_BUILD_TESTS "Build the tests and examples" OFF)
option(REGARD_BUILD_EXPERIMENTS "Build the experiments" OFF)
option(REGARD_BUILD_FUZZER "With the tests, build the fuzzer, which needs Clang" OFF)
option(REGARD_BUILD_PYTHON "Build the Python extension" OFF)
option(REGARD_UNITY "Compile each folder as one unit, which takes half the time" ON)
option(REGARD_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
include(cmake/json.cmake)

# Settings for all of the project's own code. None of them reaches the library's users.
function(regard_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${regard_SOURCE_DIR}/src)
  # The kernels' results rest on IEEE rules, and on a * b + c being fused only where they ask.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wno-psabi -fno-fast-math -ffp-contract=off -fno-trapping-math
    $<$<BOOL:${REGARD_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    POSITION_INDEPENDENT_CODE ON)
endfunction()

# Limits what a shared library exports. The pool's threads never stop, so their code must outlive a dlclose.
function(regard_export target script)
  if(NOT WIN32 AND NOT APPLE)
    target_link_options(${target} PRIVATE
      LINKER:-z,nodelete LINKER:--version-script=${regard_SOURCE_DIR}/cmake/${script})
  endif()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cpp)
list(FILTER sources EXCLUDE REGEX "^src/(base/os/[a-z]+|c|cpu/targets|cuda|onnx)/")
if(WIN32)
  set(system_sources src/base/os/windows/file.cpp src/base/os/windows/system.cpp)
elseif(APPLE)
  set(system_sources src/base/os/posix/file.cpp src/base/os/posix/fork.cpp src/base/os/macos/system.cpp)
else()
  set(system_sources src/base/os/posix/file.cpp src/base/os/posix/fork.cpp src/base/os/linux/system.cpp)
endif()
add_library(regard ${sources} ${system_sources} src/cpu/targets/scalar.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  file(GLOB targets CONFIGURE_DEPENDS src/cpu/targets/avx*.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  file(GLOB targets CONFIGURE_DEPENDS src/cpu/targets/neon*.cpp)
endif()
target_sources(regard PRIVATE ${targets})
add_library(regard::regard ALIAS regard)
regard_configure(regard)
# Each target has its own instruction set, and so stays a unit of its own.
set_target_properties(regard PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  string(REGEX MATCH "^src/([a-z]+)/" layer ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
endforeach()
target_include_directories(regard PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(regard SYSTEM PRIVATE ${REGARD_JSON_INCLUDE})
target_link_libraries(regard PUBLIC Threads::Threads)
set_target_properties(regard PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
if(BUILD_SHARED_LIBS AND WIN32)
  message(FATAL_ERROR "On Windows only regard::c is shared, so it needs BUILD_SHARED_LIBS=OFF")
elseif(BUILD_SHARED_LIBS)
  regard_export(regard exports.map)
endif()

# The models share the library's internals, so their code is in it too. A static link takes only
# what a program uses.
add_library(regard_model INTERFACE)
add_library(regard::model ALIAS regard_model)
set_target_properties(regard_model PROPERTIES EXPORT_NAME model)
target_link_libraries(regard_model INTERFACE regard)

include(cmake/interfaces.cmake)
if(REGARD_BUILD_CUDA)
  include(cmake/cuda.cmake)
endif()

include(cmake/install.cmake)
if(REGARD_BUILD_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  add_subdirectory(python/bindings)
endif()

if(REGARD_BUILD_TESTS)
  enable_testing()
  if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize" AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(examples)
  endif()
  add_subdirectory(tests)
endif()
if(REGARD_BUILD_EXPERIMENTS)
  add_subdirectory(experiments)
endif()
