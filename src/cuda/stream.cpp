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
        stream_(stream),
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

  void launch(Kernel kernel, const Variant& variant, int blocks, const Job& job) override {
    const CurrentDevice current(device_);
    launch_on(stream_, find_entry(kernel, variant), blocks, job);
  }

  int device_;
  void* stream_;
  CudaStream::Scratch scratch_;
  int multiprocessors_;
};

}  // namespace

void launch_on(void* stream, const Entry& entry, int blocks, const Job& job) {
  if (entry.shared_bytes > 48 << 10) {
    require(cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 entry.shared_bytes),
            "give a kernel its shared memory");
  }
  void* arguments[] = {const_cast<Job*>(&job)};
  require(cudaLaunchKernel(entry.function, dim3(blocks), dim3(block_threads), arguments,
                           entry.shared_bytes, static_cast<cudaStream_t>(stream)),
          "launch a kernel");
}

}  // namespace cuda

CudaStream::CudaStream(int device, void* stream, Scratch scratch,
                       const std::uint64_t* seed_offset) {
  auto gpu = std::make_unique<cuda::RealGpu>(device, stream, std::move(scratch));
  gpu->seed_offset = seed_offset;
  accelerator_ = std::move(gpu);
}

CudaStream::~CudaStream() = default;

}  // namespace regard
