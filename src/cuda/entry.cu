#include "cuda/entry.h"
#include "cuda/kernels/table.h"

namespace regard::cuda {

template <class K>
__global__ void __launch_bounds__(block_threads, 2) run_kernel(const __grid_constant__ Job job) {
  static_assert(K::shared_bytes <= 99 << 10, "sm_86 and sm_89 have no more");
  K::run(job);
}

template <class K>
Entry Entry::of() {
  return {reinterpret_cast<const void*>(run_kernel<K>), K::shared_bytes};
}

Entry find_entry(Kernel kernel, const Variant& variant) {
  return find_kernel<Entry>(kernel, variant);
}

}  // namespace regard::cuda
