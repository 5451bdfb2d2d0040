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

Rollback::Rollback(Pass& pass, const Continued& continued, int64_t layer)
    : continued_(continued),
      layer_(layer),
      lengths_(pass.temporaries().take<int64_t>(std::ssize(continued.sequences))) {
  for (std::size_t index = 0; index < continued.sequences.size(); ++index) {
    lengths_[index] = continued.cache->length(continued.sequences[index], layer);
  }
}

Rollback::~Rollback() {
  for (std::size_t index = 0; index < continued_.sequences.size(); ++index) {
    const int64_t sequence = continued_.sequences[index];
    try {
      if (continued_.cache->length(sequence, layer_) > lengths_[index]) {
        continued_.cache->truncate(sequence, lengths_[index]);
      }
    } catch (const std::exception&) {
      continue;  // Another layer is shorter still, or another thread has released the sequence.
    }
  }
}

}  // namespace regard::layers
