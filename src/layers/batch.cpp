#include "layers/batch.h"

#include <numeric>

namespace regard::layers {

Batch::Batch(Pass& pass, Integers given, const Continued& continued, int64_t layer)
    : positions(pass.keep_integers(given.back())), continued(continued) {
  const std::span<int64_t> copy = pass.keep_integers(std::ssize(given));
  std::ranges::copy(given, copy.begin());
  offsets = copy;
  for (int64_t index = 0; index < sequences(); ++index) {
    const KVCache* cache = continued.cache;
    std::iota(positions.begin() + offsets[index], positions.begin() + offsets[index + 1],
              cache == nullptr ? 0 : cache->length(continued.sequences[index], layer));
  }
}

ConstMatrix Batch::select(Pass& pass, const ConstMatrix& all, const Wanted& wanted) const {
  if (wanted.offsets.back() == tokens() || !all.given()) return all;
  const Matrix rows = pass.temporary(wanted.offsets.back(), all.columns);
  for (int64_t index = 0; index < sequences(); ++index) {
    const int64_t shift = wanted.leading ? offsets[index] - wanted.offsets[index]
                                         : offsets[index + 1] - wanted.offsets[index + 1];
    for (int64_t row = wanted.offsets[index]; row < wanted.offsets[index + 1]; ++row)
      std::copy_n(all.row(row + shift), all.columns, rows.row(row));
  }
  return rows;
}

Integers even_offsets(Pass& pass, int64_t sequences, int64_t length) {
  const std::span<int64_t> offsets = pass.keep_integers(sequences + 1);
  for (int64_t index = 0; index <= sequences; ++index) offsets[index] = index * length;
  return offsets;
}

void check_offsets(const Checker& check, Checker::Name name, Integers offsets, int64_t tokens) {
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != tokens ||
      !std::ranges::is_sorted(offsets)) {
    check.refuse(name, " are out of order or miss an end, expected them to rise from 0 to ",
                 tokens);
  }
}

Rollback::Rollback(Pass& pass, const Continued& continued, int64_t first_layer, int64_t layers)
    : continued_(continued),
      first_layer_(first_layer),
      layers_(layers),
      lengths_(pass.temporaries().take<int64_t>(std::ssize(continued.sequences))) {
  for (std::size_t index = 0; index < continued.sequences.size(); ++index) {
    lengths_[index] = continued.cache->length(continued.sequences[index], first_layer);
  }
}

Rollback::~Rollback() {
  for (std::size_t index = 0; index < continued_.sequences.size(); ++index) {
    for (int64_t layer = first_layer_; layer < first_layer_ + layers_; ++layer) {
      continued_.cache->take_back(continued_.sequences[index], layer, lengths_[index]);
    }
  }
}

}  // namespace regard::layers
