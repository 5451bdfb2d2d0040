# The kernels' own source, in the software model. It needs neither a GPU nor nvcc.
find_package(Boost REQUIRED COMPONENTS context)
add_library(cuda_model OBJECT kernels.cpp machine.cpp shared_memory.cpp)
add_executable(cuda_tests accuracy_test.cpp edge_cases_test.cpp model_test.cpp refusals_test.cpp
  ${PROJECT_SOURCE_DIR}/src/cuda/describe.cpp ${PROJECT_SOURCE_DIR}/src/cuda/gpu.cpp)
target_compile_definitions(cuda_model PRIVATE REGARD_CUDA_MODEL="cuda/model.h")
target_compile_options(cuda_model PRIVATE -O2)
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_compile_options(cuda_tests PRIVATE -O0)
foreach(target cuda_model cuda_tests)
  regard_configure(${target})
  target_include_directories(${target} PRIVATE ..)
  target_link_libraries(${target} PRIVATE regard Boost::context GTest::gtest_main)
endforeach()
target_link_libraries(cuda_tests PRIVATE cuda_model test_support $<TARGET_NAME_IF_EXISTS:modelled_targets>)
set_target_properties(cuda_tests PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
add_test(NAME cuda_model COMMAND cuda_tests --gtest_brief=1)
# Each array lies against a page that faults.
set_tests_properties(cuda_model PROPERTIES ENVIRONMENT REGARD_TEST_GUARDS=1)

if(REGARD_BUILD_CUDA)
  find_path(REGARD_CUTE_INCLUDE cute/layout.hpp REQUIRED)
  add_executable(cuda_toolkit_tests layouts_test.cpp stream_test.cpp)
  regard_configure(cuda_toolkit_tests)
  target_include_directories(cuda_toolkit_tests PRIVATE ..)
  target_include_directories(cuda_toolkit_tests SYSTEM PRIVATE
    ${REGARD_CUTE_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_TARGET_DIR}/include/cccl)
  target_link_libraries(cuda_toolkit_tests PRIVATE regard::cuda GTest::gtest_main)
endif()
