#include "attention/program/mask_program.h"

#include "attention/mask/block_builder.h"
#include "attention/program/runner.h"
#include "base/threads/parallel.h"
#include "cpu/path.h"

namespace regard {
namespace {

using Pattern = BlockBuilder::Pattern;

template <class Real>
class MaskRunner {
 public:
  MaskRunner(const Program& program, Arena& arena)
      : kernels_(cpu::active_kernels<Real>()),
        runner_(&program, kernels_, arena),
        tile_(arena.take<Real>(cpu::tile_keys * kernels_.strip_rows)) {}

  /// For at most 64 queries and keys.
  Pattern visible(const BlockBuilder::Place& place, int64_t first_key, int keys) const {
    Pattern pattern{};
    for (int first = 0; first < place.queries; first += kernels_.strip_rows) {
      const int rows = std::min(kernels_.strip_rows, place.queries - first);
      const Strip strip{.kv_head = place.head,
                        .group = 1,
                        .index = Strip::unplanned,
                        .first_query = place.first_query + first,
                        .last_query = place.first_query + first + rows - 1,
                        .first_member = 0,
                        .rows = rows,
                        .vectors = static_cast<int>(ceil_div(rows, kernels_.lanes))};
      runner_.run({place.sequence, strip, first_key, keys}, tile_);
      KeyBits words[cpu::max_strip_rows];
      kernels_.program.collect_bits({.data = tile_, .keys = {0, keys}, .vectors = strip.vectors},
                                    words);
      std::copy_n(words, rows, pattern.begin() + first);
    }
    return pattern;
  }

 private:
  const cpu::Kernels<Real>& kernels_;
  ProgramRunner<Real> runner_;
  Real* tile_;
};

int within_side(int64_t count) {
  return static_cast<int>(std::min<int64_t>(count, BlockTable::side));
}

/// Checks the grid, and gives its kinds as they are addressed.
Output kinds_of(const Checker& check, const Program& program, const MaskGrid& grid) {
  check.in_range("the size of a block", std::min(grid.block_queries, grid.block_keys), 1,
                 max_length);
  check.in_range("the group of a mask's program", program.group(), 1, 1);
  check.well_formed("the mask's blocks", grid.kinds);
  check.type("the mask's blocks", grid.kinds, DType::int8);
  const Dims blocks{grid.shape[0], grid.shape[1], ceil_div(grid.shape[2], grid.block_queries),
                    ceil_div(grid.shape[3], grid.block_keys)};
  check.broadcasts("the mask's blocks", grid.kinds, blocks, "(B, H, rows, columns)");
  return {grid.kinds, {grid.shape[0]}, Axes::head_row_column};
}

template <class Real>
BlockKind classify_block(const MaskRunner<Real>& runner, const MaskGrid& grid,
                         BlockBuilder::Place place, int64_t first_key) {
  const int64_t query_end = std::min(place.first_query + grid.block_queries, grid.shape[2]);
  const int64_t key_end = std::min(first_key + grid.block_keys, grid.shape[3]);
  bool any = false;
  bool all =
      query_end - place.first_query == grid.block_queries && key_end - first_key == grid.block_keys;
  for (; place.first_query < query_end; place.first_query += BlockTable::side) {
    place.queries = within_side(query_end - place.first_query);
    for (int64_t key = first_key; key < key_end; key += BlockTable::side) {
      const int keys = within_side(key_end - key);
      const KeyBits each = key_bits(0, keys);
      const Pattern pattern = runner.visible(place, key, keys);
      for (const KeyBits row : std::span(pattern).first(place.queries)) {
        any |= row != 0;
        all &= row == each;
      }
      if (any && !all) return BlockKind::partial;
    }
  }
  return any ? BlockKind::full : BlockKind::empty;
}

template <class Real>
void classify_blocks_in(const Program& program, const MaskGrid& grid, Executor& executor) {
  const Output kinds = kinds_of(Checker("create_block_mask"), program, grid);
  const int64_t rows = ceil_div(grid.shape[2], grid.block_queries);
  const int64_t tasks = grid.shape[0] * grid.shape[1] * rows;
  const int workers = workers_for(executor, 16 * static_cast<double>(tasks * grid.block_queries) *
                                                static_cast<double>(grid.shape[3]));
  const Scratch scratch =
      unshared_scratch(workers, [&](Arena& arena) { return MaskRunner<Real>(program, arena); });
  run_workers(executor, workers, tasks, [&](TaskQueue& queue, int number) {
    const MaskRunner<Real> runner = scratch.worker(number);
    while (const std::optional<int64_t> task = queue.claim()) {
      const int64_t row = *task % rows;
      const BlockBuilder::Place place{*task / rows / grid.shape[1], *task / rows % grid.shape[1],
                                      row * grid.block_queries, 0};
      const OutputSlice own = kinds.slice(place.sequence, {grid.shape[0]});
      for (int64_t key = 0; key < grid.shape[3] && !Interrupt::poll(); key += grid.block_keys) {
        write(own.at(place.head, row, key / grid.block_keys),
              classify_block(runner, grid, place, key));
      }
    }
  });
}

/// One tile's keys by their kind, for each query.
struct TileKinds {
  TileKinds(const MaskGrid& grid, const OutputSlice& kinds, const BlockBuilder::Place& place,
            int64_t first_key, int keys) {
    for (int query = 0; query < place.queries;) {
      const int64_t row = (place.first_query + query) / grid.block_queries;
      const int end = within_side((row + 1) * grid.block_queries - place.first_query);
      KeyBits bits[3] = {};
      for (int64_t column = first_key / grid.block_keys;
           column * grid.block_keys < first_key + keys; ++column) {
        const int64_t begin = column * grid.block_keys - first_key;
        const int kind = std::min(std::to_integer<int>(*kinds.at(place.head, row, column)), 2);
        bits[kind] |= key_bits(begin, begin + grid.block_keys);
      }
      const KeyBits asked = bits[static_cast<int>(BlockKind::partial)];
      any_partial |= asked != 0;
      std::fill(partial.begin() + query, partial.begin() + end, asked);
      std::fill(full.begin() + query, full.begin() + end, bits[static_cast<int>(BlockKind::full)]);
      query = end;
    }
  }

