#include "cuda/kernels/table.h"
#include "cuda/machine.h"

namespace regard::test {

ModelledKernel find_modelled_kernel(cuda::Kernel kernel, const cuda::Variant& variant) {
  return cuda::find_kernel<ModelledKernel>(kernel, variant);
}

}  // namespace regard::test
