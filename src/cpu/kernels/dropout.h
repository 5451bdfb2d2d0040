// Dropout's random numbers: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1,
// 2, 3", 2011). The counter is (key / 8, query, head, sequence) and the key is the seed, so a draw
// depends on nothing else, and the backward pass can make it again. Each of the 8 keys gets 16 of
// the 128 bits.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// Philox needs both halves of 32 × 32-bit products, so each word has a 64-bit lane to itself. The
/// upper halves hold junk that no result depends on.
template <class Isa>
struct PhiloxWords {
  using Wide = typename Isa::Wide;
  Wide word[4];

  REGARD_INLINE void round(Wide key0, Wide key1) {
    const Wide first = Isa::multiply_low_halves(word[0], Wide{} + 0xD2511F53U);
    const Wide second = Isa::multiply_low_halves(word[2], Wide{} + 0xCD9E8D57U);
    word[0] = second >> 32 ^ (word[1] ^ key0);
    word[1] = second;
    word[2] = first >> 32 ^ (word[3] ^ key1);
    word[3] = first;
  }
};

/// draws[key / 2][lane] gets one 32-bit word: its low half is the even key's.
template <class Isa>
void draw(const DropoutCounters& counters, const ScoreTile<Real<Isa>>& draws) {
  using Wide = typename Isa::Wide;
  using Word = typename Isa::Word;
  constexpr int rounds = 10;
  constexpr int parts = 8 / sizeof(Word);  // The even and the odd lanes, unless lanes have 64 bits.

  Wide keys[rounds][2];
  for (std::uint32_t round = 0; round < rounds; ++round) {
    keys[round][0] = Wide{} + (static_cast<std::uint32_t>(counters.seed) + round * 0x9E3779B9U);
    keys[round][1] =
        Wide{} + (static_cast<std::uint32_t>(counters.seed >> 32) + round * 0xBB67AE85U);
  }
  const auto per_lane = [](const std::uint32_t* values) {
    Word words[Isa::lanes];
    std::copy_n(values, Isa::lanes, words);
    return reinterpret_cast<Wide>(load<Isa>(words));
  };

  for (int lane = 0; lane < draws.vectors * Isa::lanes; lane += Isa::lanes) {
    const Wide queries = per_lane(counters.queries + lane);
    const Wide heads = per_lane(counters.heads + lane);
    for (int key = draws.keys.begin / 8 * 8; key < draws.keys.end; key += 8) {
      const Wide group = Wide{} + (counters.first_key + key) / 8;
      PhiloxWords<Isa> state[parts];
      REGARD_UNROLL
      for (int part = 0; part < parts; ++part) {
        state[part] = {
            {group, queries >> (32 * part), heads >> (32 * part), Wide{} + counters.sequence}};
      }
      REGARD_UNROLL
      for (const auto& [key0, key1] : keys) {
        REGARD_UNROLL
        for (PhiloxWords<Isa>& part : state) part.round(key0, key1);
      }
      REGARD_UNROLL
      for (int index = 0; index < 4; ++index) {
        Wide words = state[0].word[index] & 0xffffffffU;
        if constexpr (parts == 2) words |= state[1].word[index] << 32;
        store<Isa>(reinterpret_cast<Vec<Isa>>(words),
                   draws.data + (key / 2 + index) * strip_rows<Isa> + lane);
      }
    }
  }
}

/// Works on whole pairs of keys, so it may touch one row of the tile on either side of its span.
template <class Isa>
void drop(const ScoreTile<Real<Isa>>& weights, const Real<Isa>* draws, int threshold,
          Real<Isa> factor) {
  using Signed = decltype(Bits<Isa>{} == Bits<Isa>{});
  const ScoreTile<Real<Isa>> tile = weights;
  const auto apply = [=](Bits<Isa> number, Real<Isa>* address) {
    const auto dropped = reinterpret_cast<Bits<Isa>>(reinterpret_cast<Signed>(number) < threshold);
    store<Isa>(from_bits<Isa>(bits_of<Isa>(load<Isa>(address) * factor) & ~dropped), address);
  };
  with_constant<Isa::strip_vectors>(tile.vectors, [&]<int Vectors>() {
    for (std::ptrdiff_t pair = tile.keys.begin / 2; 2 * pair < tile.keys.end; ++pair) {
      Real<Isa>* even = tile.data + 2 * pair * strip_rows<Isa>;
      REGARD_UNROLL
      for (int lane = 0; lane < Vectors * Isa::lanes; lane += Isa::lanes) {
        const Bits<Isa> words = bits_of<Isa>(load<Isa>(draws + pair * strip_rows<Isa> + lane));
        apply(words & 0xffff, even + lane);
        apply(words >> 16, even + strip_rows<Isa> + lane);
      }
    }
  });
}

}  // namespace regard::cpu
