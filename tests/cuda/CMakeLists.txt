set(anywhere accuracy_test.cpp edge_cases_test.cpp rows_test.cpp)

# The kernels' own source, in the software model. It needs neither a GPU nor nvcc.
if(NOT REGARD_TEST_GPU)
  find_package(Boost REQUIRED COMPONENTS context)
  add_library(cuda_model OBJECT kernels.cpp machine.cpp shared_memory.cpp
    ${PROJECT_SOURCE_DIR}/src/cuda/describe.cpp ${PROJECT_SOURCE_DIR}/src/cuda/gpu.cpp)
  add_executable(cuda_tests ${anywhere} model_test.cpp refusals_test.cpp)
  target_compile_definitions(cuda_model PRIVATE REGARD_CUDA_MODEL="cuda/model.h")
  target_compile_options(cuda_model PRIVATE -O2)
  set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -O1)
  target_link_libraries(cuda_model PRIVATE Boost::context)
  target_link_libraries(cuda_tests PRIVATE cuda_model)
  set(programs cuda_tests)
  set(libraries cuda_model)
  add_test(NAME cuda_model COMMAND cuda_tests --gtest_brief=1)
  # Each array lies against a page that faults.
  set_tests_properties(cuda_model PROPERTIES ENVIRONMENT REGARD_TEST_GUARDS=1)

  if(REGARD_BUILD_PYTHON)
    nanobind_add_module(modelled_gpu NB_STATIC NB_SUPPRESS_WARNINGS module.cpp)
    target_link_libraries(modelled_gpu PRIVATE cuda_model)
    list(APPEND libraries modelled_gpu)
  endif()
endif()

if(REGARD_BUILD_CUDA)
  add_executable(gpu_tests ${anywhere} hardware.cpp stream_test.cpp)
  target_link_libraries(gpu_tests PRIVATE regard::cuda CUDA::cudart_static)
  list(APPEND programs gpu_tests)
endif()

if(REGARD_CUTE_INCLUDE)
  add_executable(layouts_test layouts_test.cpp)
  target_include_directories(layouts_test SYSTEM PRIVATE
    ${REGARD_CUTE_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_TARGET_DIR}/include/cccl)
  list(APPEND programs layouts_test)
endif()

foreach(target ${programs} ${libraries})
  regard_configure(${target})
  target_include_directories(${target} PRIVATE ..)
  target_link_libraries(${target} PRIVATE regard)
endforeach()
foreach(target ${programs})
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE test_support GTest::gtest_main $<TARGET_NAME_IF_EXISTS:modelled_targets>)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endforeach()
