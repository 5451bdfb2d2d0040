// What happens to scores between the two products: the options, dropout and the softmax's state.
//
// A `Place` says where a thread's sums lie. For `(n, element)` it gives `head`, `query` and `key`,
// which are within the arrays even for padding, and whether the key is `visible` and `kept`.
#pragma once

#include "cuda/kernels/visibility.h"

namespace regard::cuda {

/// A bit for each of eight keys that dropout keeps. It is the stream of cpu/kernels/dropout.h.
REGARD_DEVICE uint32_t kept_keys(const Job& job, int sequence, int head, int query, int eighth) {
  const uint64_t seed = job.seed + (job.seed_offset == nullptr ? 0 : *job.seed_offset);
  uint32_t words[4] = {static_cast<uint32_t>(eighth), static_cast<uint32_t>(query),
                       static_cast<uint32_t>(head), static_cast<uint32_t>(sequence)};
  REGARD_UNROLLED
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words[0] = static_cast<uint32_t>(second >> 32) ^ words[1] ^
               (static_cast<uint32_t>(seed) + round * 0x9E3779B9);
    words[1] = static_cast<uint32_t>(second);
    words[2] = static_cast<uint32_t>(first >> 32) ^ words[3] ^
               (static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85);
    words[3] = static_cast<uint32_t>(first);
  }
  uint32_t bits = 0;
  REGARD_UNROLLED
  for (int key = 0; key < 8; ++key) {
    bits |= static_cast<uint32_t>((words[key / 2] >> key % 2 * 16 & 0xffff) >= job.drop_threshold)
            << key;
  }
  return bits;
}

/// A place whose rows are queries, and whose columns are up to a tile of keys.
struct QueryRows {
  int heads[2];
  int queries[2];
  int first_key;
  int last_key;
  uint64_t visible_keys[2]{};
  uint64_t kept_by_dropout[2]{};

  REGARD_DEVICE int head(int element) const { return heads[element / 2]; }
  REGARD_DEVICE int query(int /*n*/, int element) const { return queries[element / 2]; }
  REGARD_DEVICE int key(int n, int element) const {
    return least(first_key + lane_column() + 8 * n + element % 2, last_key);
  }
  REGARD_DEVICE bool visible(int n, int element) const { return bit(visible_keys, n, element); }
  REGARD_DEVICE bool kept(int n, int element) const { return bit(kept_by_dropout, n, element); }

  REGARD_DEVICE void find_visible(const Visibility& visibility) {
    REGARD_UNROLLED
    for (int row = 0; row < 2; ++row) {
      visible_keys[row] = visibility.keys(heads[row], queries[row], first_key / tile_keys) >>
                          (first_key % tile_keys + lane_column());
    }
  }

  /// The four lanes of a row draw a quarter each.
  template <int Keys>
  REGARD_DEVICE void find_kept(const Job& job, int sequence) {
    REGARD_UNROLLED
    for (int row = 0; row < 2; ++row) {
      uint64_t bits = 0;
      REGARD_ROLLED
      for (int eighth = lane_index() & 3; eighth < Keys / 8; eighth += 4) {
        bits |= uint64_t{kept_keys(job, sequence, heads[row], queries[row], first_key / 8 + eighth)}
                << 8 * eighth;
      }
      bits |= shuffle_xor(bits, 1);
      kept_by_dropout[row] = (bits | shuffle_xor(bits, 2)) >> lane_column();
    }
  }

 private:
  REGARD_DEVICE static bool bit(const uint64_t (&words)[2], int n, int element) {
    return (words[element / 2] >> (8 * n + element % 2) & 1) != 0;
  }
};

/// In a row of `relative_bias`, for a key so far after a query's index.
REGARD_DEVICE int relative_entry(const Job& job, const Sequence& sequence, int ahead) {
  const int64_t distance = int64_t{ahead} - sequence.query_offset;
  return job.radius +
         static_cast<int>(least<int64_t>(most<int64_t>(distance, -job.radius), job.radius));
}

/// From q·k to scores. `capped(n, element, slope)` gets the softcap's derivative.
template <bool General, int N, class Place, class Capped>
REGARD_DEVICE void adjust_scores(const Job& job, const Sequence& sequence, const Place& place,
                                 Sums (&scores)[N], const Capped& capped) {
  each_sum<N>([&](int n, int element) { scores[n][element] *= job.scale; });
  if constexpr (General) {
    if (job.softcap != 0) {
      const float inverse = 1 / job.softcap;
      each_sum<N>([&](int n, int element) {
        const float share = tanhf(scores[n][element] * inverse);
        scores[n][element] = job.softcap * share;
        capped(n, element, fmaf(-share, share, 1));
      });
    }
    if (job.slopes) {
      const float slopes[] = {real_at(job.slopes, sequence.index, place.head(0)),
                              real_at(job.slopes, sequence.index, place.head(2))};
      each_sum<N>([&](int n, int element) {
        const int64_t distance =
            int64_t{place.query(n, element) - place.key(n, element)} + sequence.query_offset;
        scores[n][element] =
            fmaf(-slopes[element / 2], fabsf(static_cast<float>(distance)), scores[n][element]);
      });
    }
    const int index = here(sequence.index);
    const auto add = [&](const Array& terms, const auto& address) {
      if (terms && terms.dtype == DType::float32) {
        each_sum<N>([&](int n, int element) {
          scores[n][element] += *reinterpret_cast<const float*>(address(n, element));
        });
      } else if (terms) {
        each_sum<N>([&](int n, int element) {
          scores[n][element] += half_at(address(n, element), terms.dtype);
        });
      }
    };
    add(job.relative_bias, [&](int n, int element) {
      const int ahead = here(place.key(n, element)) - place.query(n, element);
      return job.relative_bias.at(index, place.head(element), 0,
                                  relative_entry(job, sequence, ahead));
    });
    add(job.bias.source, [&](int n, int element) {
      return job.bias.source.at(index, place.head(element), place.query(n, element),
                                place.key(n, element));
    });
  }
}

/// As attention/softmax_state.h.
struct RowState {
  float max = -infinite;
  float sum = 0;

  REGARD_DEVICE float share_at(float top) const { return sum == 0 ? 0 : sum * expf(max - top); }

  /// Adds the sink, and writes whichever of the log-sum-exp and the state the caller asked for.
  REGARD_DEVICE RowState finish(const Job& job, const Sequence& sequence, int head, int query,
                                bool writes) const {
    RowState all = *this;
    if (job.sinks) {
      const float sink = real_at(job.sinks, sequence.index, head);
      all.max = fmaxf(max, sink);
      all.sum = share_at(all.max) + (sink == -infinite ? 0 : expf(sink - all.max));
    }
    if (writes && job.lse)
      *sequence.query_row<float>(job.lse, head, query) = all.max + logf(all.sum);
    if (writes && job.state) {
      *job.state.at<float>(sequence.index, head, sequence.first_query + query, 0) = all.max;
      *job.state.at<float>(sequence.index, head, sequence.first_query + query, 1) = all.sum;
    }
    return all;
  }

  /// What a part's sums of values count for in the mean over `all`.
  REGARD_DEVICE float factor_in(const RowState& all) const {
    return sum == 0 ? 0 : expf(max - all.max) / all.sum;
  }
};

}  // namespace regard::cuda
