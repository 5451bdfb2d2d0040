// Combining and reading BlockMasks.
#include "attention/mask/block_builder.h"

namespace regard {
namespace {

/// The shape of both, where an axis of sequences or heads may be shared in one.
Dims joint_shape(const Checker& check, const Dims& first, const Dims& second) {
  Dims shape = first;
  for (int axis = 0; axis < 4; ++axis) {
    if (first[axis] != second[axis] && (axis >= 2 || std::min(first[axis], second[axis]) > 1)) {
      check.refuse("the masks have shapes ", first, " and ", second,
                   ", expected the same lengths, ", "and sequences and heads that broadcast");
    }
    shape[axis] = std::max(first[axis], second[axis]);
  }
  return shape;
}

/// Each row is `join(bits of the first, bits of the second)`, with the tables that `choose(place)`
/// gives.
template <class Choose, class Join>
BlockMask join_masks(const Checker& check, const Dims& shape, const Choose& choose,
                     const Join& join) {
  BlockBuilder builder(check, shape);
  return builder.build([&](const BlockBuilder::Place& place) {
    const auto [first, second] = choose(place);
    const BlockTable::Row rows[] = {first.row(place.sequence, place.head, place.first_query),
                                    second.row(place.sequence, place.head, place.first_query)};
    for (int64_t tile = 0, end = 0; tile < builder.tiles(); tile = end) {
      end = builder.tiles();
      int64_t patterns[2];
      for (const int which : {0, 1}) {
        const BlockTable::Run run = rows[which].from(tile);
        patterns[which] = run.begin <= tile ? run.pattern : BlockTable::empty;
        end = std::min(end, run.begin <= tile ? run.end : run.begin);
      }
      BlockBuilder::Pattern joined;
      for (int query = 0; query < BlockTable::side; ++query) {
        joined[query] = join(first.bits(patterns[0], query), second.bits(patterns[1], query));
      }
      builder.add(tile, end, joined);
    }
  });
}

template <class Join>
BlockMask combine(const BlockMask& first, const BlockMask& second, const Join& join) {
  const Checker check("BlockMask");
  const std::pair tables(BlockMaskAccess::table(first), BlockMaskAccess::table(second));
  return join_masks(
      check, joint_shape(check, first.shape(), second.shape()),
      [&](const BlockBuilder::Place& /*place*/) { return tables; }, join);
}

}  // namespace

BlockMask BlockMask::operator&(const BlockMask& other) const {
  return combine(*this, other, std::bit_and());
}

BlockMask BlockMask::operator|(const BlockMask& other) const {
  return combine(*this, other, std::bit_or());
}

BlockMask BlockMask::stack(std::span<const BlockMask> heads) {
  const Checker check("BlockMask.stack");
  check.in_range("the number of masks", std::ssize(heads), 1, max_length);
  Dims shape = heads[0].shape();
  for (const BlockMask& head : heads) shape = joint_shape(check, shape, head.shape());
  if (shape[1] > 1) check.refuse("a mask has ", shape[1], " heads, expected one for all heads");
  shape[1] = std::ssize(heads);
  const auto choose = [&](const BlockBuilder::Place& place) {
    const BlockTable table = BlockMaskAccess::table(heads[place.head]);
    return std::pair(table, table);
  };
  return join_masks(check, shape, choose, std::bit_or());
}

Dims BlockMask::shape() const {
  return BlockMaskAccess::table(*this).shape();
}

std::span<const std::byte> BlockMask::bytes() const {
  return std::as_bytes(BlockMaskAccess::table(*this).all());
}

BlockMask BlockMask::on(int device, const void* copy) const {
  BlockMask mask = *this;
  mask.device_ = device;
  mask.copy_ = copy;
  return mask;
}

double BlockMask::density() const {
  const BlockTable table = BlockMaskAccess::table(*this);
  const Dims size = shape();
  double visible = 0;
  double all = 0;
  for (int64_t matrix = 0; matrix < size[0] * size[1]; ++matrix) {
    for (int64_t query = 0; query < size[2]; query += BlockTable::side) {
      const BlockTable::Row row = table.row(matrix / size[1], matrix % size[1], query);
      for (int64_t run = 0; run < row.size(); ++run) {
        visible += static_cast<double>(row[run].end - row[run].begin);
      }
      all += static_cast<double>(ceil_div(size[3], BlockTable::side));
    }
  }
  return visible / std::max(all, 1.0);
}

void BlockMask::read(const View& dense) const {
  const Dims size = shape();
  Checker("BlockMask.read").output("dense", dense, DType::boolean, size);
  const BlockTable table = BlockMaskAccess::table(*this);
  const Dims rows = drop_last(size, 1);
  for (int64_t index = 0; size[3] > 0 && index < element_count(rows); ++index) {
    const int64_t query = index % size[2];
    const BlockTable::Row row =
        table.row(index / size[2] / size[1], index / size[2] % size[1], query);
    std::byte* out = row_address(dense, rows, index);
    KeyBits bits = 0;
    for (int64_t key = 0; key < size[3]; ++key, bits >>= 1) {
      if (key % BlockTable::side == 0)
        bits = table.bits(row.pattern_at(key / BlockTable::side), query);
      out[key * dense.strides()[3]] = static_cast<std::byte>(bits & 1);
    }
  }
}

}  // namespace regard
