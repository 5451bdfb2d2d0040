set(REGARD_FUZZ_LIMIT -runs=60000 CACHE STRING "When the fuzzer stops, such as -max_total_time=600")

# The reader alone: the kernels would take minutes to build, and it calls none.
set(sources base/errors.cpp base/file.cpp base/memory.cpp base/safetensors.cpp base/system.cpp base/view.cpp
  cache/cache_file.cpp cache/page_layout.cpp cache/page_store.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
set_target_properties(regard PROPERTIES EXCLUDE_FROM_ALL ON)

add_executable(cache_file_fuzzer cache_file_fuzzer.cpp ${sources})
regard_configure(cache_file_fuzzer)
target_include_directories(cache_file_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(cache_file_fuzzer SYSTEM PRIVATE ${REGARD_JSON_INCLUDE})

# Inputs are a few KB, so an allocation of 1 MB can only have been sized by a header.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/corpus)
add_test(NAME cache_file_fuzzer COMMAND setarch -R $<TARGET_FILE:cache_file_fuzzer> -seed=1
  -max_len=4096 -malloc_limit_mb=1 -timeout=5 ${REGARD_FUZZ_LIMIT} corpus ${PROJECT_SOURCE_DIR}/tests/data)
