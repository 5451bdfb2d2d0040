# The readers again, with coverage and without checksums. The linker prefers these to the library's.
get_target_property(sources regard SOURCES)
list(FILTER sources INCLUDE REGEX "^src/(base|cache|model)/")
list(FILTER sources EXCLUDE REGEX "crc32")
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(readers_fuzzer readers_fuzzer.cpp ${sources})
regard_configure(readers_fuzzer)
set_target_properties(readers_fuzzer PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(readers_fuzzer PRIVATE -fsanitize=fuzzer -O0)
target_compile_definitions(readers_fuzzer PRIVATE REGARD_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_include_directories(readers_fuzzer SYSTEM PRIVATE ${REGARD_JSON_INCLUDE})
target_link_libraries(readers_fuzzer PRIVATE regard -fsanitize=fuzzer)

add_test(NAME readers_fuzzer COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run -runs=4000)
