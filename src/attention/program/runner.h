// Runs a program on one tile at a time.
#pragma once

#include <algorithm>
#include <numeric>

#include "attention/problem.h"
#include "attention/program/program.h"
#include "base/scratch.h"
#include "cpu/tile_kernels.h"

namespace regard {

/// One worker's. Each instruction keeps its values, since the backward pass needs them.
///
/// A full instruction has them as [key][lane], with keys counted from the first in use. A diagonal
/// one has that of a key and a lane at (last key - key) · group + lane. Spare lanes hold anything.
template <class Real>
class ProgramRunner {
 public:
  struct Tile {
    int64_t sequence;
    const Strip& strip;
    int64_t first_key;  // Of those in use.
    int keys;
  };

  /// `program` may be null, and nothing is then to be run.
  ProgramRunner(const Program* program, const cpu::Kernels<Real>& kernels, Arena& arena)
      : program_(program), kernels_(kernels) {
    if (program == nullptr) return;
    values_ = arena.take<Real*>(std::ssize(program->instructions()));
    int index = 0;
    for (const Instruction& instruction : program->instructions()) {
      const int64_t size = room(instruction.domain);
      Real* values = arena.take<Real>(size);
      if (values == nullptr) continue;
      values_[index++] = values;
      if (instruction.operation == Operation::constant) {
        std::fill_n(values, size, static_cast<Real>(instruction.value));
      }
    }
  }

  /// Replaces the scores, which begin at the tile's first key in use, by the program's results.
  void run(const Tile& tile, Real* scores) const {
    const int result = program_->result();
    const bool keeps = program_->is_differentiated();
    for (int index = 0; index <= result; ++index) {
      const bool input = instruction(index).operation == Operation::score;
      if (!keeps && (input || index == result)) values_[index] = scores;
      input ? copy(tile, scores, values_[index]) : execute(tile, index);
    }
    copy(tile, values_[result], scores);
  }

  /// After `run`, turns the results' gradients into the scores'. It calls `add(table, offset,
  /// gradient)` for the tables that have one.
  template <class Add>
  void differentiate(const Tile& tile, Real* d_scores, const Add& add) const {
    const int lanes = tile.strip.vectors * kernels_.lanes;
    for (int key = 0; tile.strip.rows < lanes && key < tile.keys; ++key) {
      Real* row = d_scores + key * kernels_.strip_rows;
      std::fill(row + tile.strip.rows, row + lanes, 0);
    }
    const int last = static_cast<int>(program_->instructions().size()) - 1;
    values_[program_->d_result()] = values_[last] = d_scores;
    for (int index = program_->d_result() + 1; index <= last; ++index) {
      const Instruction& step = instruction(index);
      if (step.operation != Operation::scatter) {
        execute(tile, index);
        continue;
      }
      const Real* gradients = values_[step.operands[1]];
      for_each_offset(tile, step, [&](int at, int64_t offset) {
        if (gradients[at] != 0) add(step.table, offset, gradients[at]);
      });
    }
  }

 private:
  using Operand = typename cpu::Pass<Real>::Operand;
  using Word = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;

  const Instruction& instruction(int index) const { return program_->instructions()[index]; }
  int group() const { return static_cast<int>(program_->group()); }

  int64_t room(Domain domain) const {
    if (domain == Domain::full) return int64_t{cpu::tile_keys} * kernels_.strip_rows;
    if (domain == Domain::uniform) return cpu::max_lanes;
    return cpu::max_strip_rows +
           (domain == Domain::diagonal ? cpu::tile_keys * group() + cpu::max_lanes : 0);
  }

  /// The values in a domain, or in each of the full domain's `keys` rows.
  int width(const Tile& tile, Domain domain) const {
    if (domain == Domain::uniform) return 1;
    if (domain == Domain::key) return tile.keys;
    return tile.strip.rows + (domain == Domain::diagonal ? (tile.keys - 1) * group() : 0);
  }

  /// An instruction's values as one in the domain `user` reads them.
  Operand operand(const Tile& tile, int index, Domain user) const {
    if (index < 0) return {};
    const Domain own = instruction(index).domain;
    if (own == Domain::full) return {values_[index], kernels_.strip_rows};
    if (own != Domain::diagonal || user != Domain::full) return {values_[index], 0};
    return {values_[index] + (tile.keys - 1) * group(), -group()};
  }

  void copy(const Tile& tile, const Operand& from, Real* to) const {
    if (from.data == to) return;
    kernels_.program.apply({Operation::copy, to, {from}, tile.keys, tile.strip.rows});
  }
  void copy(const Tile& tile, const Real* from, Real* to) const {
    copy(tile, Operand{from, kernels_.strip_rows}, to);
  }

