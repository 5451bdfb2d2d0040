# Each program writes a CSV file into the folder that it is given, and fails unless its claims hold.
# They use only the public API.
add_library(study OBJECT study.cpp network.cpp mixers.cpp)
regard_configure(study)
target_link_libraries(study PUBLIC regard::regard)

foreach(name recall scale projections heads order roles length)
  add_executable(${name}_experiment ${name}.cpp)
  regard_configure(${name}_experiment)
  target_link_libraries(${name}_experiment PRIVATE study)
  add_test(NAME ${name}_experiment COMMAND ${name}_experiment quick --quick)
endforeach()
