option(REGARD_TEST_MODELS "Test the targets that this CPU lacks over software models of their intrinsics" ON)

option(REGARD_TEST_GPU "Build only what runs on a GPU, and need no system package" OFF)

if(BUILD_SHARED_LIBS)
  message(FATAL_ERROR "The tests call internal functions, so they need BUILD_SHARED_LIBS=OFF")
endif()

if(CMAKE_CROSSCOMPILING OR REGARD_TEST_GPU)
  set(REGARD_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source")
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${REGARD_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

# The tests themselves would take longer to optimise than to run, but not so the reference. It comes
# first, so that the linker takes its copies of the inline functions that both have.
file(GLOB support CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} support/*.cpp)
file(GLOB_RECURSE tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(FILTER tests EXCLUDE REGEX "^cuda/")
if(WIN32)
  list(FILTER tests EXCLUDE REGEX "/(large|linux)_test") # The first maps memory as POSIX does.
elseif(APPLE)
  list(FILTER tests EXCLUDE REGEX "/linux_test")
endif()
add_library(test_support OBJECT ${support})
add_executable(regard_tests $<TARGET_OBJECTS:test_support> ${tests})
target_compile_options(test_support PRIVATE -O1)
target_compile_options(regard_tests PRIVATE -O0)
foreach(target test_support regard_tests)
  regard_configure(${target})
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${REGARD_JSON_INCLUDE})
  target_link_libraries(${target} PRIVATE regard GTest::gtest_main)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endforeach()
target_link_libraries(regard_tests PRIVATE regard::c)
target_compile_definitions(regard_tests PRIVATE REGARD_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

if(REGARD_TEST_GPU)
  add_subdirectory(cuda)
  return()
endif()

# docs_test.cpp includes the manual's C++ examples, as PAGE-NUMBER.inc.
foreach(page cache cpp layers)
  set(path ${PROJECT_SOURCE_DIR}/docs/${page}.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} rest)
  set(number 0)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    set(example "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
    file(CONFIGURE OUTPUT manual/${page}-${number}.inc CONTENT "@example@" @ONLY)
    math(EXPR number "${number} + 1")
  endwhile()
endforeach()
target_include_directories(regard_tests SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/manual)

set(x86 OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(x86 ON)
endif()

if(EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo has_every_target REGEX "avx_vnni.*avx512_bf16" LIMIT_COUNT 1)
endif()
if(x86 AND REGARD_TEST_MODELS AND NOT has_every_target)
  # The real targets' source again, under other names.
  add_library(modelled_targets OBJECT)
  foreach(name avx_vnni avx512 avx512_vnni avx512_bf16)
    target_sources(modelled_targets PRIVATE ../src/cpu/targets/${name}.cpp)
    target_compile_definitions(modelled_targets PRIVATE ${name}_target=modelled_${name}_target)
  endforeach()
  regard_configure(modelled_targets)
  target_include_directories(modelled_targets PRIVATE .)
  target_link_libraries(modelled_targets PRIVATE regard)
  target_compile_options(modelled_targets PRIVATE -O1)
  target_compile_definitions(modelled_targets PRIVATE REGARD_SOFTWARE_ISA="support/x86_model.h")
  set_target_properties(modelled_targets PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(regard_tests PRIVATE modelled_targets)
  target_compile_definitions(test_support PRIVATE REGARD_TEST_MODELS)
endif()

# Runs the tests that `filter` picks in two halves, so that `ctest -j` has something to share out.
# `make test` leaves out what has the label slow.
function(add_run name label filter)
  foreach(shard 0 1)
    add_test(NAME ${name}_${shard} COMMAND ${ARGN} $<TARGET_FILE:regard_tests> --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(${name}_${shard} PROPERTIES
      LABELS ${label} TIMEOUT 1500 ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

# Under qemu and the sanitizers the tests take fewer and smaller cases. The tests of how work is
# shared out, and of huge offsets, take long there and are of code that all paths have in common.
set(light ${CMAKE_COMMAND} -E env REGARD_TEST_EFFORT=light)
set(common "*OneTwoAndSevenThreads*:*Balance*:*LargeBuffers*")
# Neither qemu nor ThreadSanitizer can follow threads that start after a `fork`.
set(forks "*Fork*")
if(CMAKE_CROSSCOMPILING)
  add_run(emulated quick -${common}:${forks} ${light} ${CMAKE_CROSSCOMPILING_EMULATOR})
  add_run(emulated_common slow ${common} ${light} ${CMAKE_CROSSCOMPILING_EMULATOR})
elseif(WIN32 OR APPLE)
  add_run(native quick *)
elseif(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  # The sanitizers cannot follow every randomised address space.
  add_run(native quick -${forks} ${light} setarch -R)
elseif(CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_run(native quick -${common} ${light} setarch -R)
  add_run(native_common slow ${common} ${light} setarch -R)
else()
  add_run(native quick *)
  if(x86)
    # A wide instruction that leaked into shared code would be illegal on these. Code that the older
    # one can run has none, so the newer one checks only the AVX2 target itself.
    find_program(QEMU_X86 qemu-x86_64 REQUIRED)
    set(nehalem ${light} REGARD_TEST_WIDEST=scalar ${QEMU_X86} -cpu Nehalem)
    add_run(Nehalem quick -${common}:${forks} ${nehalem})
    add_run(Nehalem_common slow ${common} ${nehalem})
    add_run(Haswell slow -${forks} ${light} REGARD_TEST_WIDEST=avx2 ${QEMU_X86} -cpu Haswell)
  endif()
  add_subdirectory(cuda)
  add_executable(churn stress/churn.cpp)
  regard_configure(churn)
  target_link_libraries(churn PRIVATE regard)
  add_test(NAME churn COMMAND churn)
  if(x86)
    add_test(NAME exported_symbols COMMAND ${CMAKE_COMMAND} -D compiler=${CMAKE_CXX_COMPILER}
      -D library=$<TARGET_FILE:regard> -D source=${PROJECT_SOURCE_DIR}
      -P ${CMAKE_CURRENT_SOURCE_DIR}/exported_symbols.cmake)
  endif()
  add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
    -D build=${PROJECT_BINARY_DIR} -D examples=${PROJECT_SOURCE_DIR}/examples
    -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
  set_tests_properties(installed_package PROPERTIES LABELS slow)
  add_test(NAME installed_c COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/installed ${PROJECT_BINARY_DIR})
endif()

if(REGARD_BUILD_FUZZER)
  add_subdirectory(fuzz)
endif()
