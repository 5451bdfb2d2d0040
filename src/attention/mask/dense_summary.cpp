#include "attention/mask/dense_summary.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <type_traits>

namespace regard {
namespace {

// 16 MB, which covers a mask of some 10^10 elements. A larger one is scanned by all who share it.
constexpr int64_t largest_memo = int64_t{1} << 23;

// Never 0, which stands for a tile that has not been scanned.
std::uint16_t encode(const Summary& summary) {
  return 1 | int{summary.neutral} << 1 | summary.keys.begin << 2 | summary.keys.end << 9;
}

Summary decode(std::uint16_t code) {
  return {.keys = {.begin = code >> 2 & 127, .end = code >> 9}, .neutral = (code & 2) != 0};
}

/// Calls `visit(address)` for the strip's rows, once for a run of rows that share an address.
template <class Visit>
void for_distinct_rows(const InputSlice& slice, const Strip& strip, int64_t first_key,
                       const Visit& visit) {
  const std::byte* previous = nullptr;
  strip.for_each_row([&](int /*lane*/, int64_t head, int64_t query) {
    const std::byte* row = slice.at(head, query, first_key);
    if (row != previous) visit(row);
    previous = row;
  });
}

Summary scan_mask(const InputSlice& mask, const Strip& strip, int64_t first_key, int count) {
  KeyBits any = 0;
  KeyBits all = ~KeyBits{0};
  for_distinct_rows(mask, strip, first_key, [&](const std::byte* row) {
    const KeyBits kept = kept_keys(row, mask.column_stride, count);
    any |= kept;
    all &= kept;
  });
  return summary_of(any, all);
}

template <class Element>
Summary scan_bias(const InputSlice& bias, const Strip& strip, int64_t first_key, int count) {
  using Word =
      std::conditional_t<sizeof(Element) == 2, std::uint16_t,
                         std::conditional_t<sizeof(Element) == 4, std::uint32_t, std::uint64_t>>;
  const auto hidden = std::bit_cast<Word>(convert<Element>(-infinity<float>));
  Word not_zero = 0;
  Word not_hidden = 0;
  const auto scan = [&](const std::byte* row, int64_t stride) {
    for (int key = 0; key < count; ++key) {
      const auto bits = read<Word>(row + key * stride);
      not_zero |= bits << 1;  // -0 is zero too.
      not_hidden |= bits ^ hidden;
    }
  };
  for_distinct_rows(bias, strip, first_key, [&](const std::byte* row) {
    if (not_zero != 0 && not_hidden != 0) return;  // An ordinary bias is known by its first row.
    if (bias.column_stride == sizeof(Word)) {
      scan(row, sizeof(Word));  // The compiler vectorises this one.
    } else {
      scan(row, bias.column_stride);
    }
  });
  return {.keys = {.begin = 0, .end = not_hidden == 0 ? 0 : count}, .neutral = not_zero == 0};
}

Summary scan(const InputSlice& slice, const Strip& strip, int64_t first_key, int count) {
  if (slice.dtype == DType::boolean) return scan_mask(slice, strip, first_key, count);
  return with_floating_type(slice.dtype, [&]<class Element>(Element) {
    return scan_bias<Element>(slice, strip, first_key, count);
  });
}

}  // namespace

Summary summary_of(KeyBits any, KeyBits all) {
  if (any == 0) return {.keys = {}, .neutral = true};
  const cpu::KeySpan keys{.begin = std::countr_zero(any),
                          .end = cpu::tile_keys - std::countl_zero(any)};
  return {.keys = keys, .neutral = all == key_bits(keys.begin, keys.end)};
}

KeyBits key_bits(int64_t begin, int64_t end) {
  const auto below = [](int64_t key) {
    return key >= cpu::tile_keys ? ~KeyBits{0} : (KeyBits{1} << std::max<int64_t>(key, 0)) - 1;
  };
  return below(end) & ~below(begin);
}

KeyBits kept_keys(const std::byte* row, int64_t stride, int count) {
  KeyBits kept = 0;
  int key = 0;
  for (; std::endian::native == std::endian::little && stride == 1 && key + 8 <= count; key += 8) {
    // Sets the top bit of each byte that is not 0; the product then lines those eight bits up.
    constexpr std::uint64_t low = 0x7f7f7f7f7f7f7f7f;
    const auto bytes = read<std::uint64_t>(row + key);
    const std::uint64_t tops = (((bytes & low) + low) | bytes) & ~low;
    kept |= (tops * 0x0002040810204081 >> 56) << key;
  }
  for (; key < count; ++key) kept |= KeyBits{row[key * stride] != std::byte{0}} << key;
  return kept;
}

DenseSummary::DenseSummary(const Problem& problem, const Input& array, int strip_rows, Arena& arena)
    : batch_(problem.batch), batch_strides_(problem.batch) {
  if (!array) return;
  int64_t entries = ceil_div(problem.key_len, cpu::tile_keys);
  bool shared = false;
  const auto add_axis = [&](int64_t size, bool varies) -> int64_t {
    shared = shared || (!varies && size > 1);
    if (!varies || entries > largest_memo) return 0;
    const int64_t stride = entries;
    entries *= std::min(size, largest_memo + 1);
    return stride;
  };
  const InputSlice& slice = array.first();
  strip_stride_ =
      add_axis(ceil_div(problem.query_len * problem.group(), strip_rows),
               slice.row_stride != 0 || (slice.head_stride != 0 && problem.group() > 1));
  head_stride_ = add_axis(problem.kv_heads, slice.head_stride != 0);
  for (int axis = 0; axis < batch_.size(); ++axis) {
    batch_strides_[axis] = add_axis(batch_[axis], array.batch_strides()[axis] != 0);
  }
  if (!shared || entries > largest_memo) return;
  memo_ = arena.take<std::uint16_t>(entries);
  if (memo_ != nullptr) std::fill_n(memo_, entries, 0);
}

Summary DenseSummary::summary(const Sequence& sequence, const InputSlice& slice, const Strip& strip,
                              int64_t first_key) const {
  const auto count =
      static_cast<int>(std::min<int64_t>(cpu::tile_keys, sequence.key_len - first_key));
  if (memo_ == nullptr || strip.index == Strip::unplanned)
    return scan(slice, strip, first_key, count);

  // Two workers may scan one tile at once. They store the same code.
  const std::atomic_ref entry(
      memo_[offset_of(sequence.index, batch_, batch_strides_) + strip.kv_head * head_stride_ +
            strip.index * strip_stride_ + first_key / cpu::tile_keys]);
  std::uint16_t code = entry.load(std::memory_order_relaxed);
  if (code == 0) {
    code = encode(scan(slice, strip, first_key, count));
    entry.store(code, std::memory_order_relaxed);
  }
  return decode(code);
}

}  // namespace regard