  Pattern partial{};
  Pattern full{};
  bool any_partial = false;
};

template <class Real>
BlockMask mask_from_blocks_in(const Program& program, const MaskGrid& grid) {
  const Checker check("flex_attention");
  BlockBuilder builder(check, grid.shape);
  const Output kinds = kinds_of(check, program, grid);
  const Scratch scratch =
      unshared_scratch(1, [&](Arena& arena) { return MaskRunner<Real>(program, arena); });
  const MaskRunner<Real> runner = scratch.worker(0);
  const KernelFloatMode mode;
  return builder.build([&](const BlockBuilder::Place& place) {
    const OutputSlice own = kinds.slice(place.sequence, {grid.shape[0]});
    for (int64_t tile = 0; tile < builder.tiles(); ++tile) {
      const int64_t first_key = tile * BlockTable::side;
      const int keys = within_side(grid.shape[3] - first_key);
      TileKinds given(grid, own, place, first_key, keys);
      if (given.any_partial) {
        const Pattern visible = runner.visible(place, first_key, keys);
        for (int query = 0; query < place.queries; ++query) {
          given.full[query] |= given.partial[query] & visible[query];
        }
      }
      builder.add(tile, tile + 1, given.full);
    }
  });
}

}  // namespace

void classify_blocks(const Program& program, const MaskGrid& grid, Executor& executor) {
  (grid.wide ? classify_blocks_in<double> : classify_blocks_in<float>)(program, grid, executor);
  program.refuse_bad_index();
}

BlockMask mask_from_blocks(const Program& program, const MaskGrid& grid) {
  BlockMask mask =
      (grid.wide ? mask_from_blocks_in<double> : mask_from_blocks_in<float>)(program, grid);
  program.refuse_bad_index();
  return mask;
}

}  // namespace regard
