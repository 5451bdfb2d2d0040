// The calls to the CUDA runtime.
#include <cuda_runtime_api.h>

#include "cuda/entry.h"
#include "cuda/gpu.h"
#include "regard/cuda.h"

namespace regard {
namespace cuda {
namespace {

void require(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  Checker("CudaStream")
      .refuse<std::runtime_error>("cannot ", action, ": ", cudaGetErrorString(error));
}

/// Leaves the thread's current device as it was.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : own_(device) {
    require(cudaGetDevice(&before_), "find the current device");
    if (before_ != own_) require(cudaSetDevice(own_), "choose the device");
  }
  ~CurrentDevice() {
    if (before_ != own_) cudaSetDevice(before_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  int own_;
  int before_ = 0;
};

class RealGpu final : public Gpu {
 public:
  RealGpu(int device, void* stream, CudaStream::Scratch scratch)
      : device_(device),
        stream_(static_cast<cudaStream_t>(stream)),
        scratch_(std::move(scratch)),
        multiprocessors_(attribute(cudaDevAttrMultiProcessorCount)) {
    if (const int major = attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
      Checker("CudaStream")
          .refuse<std::runtime_error>("the device has compute capability ", major,
                                      ", expected 8 or later");
    }
  }

  int device() const override { return device_; }

 private:
  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, device_), "use the device");
    return value;
  }

  int multiprocessors() const override { return multiprocessors_; }
  void* scratch(int64_t bytes) override { return scratch_ ? scratch_(bytes) : nullptr; }

  void upload(std::span<const std::byte> from, void* to) override {
    const CurrentDevice current(device_);
    require(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream_),
            "copy blocks to the device");
  }

  void launch(Kernel kernel, const Variant& variant, int blocks, const Job& job) override {
    const CurrentDevice current(device_);
    const Entry entry = find_entry(kernel, variant);
    if (entry.shared_bytes > 48 << 10) {
      require(cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   entry.shared_bytes),
              "give a kernel its shared memory");
    }
    void* arguments[] = {const_cast<Job*>(&job)};
    require(cudaLaunchKernel(entry.function, dim3(blocks), dim3(block_threads), arguments,
                             entry.shared_bytes, stream_),
            "launch a kernel");
  }

  int device_;
  cudaStream_t stream_;
  CudaStream::Scratch scratch_;
  int multiprocessors_;
};

}  // namespace
}  // namespace cuda

CudaStream::CudaStream(int device, void* stream, Scratch scratch)
    : accelerator_(std::make_unique<cuda::RealGpu>(device, stream, std::move(scratch))) {}

CudaStream::~CudaStream() = default;

}  // namespace regard
