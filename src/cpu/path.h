// Which kernels run on this CPU.
#pragma once

#include <vector>

#include "cpu/target.h"

namespace regard::cpu {

/// Targets in the order of preference. Their rows together are the product table, and each kernel
/// comes from the first that has it.
class Path {
 public:
  explicit Path(std::vector<const Target*> targets);

  std::string_view name() const { return targets_.front()->name; }
  const std::vector<const Target*>& targets() const { return targets_; }
  /// The first target that has kernels.
  const Target& base() const { return *base_; }

  template <class Product>
  struct Found {
    const Product& product;
    const Target& target;
  };

  /// Throws if the table has no such row.
  template <class Product>
  Found<Product> find(const Format& left, const Format& right) const {
    for (const Target* target : targets_) {
      for (const ProductRow& row : target->products) {
        const auto* product = std::get_if<const Product*>(&row.product);
        if (*row.left == left && *row.right == right && product != nullptr)
          return {**product, *target};
      }
    }
    refuse(left, right);
  }

 private:
  [[noreturn]] void refuse(const Format& left, const Format& right) const;

  std::vector<const Target*> targets_;
  const Target* base_;
};

/// Every target of this build, in the order of preference.
std::span<const Target* const> compiled_targets();

/// Those whose features this CPU has.
std::vector<const Target*> available_targets();

/// All the available targets, or those from the one that REGARD_ISA names. Throws if this CPU
/// cannot run that one.
const Path& active_path();

/// Replaces the active path, so that one test program can cover them all. Null restores it.
void use_path(const Path* path);

/// A wrong REGARD_ISA is an error for every type.
template <class Real>
const Kernels<Real>& active_kernels() {
  const Path& path = active_path();
  if constexpr (std::is_same_v<Real, double>) {
    return float64_kernels;
  } else {
    return *path.base().kernels;
  }
}

template <class Real>
TileKernels<Real> tile_kernels(const Format& queries, const Format& keys) {
  return {active_kernels<Real>(), active_path().find<TileProducts<Real>>(queries, keys).product};
}

}  // namespace regard::cpu
