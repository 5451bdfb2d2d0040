// Moving rows between the caller's memory and the kernels' layouts.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// strip[column][lane] = load(rows[lane], column), for columns [begin, end).
template <class Isa, class Load>
REGARD_INLINE void transpose_in(const RowList<const std::byte>& list, int begin, int end,
                                const Load& load_vector, auto* strip) {
  for (int first = 0; first < list.count; first += Isa::lanes) {
    const std::byte* rows[Isa::lanes];
    for (int i = 0; i < Isa::lanes; ++i) rows[i] = list.rows[std::min(first + i, list.count - 1)];
    for (int column = begin; column < end; column += Isa::lanes) {
      Vec<Isa> block[Isa::lanes];
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) block[i] = load_vector(rows[i], column);
      Isa::transpose(block);
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) {
        store<Isa>(block[i], strip + (column + i) * strip_rows<Isa> + first);
      }
    }
  }
}

/// Writes whole blocks of columns, so `strip` needs room for the width rounded up to a vector.
template <class Isa>
void load_strip(const RowList<const std::byte>& list, Real<Isa> factor, Real<Isa>* strip) {
  with_access<Isa>(list.format, [&](const auto access) {
    const auto whole = [&](const std::byte* row, int column) {
      return access.load_whole(row, column) * factor;
    };
    const auto part = [&](const std::byte* row, int column) {
      return access.load(row, column) * factor;
    };
    transpose_in<Isa>(list, 0, access.whole(), whole, strip);
    if (access.whole() < list.format.width) {
      transpose_in<Isa>(list, access.whole(), list.format.width, part, strip);
    }
  });
}

template <class Isa>
void store_strip(const Real<Isa>* strip, const RowList<std::byte>& list) {
  with_access<Isa>(list.format, [&](const auto access) {
    const int width = list.format.width;
    for (int first = 0; first < list.count; first += Isa::lanes) {
      const int rows = std::min(Isa::lanes, list.count - first);
      for (int column = 0; column < width; column += Isa::lanes) {
        Vec<Isa> block[Isa::lanes];
        REGARD_UNROLL
        for (int i = 0; i < Isa::lanes; ++i) {
          block[i] = load<Isa>(strip + (column + i) * strip_rows<Isa> + first);
        }
        Isa::transpose(block);
        if (rows == Isa::lanes && column < access.whole()) {
          REGARD_UNROLL
          for (int i = 0; i < Isa::lanes; ++i) {
            access.store_whole(block[i], list.rows[first + i], column);
          }
        } else {
          Vec<Isa> spilled[Isa::lanes];
          REGARD_UNROLL
          for (int i = 0; i < Isa::lanes; ++i) spilled[i] = block[i];
          for (int i = 0; i < rows; ++i) access.store(spilled[i], list.rows[first + i], column);
        }
      }
    }
  });
}

/// Calls `visit(vector, column)` along a row.
template <class Isa, class Access, class Visit>
REGARD_INLINE void read_row(const Access& access, const std::byte* row, int width,
                            const Visit& visit) {
  int column = 0;
  for (; column < access.whole(); column += Isa::lanes) {
    visit(access.load_whole(row, column), column);
  }
  for (; column < width; column += Isa::lanes) visit(access.load(row, column), column);
}

/// packed[key][column] = filter(source.row(key)[column])
template <class Isa, class Filter>
REGARD_INLINE void pack_through(const RowList<const std::byte>& source, KeySpan span,
                                Real<Isa>* packed, Filter& filter) {
  with_key_access<Isa>(source.format, [&](const auto access) {
    const int width = source.format.width;  // Copies that the stores cannot alias.
    Filter local = filter;
    const std::ptrdiff_t pitch = packed_pitch(width);
    for (int key = span.begin; key < span.end; ++key) {
      Real<Isa>* row = packed + key * pitch;
      read_row<Isa>(access, source.row(key), width,
                    [&](Vec<Isa> vector, int column) { store<Isa>(local(vector), row + column); });
    }
    filter = local;
  });
}

