# regard::cuda. It has the CUDA runtime within it, which loads the driver only when first used.
if(BUILD_SHARED_LIBS)
  message(FATAL_ERROR "regard::cuda calls internal functions, so it needs BUILD_SHARED_LIBS=OFF")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

add_library(regard_cuda_kernels OBJECT src/cuda/entry.cu)
target_include_directories(regard_cuda_kernels PRIVATE include src)
# As on the CPU, a * b + c is fused only where the kernels ask. Their `fail` is an assertion.
target_compile_options(regard_cuda_kernels PRIVATE -std=c++20 --expt-relaxed-constexpr --fmad=false --threads=0 -UNDEBUG
  $<$<BOOL:${REGARD_WERROR}>:--Werror=all-warnings>)
set_target_properties(regard_cuda_kernels PROPERTIES
  CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)

add_library(regard_cuda src/cuda/describe.cpp src/cuda/gpu.cpp src/cuda/stream.cpp
  $<TARGET_OBJECTS:regard_cuda_kernels>)
add_library(regard::cuda ALIAS regard_cuda)
regard_configure(regard_cuda)
set_target_properties(regard_cuda PROPERTIES EXPORT_NAME cuda)
target_link_libraries(regard_cuda PUBLIC regard PRIVATE CUDA::cudart_static)
install(TARGETS regard_cuda EXPORT regard-targets)
