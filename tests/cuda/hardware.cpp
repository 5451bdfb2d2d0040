// A real GPU in the model's place. The tests' arrays are pinned, so that both sides reach them.
#include <cuda_runtime_api.h>

#include "cuda/entry.h"
#include "cuda/machine.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

void require(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

std::shared_ptr<std::byte[]> pinned_memory(int64_t bytes) {
  void* memory = nullptr;
  require(cudaMallocHost(&memory, std::max<int64_t>(bytes, 1)));
  return {static_cast<std::byte*>(std::memset(memory, 0xff, bytes)), cudaFreeHost};
}

[[maybe_unused]] const auto installed = Tensor::allocate = pinned_memory;

}  // namespace

const bool TestGpu::is_model = false;

void* TestGpu::scratch(int64_t bytes) {
  scratch_bytes = bytes;
  scratch_ = pinned_memory(bytes);
  return scratch_.get();
}

void TestGpu::launch(cuda::Kernel kernel, const cuda::Variant& variant, int blocks,
                     const cuda::Job& job) {
  launched.emplace_back(kernel, variant);
  cuda::launch_on(nullptr, cuda::find_entry(kernel, variant), blocks, job);
  require(cudaDeviceSynchronize());
}

}  // namespace regard::test
