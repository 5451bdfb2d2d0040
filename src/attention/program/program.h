// A score program: element-wise operations and look-ups that change each score, or decide whether a
// query sees a key.
//
// Most of such a program does not depend on the score, or on the query and the key at once. So each
// instruction runs in the smallest domain that holds all its values in a tile.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "base/errors.h"
#include "cpu/program_kernels.h"

namespace regard {

using cpu::Operation;

constexpr int max_program_nodes = 512;

/// An operation on earlier nodes. The last node is the result.
struct Node {
  Operation operation;
  std::array<int, 3> operands{-1, -1, -1};
  double value = 0;  // Of a constant.
  int64_t size = 0;  // Of an offset's axis.
  int64_t stride = 0;
  int table = 0;
};

enum class Domain : std::uint8_t {
  uniform,   // One value for the tile.
  row,       // One for each row of the strip.
  key,       // One for each key.
  diagonal,  // One for each head and distance.
  full,      // One for each score.
};

struct Instruction : Node {
  Domain domain;
};

/// Both are contiguous, with one axis.
struct Table {
  ConstView values;
  std::optional<View> gradient{};
};

class Program {
 public:
  /// `group` is how many query heads share a strip.
  Program(const Checker& check, std::span<const Node> nodes, std::vector<Table> tables,
          int64_t group);

  /// Appends the instructions that take the result's gradient to the score and to the tables that
  /// have a `gradient`.
  void differentiate();

  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<Table>& tables() const { return tables_; }
  int64_t group() const { return group_; }
  bool trains_tables() const;

  /// The forward instructions end with the result.
  int result() const { return result_; }
  bool is_differentiated() const { return std::ssize(instructions_) > result_ + 1; }
  /// The backward ones begin with the result's gradient, and end with the score's.
  int d_result() const { return result_ + 1; }

  /// For a worker that meets an index out of range.
  void note_bad_index(int table) const { bad_table_ = table; }
  /// Throws std::out_of_range if one did.
  void refuse_bad_index() const;

 private:
  class Lowering;
  class Differentiation;

  int emit(const Node& node, Domain domain);

  Checker check_;
  std::vector<Instruction> instructions_;
  std::vector<Table> tables_;
  int64_t group_;
  int result_ = 0;
  mutable std::atomic<int> bad_table_ = -1;
};

}  // namespace regard