template <class Isa>
struct NoFilter {
  REGARD_INLINE Vec<Isa> operator()(Vec<Isa> vector) const { return vector; }
  bool met_others() const { return false; }
};

/// Passes finite numbers, turns the rest into 0, and remembers if there were any.
template <class Isa>
class FiniteFilter {
 public:
  FiniteFilter() : others_{} {}

  REGARD_INLINE Vec<Isa> operator()(Vec<Isa> vector) {
    constexpr auto exponent = std::bit_cast<typename Isa::Word>(infinity<Real<Isa>>);
    const auto other = reinterpret_cast<Bits<Isa>>((bits_of<Isa>(vector) & exponent) == exponent);
    others_ |= other;
    return from_bits<Isa>(bits_of<Isa>(vector) & ~other);
  }

  bool met_others() const {
    typename Isa::Word any = 0;
    for (int lane = 0; lane < Isa::lanes; ++lane) any |= others_[lane];
    return any != 0;
  }

 private:
  Bits<Isa> others_;
};

template <class Isa>
bool pack_rows(const RowList<const std::byte>& rows, KeySpan span, bool finite_only,
               Real<Isa>* packed) {
  const auto pack = [&](auto filter) {
    pack_through<Isa>(rows, span, packed, filter);
    return filter.met_others();
  };
  return finite_only ? pack(FiniteFilter<Isa>()) : pack(NoFilter<Isa>());
}

template <class Isa>
void load_row(const std::byte* row, const RowLayout& format, Real<Isa>* values) {
  with_access<Isa>(format, [&](const auto access) {
    read_row<Isa>(access, row, format.width,
                  [&](Vec<Isa> vector, int column) { store<Isa>(vector, values + column); });
  });
}

template <class Isa>
void add_row(const std::byte* row, const RowLayout& format, Real<Isa> weight, Real<Isa>* sum) {
  with_access<Isa>(format, [&](const auto access) {
    read_row<Isa>(access, row, format.width, [&](Vec<Isa> vector, int column) {
      store<Isa>(Isa::fma(vector, Isa::broadcast(weight), load<Isa>(sum + column)), sum + column);
    });
  });
}

/// row = values · factor, plus the row itself if it is to `add`. Adding 0 instead makes -0 into 0,
/// whose sign could otherwise come from a hidden value.
template <class Isa, class Access>
REGARD_INLINE void write_row(const Access& access, const Real<Isa>* values, Real<Isa> factor,
                             bool add, std::byte* row) {
  const Vec<Isa> scale = Isa::broadcast(factor);
  int column = 0;
  for (; column < access.whole(); column += Isa::lanes) {
    const Vec<Isa> before = add ? access.load_whole(row, column) : Vec<Isa>{};
    access.store_whole(Isa::fma(load<Isa>(values + column), scale, before), row, column);
  }
  for (; column < access.width(); column += Isa::lanes) {
    const Vec<Isa> before = add ? access.load(row, column) : Vec<Isa>{};
    access.store(Isa::fma(load<Isa>(values + column), scale, before), row, column);
  }
}

template <class Isa>
void store_rows(const Real<Isa>* packed, KeySpan span, Real<Isa> factor, bool add,
                const MutableRowRun& rows) {
  with_access<Isa>(rows.format, [&](const auto access) {
    const MutableRowRun run = rows;  // A copy that the stores cannot alias.
    const std::ptrdiff_t pitch = packed_pitch(run.format.width);
    for (int key = span.begin; key < span.end; ++key) {
      write_row<Isa>(access, packed + key * pitch, factor, add, run.row(key));
    }
  });
}

template <class Isa>
void store_scaled(const Real<Isa>* packed, const Real<Isa>* factors,
                  const RowList<std::byte>& list) {
  with_access<Isa>(list.format, [&](const auto access) {
    const std::ptrdiff_t pitch = packed_pitch(list.format.width);
    for (int row = 0, count = list.count; row < count; ++row) {
      write_row<Isa>(access, packed + row * pitch, factors[row], false, list.row(row));
    }
  });
}

}  // namespace regard::cpu
