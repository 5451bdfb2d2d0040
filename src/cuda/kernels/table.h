// Every kernel that is compiled, by its name and variant.
#pragma once

#include "cuda/kernels/backward_keys.h"
#include "cuda/kernels/backward_queries.h"
#include "cuda/kernels/backward_sums.h"
#include "cuda/kernels/forward.h"
#include "cuda/kernels/prepare.h"
#include "cuda/kernels/rows.h"

namespace regard::cuda {

/// `Entry::of<K>()` gives what starts the kernel K.
template <class Entry, DType Type, int Width, bool General>
Entry kernel_of_variant(Kernel kernel) {
  switch (kernel) {
    case Kernel::prepare:
      return Entry::template of<Prepare>();
    case Kernel::mask_bitmap:
      return Entry::template of<MakeBitmap<false>>();
    case Kernel::bias_bitmap:
      return Entry::template of<MakeBitmap<true>>();
    case Kernel::forward:
      return Entry::template of<Forward<Type, Width, General>>();
    case Kernel::combine:
      return Entry::template of<Combine<Type>>();
    case Kernel::backward_queries:
      return Entry::template of<BackwardQueries<Type, Width, General>>();
    case Kernel::backward_keys:
      return Entry::template of<BackwardKeys<Type, Width, General>>();
    case Kernel::backward_bias:
      return Entry::template of<BackwardBias<Type, Width>>();
    case Kernel::backward_relative:
      return Entry::template of<BackwardRelative<Type, Width>>();
    case Kernel::sum_relative:
      return Entry::template of<SumRelative>();
    case Kernel::merge:
      return Entry::template of<Merge>();
    case Kernel::rope:
      return Entry::template of<Rope>();
    case Kernel::backward_sinks:
      break;
  }
  return Entry::template of<BackwardSinks>();
}

template <class Entry, DType Type>
Entry kernel_of_type(Kernel kernel, const Variant& variant) {
  if (variant.width == 256) return kernel_of_variant<Entry, Type, 256, true>(kernel);
  if (variant.width == 128) {
    return variant.general ? kernel_of_variant<Entry, Type, 128, true>(kernel)
                           : kernel_of_variant<Entry, Type, 128, false>(kernel);
  }
  return variant.general ? kernel_of_variant<Entry, Type, 64, true>(kernel)
                         : kernel_of_variant<Entry, Type, 64, false>(kernel);
}

template <class Entry>
Entry find_kernel(Kernel kernel, const Variant& variant) {
  return variant.dtype == DType::bfloat16 ? kernel_of_type<Entry, DType::bfloat16>(kernel, variant)
                                          : kernel_of_type<Entry, DType::float16>(kernel, variant);
}

}  // namespace regard::cuda
