# Builds inside the project, or on its own against an installed Regard.
cmake_minimum_required(VERSION 3.25)
project(regard_examples LANGUAGES CXX)
enable_testing()

if(NOT TARGET regard::regard)
  find_package(regard REQUIRED)
endif()

add_executable(attention_example attention.cpp)
target_link_libraries(attention_example PRIVATE regard::regard)
add_test(NAME attention_example COMMAND attention_example)
set_tests_properties(attention_example PROPERTIES PASS_REGULAR_EXPRESSION ": 767\\.5, on ")

add_executable(decode_example decode.cpp)
target_link_libraries(decode_example PRIVATE regard::regard)
add_test(NAME decode_example COMMAND decode_example)
set_tests_properties(decode_example PROPERTIES PASS_REGULAR_EXPRESSION "^1 from 56832 bytes")
