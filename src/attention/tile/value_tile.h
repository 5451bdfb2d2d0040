// A tile's rows as a weighted sum reads them: the values, or in the backward pass the keys.
#pragma once

#include "attention/mask/classifier.h"
#include "attention/tile/layouts.h"
#include "base/scratch.h"

namespace regard {

/// Rows are packed when the first strip needs that. Packing turns NaN and Inf into 0, which a strip
/// that sees every key can do without.
template <class Real>
class ValueTile {
 public:
  ValueTile(const cpu::Kernels<Real>& kernels, int width, Arena& arena)
      : products_(kernels.products), packed_(arena.take<Real>(packed_size(width))), width_(width) {}

  void begin_tile(const KeyRows& source, int64_t head, int64_t first_key, cpu::KeySpan needed) {
    source_ = &source;
    head_ = head;
    first_key_ = first_key;
    needed_ = needed;
    is_packed_ = false;
    in_place_.reset();
    // Longer rows would fall on a few of the cache's sets, and others would straddle its lines.
    constexpr int64_t longest_row = 4 * cpu::cache_line;
    const int64_t bytes = width_ * int64_t{sizeof(Real)};
    if (bytes > longest_row || bytes % cpu::cache_line != 0) return;
    const auto panel = source.panel<Real>(head, first_key, needed);
    if (panel && reinterpret_cast<std::uintptr_t>(panel->data) % cpu::cache_line == 0)
      in_place_ = panel;
  }

  struct Rows {
    cpu::KeyPanel<Real> panel;
    bool lost_not_finite;
  };
  Rows rows_for(const TileClass& tile) {
    if (in_place_ && !tile.may_hide()) return {*in_place_, false};
    if (!std::exchange(is_packed_, true))
      not_finite_ = products_.pack_rows(list(), needed_, true, packed_);
    return {{packed_, cpu::packed_pitch(width_), width_}, not_finite_};
  }

  KeyRows::List list() const { return source_->tile(head_, first_key_, needed_); }
  Real* buffer() const { return packed_; }

 private:
  const cpu::Products<Real>& products_;
  Real* packed_;
  int width_;
  const KeyRows* source_ = nullptr;
  int64_t head_ = 0;
  int64_t first_key_ = 0;
  cpu::KeySpan needed_;
  std::optional<cpu::KeyPanel<Real>> in_place_;
  bool is_packed_ = false;
  bool not_finite_ = false;
};

}  // namespace regard
