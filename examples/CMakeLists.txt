# Builds inside the project, or on its own against an installed Regard.
cmake_minimum_required(VERSION 3.25)
project(regard_examples LANGUAGES CXX)
enable_testing()

if(NOT TARGET regard::regard)
  find_package(regard REQUIRED)
endif()

# Each example is also a test: it must print `expected` when run with the other arguments.
function(add_example name library expected)
  add_executable(${name}_example ${name}.cpp)
  target_link_libraries(${name}_example PRIVATE ${library})
  add_test(NAME ${name}_example COMMAND ${name}_example ${ARGN})
  set_tests_properties(${name}_example PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

add_example(attention regard::regard ": 767[.]5, on ")
add_example(decode regard::regard "^1 from 56832 bytes")
add_example(multi_head regard::regard "differ by 0[.]0000")
add_example(train regard::model "loss 0[.][0-9]+\n$" counting-model)
add_example(generate regard::model "^9 12 15 18 1 4 " counting-model 3 6)
add_example(engine regard::model "2: 9\n0: 12\n1: 12\n2: 12\n$" counting-model)
set_tests_properties(train_example PROPERTIES FIXTURES_SETUP counting_model)
set_tests_properties(generate_example engine_example PROPERTIES FIXTURES_REQUIRED counting_model)
