// The ways to make a BlockMask.
#include <set>

#include "attention/mask/block_builder.h"

namespace regard {
namespace {

using Place = BlockBuilder::Place;
constexpr int tile_side = BlockTable::side;

int64_t floor_div(int64_t value, int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

/// Each query sees the keys `range(its position)`, whose ends do not fall as the position rises.
template <class Range>
BlockMask band(const Checker& check, const Lengths& lengths, const Range& range) {
  BlockBuilder builder(check, {1, 1, lengths.query_len, lengths.key_len});
  const auto of = [&](int64_t query) { return range(query + lengths.key_len - lengths.query_len); };
  return builder.build([&](const Place& place) {
    const KeyRange first = of(place.first_query);
    const KeyRange last = of(place.first_query + place.queries - 1);
    const int64_t end = std::min(last.end, lengths.key_len);
    const int64_t whole_end = std::min(first.end, lengths.key_len) / tile_side;
    for (int64_t tile = std::max<int64_t>(first.begin, 0) / tile_side; tile * tile_side < end;
         ++tile) {
      if (tile * tile_side >= last.begin && tile < whole_end) {
        builder.add_full(tile, whole_end);
        tile = whole_end - 1;
        continue;
      }
      builder.add_tile(place, tile, [&](int64_t query) {
        return key_bits(of(query).begin - tile * tile_side, of(query).end - tile * tile_side);
      });
    }
  });
}

BlockMask global_rows_and_columns(const Checker& check, const Lengths& lengths,
                                  std::span<const int64_t> tokens) {
  std::map<int64_t, KeyBits> columns;
  for (const int64_t token : tokens) {
    check.in_range("a global token", token, 0, lengths.key_len - 1);
    columns[token / tile_side] |= KeyBits{1} << token % tile_side;
  }
  const std::set<int64_t> positions(tokens.begin(), tokens.end());
  BlockBuilder builder(check, {1, 1, lengths.query_len, lengths.key_len});
  return builder.build([&](const Place& place) {
    BlockBuilder::Pattern rows{};
    for (int index = 0; index < place.queries; ++index) {
      const int64_t position = place.first_query + index + lengths.key_len - lengths.query_len;
      rows[index] = positions.contains(position) ? ~KeyBits{0} : 0;
    }
    int64_t done = 0;
    for (const auto& [tile, bits] : columns) {
      builder.add(std::exchange(done, tile + 1), tile, rows);
      builder.add_tile(place, tile,
                       [&, own = bits](int64_t query) { return rows[query % tile_side] | own; });
    }
    builder.add(done, builder.tiles(), rows);
  });
}

/// For each id, the tiles that have it, as runs with the same keys in each tile.
struct IdRun {
  int64_t begin;
  int64_t end;
  KeyBits keys;
};
using IdRuns = std::map<int64_t, std::vector<IdRun>>;

template <class Id>
IdRuns find_ids(int64_t length, const Id& id_of) {
  IdRuns found;
  for (int64_t tile = 0; tile * tile_side < length; ++tile) {
    std::map<int64_t, KeyBits> here;
    for (int64_t key = tile * tile_side; key < std::min(length, (tile + 1) * tile_side); ++key) {
      here[id_of(key)] |= KeyBits{1} << key % tile_side;
    }
    for (const auto& [id, keys] : here) {
      std::vector<IdRun>& runs = found[id];
      if (runs.empty() || runs.back().end != tile || runs.back().keys != keys) {
        runs.push_back({tile, tile, keys});
      }
      ++runs.back().end;
    }
  }
  return found;
}

}  // namespace

BlockMask BlockMask::window(const Lengths& lengths, const Window& window,
                            std::span<const int64_t> global_tokens) {
  const Checker check("BlockMask.window");
  const auto width = [&](const std::optional<int64_t>& given) {
    check.in_range("a side of the window", given.value_or(0), 0, INT64_MAX);
    return std::min(given.value_or(open_side), open_side);
  };
  BlockMask near =
      band(check, lengths, [left = width(window.left), right = width(window.right)](int64_t p) {
        return KeyRange{p - left, p + right + 1};
      });
  return global_tokens.empty() ? near
                               : near | global_rows_and_columns(check, lengths, global_tokens);
}

BlockMask BlockMask::prefix(const Lengths& lengths, int64_t prefix) {
  const Checker check("BlockMask.prefix");
  check.in_range("prefix", prefix, 0, std::max<int64_t>(lengths.key_len, 0));
  return band(check, lengths, [=](int64_t p) { return KeyRange{0, std::max(p + 1, prefix)}; });
}

BlockMask BlockMask::strided(const Lengths& lengths, int64_t stride, int64_t width) {
  const Checker check("BlockMask.strided");
  check.in_range("width", width, 1, max_length);
  check.in_range("stride", stride, 1, max_length);
  BlockBuilder builder(check, {1, 1, lengths.query_len, lengths.key_len});
  const int64_t period = stride * width;
  return builder.build([&](const Place& place) {
    // Each query's first run that ends after the keys that are done.
    int64_t runs[tile_side];
    for (int index = 0; index < place.queries; ++index) {
      const int64_t own =
          floor_div(place.first_query + index + lengths.key_len - lengths.query_len, width);
      runs[index] = (own - floor_div(own, stride) * stride) * width;
    }
    for (int64_t tile = 0;; ++tile) {
      tile = std::max(tile, *std::min_element(runs, runs + place.queries) / tile_side);
      if (tile >= builder.tiles()) return;
      const int64_t first = tile * tile_side;
      BlockBuilder::Pattern pattern{};
      for (int index = 0; index < place.queries; ++index) {
        for (int64_t& run = runs[index]; run < first + tile_side; run += period) {
          pattern[index] |= key_bits(run - first, run + width - first);
          if (run + width > first + tile_side) break;
        }
      }
      if (tile_side % period == 0) return builder.add(0, builder.tiles(), pattern);
      builder.add(tile, tile + 1, pattern);
    }
  });
}

BlockMask BlockMask::documents(const ConstView& ids) {
  const Checker check("BlockMask.documents");
  check.well_formed("ids", ids);
  check.integer("ids", ids);
  check.in_range("the rank of ids", ids.rank(), 1, 2);
  const int64_t length = ids.shape()[-1];
  BlockBuilder builder(check, {ids.rank() == 2 ? ids.shape()[0] : 1, 1, length, length});
  IdRuns found;
  return builder.build([&](const Place& place) {
    const auto id_of = [&](int64_t token) {
      return read_integer(row_address(ids, ids.shape(), place.sequence * length + token),
                          ids.dtype());
    };
    if (place.first_query == 0) found = find_ids(length, id_of);
    std::span<const IdRun> left[tile_side];
    for (int index = 0; index < place.queries; ++index)
      left[index] = found[id_of(place.first_query + index)];
    for (int64_t tile = 0, end = 0; tile < builder.tiles(); tile = end) {
      end = builder.tiles();
      BlockBuilder::Pattern pattern{};
      for (int index = 0; index < place.queries; ++index) {
        std::span<const IdRun>& runs = left[index];
        if (!runs.empty() && runs[0].end == tile) runs = runs.subspan(1);
        if (runs.empty()) continue;
        pattern[index] = runs[0].begin <= tile ? runs[0].keys : 0;
        end = std::min(end, runs[0].begin <= tile ? runs[0].end : runs[0].begin);
      }
      builder.add(tile, end, pattern);
    }
  });
}

BlockMask BlockMask::from_blocks(const Lengths& lengths, const ConstView& blocks,
                                 int64_t block_size) {
  const Checker check("BlockMask.from_blocks");
  check.in_range("block_size", block_size, 1, max_length);
  check.in_range("the rank of blocks", blocks.rank(), 2, 4);
  check.well_formed("blocks", blocks);
  const Dims outer = concat({1, 1}, drop_last(blocks.shape(), 2));
  BlockBuilder builder(check, {outer[-2], outer[-1], lengths.query_len, lengths.key_len});
  check.input("blocks", blocks, DType::boolean,
              concat(drop_last(blocks.shape(), 2), {ceil_div(lengths.query_len, block_size),
                                                    ceil_div(lengths.key_len, block_size)}));
  const Input input(blocks, {outer[-2]}, Axes::head_row_column);
  return builder.build([&](const Place& place) {
    const InputSlice slice = input.slice(place.sequence, {outer[-2]});
    for (int64_t tile = 0, next = 0; tile < builder.tiles(); tile = next) {
      const int64_t first = tile * tile_side;
      next =
          std::clamp((first / block_size + 1) * block_size / tile_side, tile + 1, builder.tiles());
      const int64_t end = std::min(first + tile_side, lengths.key_len);
      BlockBuilder::Pattern pattern{};
      for (int64_t index = 0, count = 0; index < place.queries; index += count) {
        const int64_t query = place.first_query + index;
        KeyBits bits = 0;
        for (int64_t column = first / block_size; column * block_size < end; ++column) {
          if (*slice.at(place.head, query / block_size, column) == std::byte{0}) continue;
          bits |= key_bits(column * block_size - first, (column + 1) * block_size - first);
        }
        count = std::min(block_size - query % block_size, tile_side - index);
        std::fill_n(pattern.begin() + index, count, bits);
      }
      builder.add(tile, next, pattern);
    }
  });
}

BlockMask BlockMask::from_predicate(const Lengths& lengths, const Predicate& predicate) {
  constexpr int64_t keys_at_once = 4096;
  BlockBuilder builder(Checker("BlockMask.from_predicate"),
                       {1, 1, lengths.query_len, lengths.key_len});
  std::vector<std::byte> visible(tile_side * keys_at_once);
  return builder.build([&](const Place& place) {
    for (int64_t first = 0; first < lengths.key_len; first += keys_at_once) {
      const int64_t count = std::min(keys_at_once, lengths.key_len - first);
      predicate(place.first_query, first, {visible.data(), DType::boolean, {place.queries, count}});
      for (int64_t key = 0; key < count; key += tile_side) {
        const auto in_tile = static_cast<int>(std::min<int64_t>(tile_side, count - key));
        builder.add_tile(place, (first + key) / tile_side, [&](int64_t query) {
          return kept_keys(&visible[query % tile_side * count + key], 1, in_tile);
        });
      }
    }
  });
}

}  // namespace regard
