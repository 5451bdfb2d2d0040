// A tile's keys and values as the products read them: where they lie if they have the products' own
// format, and otherwise packed.
#pragma once

#include "attention/mask/classifier.h"
#include "attention/tile/layouts.h"
#include "base/scratch.h"

namespace regard {

/// The rows that queries are multiplied with: the keys, or in the backward pass the values too.
template <class Real>
cpu::KeyPanel key_panel(const cpu::TileProducts<Real>& products, const KeyRows& keys, int64_t head,
                        int64_t first_key, cpu::KeySpan span, cpu::Packed* packed) {
  if (const auto panel = keys.panel(*products.packs_to, head, first_key, span)) return *panel;
  return products.pack_keys(keys.tile(head, first_key, span), span, packed);
}

/// The rows of a weighted sum: the values, or in the backward pass the keys too.
///
/// They are packed when the first strip needs that. Packing turns NaN and Inf into 0, which a strip
/// that sees every key can do without.
template <class Real>
class ValueTile {
 public:
  ValueTile(const cpu::TileKernels<Real>& kernels, int width, Arena& arena)
      : products_(&kernels.products),
        packed_(take_packed<Real>(arena, packed_size(width))),
        width_(width) {}

  /// From the next tile on, packs for these products.
  void use(const cpu::TileProducts<Real>& products) { products_ = &products; }

  void begin_tile(const KeyRows& source, int64_t head, int64_t first_key, cpu::KeySpan needed) {
    source_ = &source;
    head_ = head;
    first_key_ = first_key;
    needed_ = needed;
    is_packed_ = false;
    in_place_.reset();
    // Longer rows would fall on a few of the cache's sets, and others would straddle its lines.
    constexpr int64_t longest_row = 4 * cpu::cache_line;
    const int64_t bytes = products_->packs_to->bytes(width_);
    if (bytes > longest_row || bytes % cpu::cache_line != 0) return;
    const auto panel = source.panel(*products_->packs_to, head, first_key, needed);
    if (panel && reinterpret_cast<std::uintptr_t>(panel->data) % cpu::cache_line == 0)
      in_place_ = panel;
  }

  struct Rows {
    cpu::KeyPanel panel;
    bool lost_not_finite;
  };
  Rows rows_for(const TileClass& tile) {
    if (in_place_ && !tile.may_hide()) return {*in_place_, false};
    if (!std::exchange(is_packed_, true))
      not_finite_ = products_->pack_rows(list(), needed_, true, packed_);
    return {{packed_, cpu::packed_pitch(width_), width_}, not_finite_};
  }

  KeyRows::List list() const { return source_->tile(head_, first_key_, needed_); }
  /// For the decode kernels, which pack to Real.
  Real* buffer() const { return cpu::units_of<Real>(packed_); }

 private:
  const cpu::TileProducts<Real>* products_;
  cpu::Packed* packed_;
  int width_;
  const KeyRows* source_ = nullptr;
  int64_t head_ = 0;
  int64_t first_key_ = 0;
  cpu::KeySpan needed_;
  std::optional<cpu::KeyPanel> in_place_;
  bool is_packed_ = false;
  bool not_finite_ = false;
};

}  // namespace regard