  void execute(const Tile& tile, int index) const {
    const Instruction& step = instruction(index);
    const Domain domain = step.domain;
    Real* const out = values_[index];
    if (step.operation < Operation::constant) {
      const auto [a, b, c] = step.operands;
      kernels_.program.apply({.operation = step.operation,
                              .out = out,
                              .operands = {operand(tile, a, domain), operand(tile, b, domain),
                                           operand(tile, c, domain)},
                              .keys = domain == Domain::full ? tile.keys : 1,
                              .width = width(tile, domain),
                              .size = step.size,
                              .stride = step.stride});
    } else if (step.operation == Operation::look_up) {
      look_up(tile, step, out);
    } else if (step.operation == Operation::spread) {
      spread(tile, step, out);
    } else if (step.operation == Operation::reduce) {
      reduce(tile, step, index);
    } else if (step.operation != Operation::constant) {
      read_input(tile, step, out);
    }
  }

  void read_input(const Tile& tile, const Instruction& step, Real* out) const {
    const Strip& strip = tile.strip;
    const int count = width(tile, step.domain);
    if (step.operation == Operation::batch) {
      *out = static_cast<Real>(tile.sequence);
      return;
    }
    const bool head = step.operation == Operation::head;
    const int64_t last_key = tile.first_key + tile.keys - 1;
    const auto first =
        static_cast<Real>(head                                 ? strip.kv_head * strip.group
                          : step.operation == Operation::key   ? tile.first_key
                          : step.operation == Operation::query ? strip.first_query
                                                               : strip.first_query - last_key);
    if (strip.group == 1 || step.operation == Operation::key) {
      for (int at = 0; at < count; ++at) out[at] = first + static_cast<Real>(at);
      return;
    }
    int64_t member = strip.first_member;
    for (int at = 0, query = 0; at < count; ++at) {
      out[at] = first + static_cast<Real>(head ? member : query);
      if (++member < strip.group) continue;
      member = 0;
      ++query;
    }
  }

  /// Calls `visit(place among the values, offset)`, unless an offset is out of range.
  template <class Visit>
  void for_each_offset(const Tile& tile, const Instruction& step, const Visit& visit) const {
    const auto size = static_cast<Word>(program_->tables()[step.table].values.shape()[0]);
    const Operand offsets = operand(tile, step.operands[0], step.domain);
    const int count = width(tile, step.domain);
    const int pitch = kernels_.strip_rows;
    for (int key = 0; key < (step.domain == Domain::full ? tile.keys : 1); ++key) {
      const Real* row = offsets.data + key * offsets.key_stride;
      for (int at = 0; at < count; ++at) {
        const auto offset = std::bit_cast<Word>(row[at]);
        if (offset >= size) [[unlikely]]
          return program_->note_bad_index(step.table);
        visit(key * pitch + at, static_cast<int64_t>(offset));
      }
    }
  }

  void look_up(const Tile& tile, const Instruction& step, Real* out) const {
    const ConstView& table = program_->tables()[step.table].values;
    const auto gather = [&, data = static_cast<const std::byte*>(table.data())]<class T>(T) {
      for_each_offset(tile, step, [=](int at, int64_t offset) {
        const T entry = read<T>(data + offset * int64_t{sizeof(T)});
        if constexpr (std::is_integral_v<T>) {
          out[at] = static_cast<Real>(entry);
        } else {
          out[at] = convert<Real>(entry);
        }
      });
    };
    if (is_floating(table.dtype())) return with_floating_type(table.dtype(), gather);
    if (table.dtype() == DType::int64) return gather(int64_t{});
    table.dtype() == DType::int32 ? gather(std::int32_t{}) : gather(std::int8_t{});
  }

  void spread(const Tile& tile, const Instruction& step, Real* out) const {
    const int source = step.operands[0];
    const Domain from = instruction(source).domain;
    if (from == Domain::uniform) {
      std::fill_n(out, width(tile, step.domain), *values_[source]);
    } else if (from == Domain::key) {
      for (int key = 0; key < tile.keys; ++key) {
        std::fill_n(out + key * kernels_.strip_rows, tile.strip.rows, values_[source][key]);
      }
    } else {
      copy(tile, operand(tile, source, Domain::full), out);
    }
  }

  void reduce(const Tile& tile, const Instruction& step, int index) const {
    Real* const from = values_[step.operands[0]];
    Real* const out = values_[index];
    if (step.domain == Domain::uniform) {
      const int count = width(tile, instruction(step.operands[0]).domain);
      *out = static_cast<Real>(std::accumulate(from, from + count, 0.0));
    } else if (step.domain == Domain::key) {
      for (int key = 0; key < tile.keys; ++key) {
        out[key] = kernels_.matrices.dot(from + key * kernels_.strip_rows, cpu::ones<Real>.data(),
                                         tile.strip.rows);
      }
    } else {
      std::fill_n(out, room(step.domain), 0);
      const Operand sums = operand(tile, index, Domain::full);
      kernels_.passes.sum_terms(
          {.data = from, .keys = {0, tile.keys}, .vectors = tile.strip.vectors},
          out + (sums.data - out), static_cast<int>(sums.key_stride));
    }
  }

  const Program* program_;
  const cpu::Kernels<Real>& kernels_;
  Real** values_ = nullptr;
};

}  // namespace regard
