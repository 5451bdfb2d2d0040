// From a program's nodes to its instructions, each in its domain.
#include "attention/program/program.h"

#include <algorithm>
#include <map>

#include "base/elements.h"

namespace regard {
namespace {

int operand_count(Operation operation) {
  if (operation < Operation::add || operation == Operation::look_up) return 1;
  if (operation < Operation::select) return 2;
  return operation == Operation::select ? 3 : 0;
}

bool is_sound(const Node& node, int index, int64_t tables) {
  for (int slot = 0; slot < 3; ++slot) {
    const int operand = node.operands[slot];
    if (slot < operand_count(node.operation) ? operand < 0 || operand >= index : operand != -1) {
      return false;
    }
  }
  return node.operation <= Operation::look_up &&
         (node.operation != Operation::look_up || (node.table >= 0 && node.table < tables));
}

}  // namespace

class Program::Lowering {
 public:
  Lowering(Program& program, std::span<const Node> nodes) : program_(program), nodes_(nodes) {
    for (const Node& node : nodes) {
      unsigned own = bit(node.operation);
      for (const int operand : node.operands) own |= operand < 0 ? 0 : inputs_[operand];
      inputs_.push_back(own);
    }
  }

  /// The instruction that has a node's values in a form that one in domain `user` can read.
  int lower(int index, Domain user) {
    const Domain own = domain_of(index, user);
    const int computed = once(index, own, [&] { return compute(nodes_[index], own); });
    // A full instruction reads rows and diagonals where they lie.
    const Domain needed = user != Domain::full     ? user
                          : own == Domain::uniform ? Domain::row
                          : own == Domain::key     ? Domain::full
                                                   : own;
    if (needed == own) return computed;
    return once(index, needed,
                [&] { return program_.emit({Operation::spread, {computed, -1, -1}}, needed); });
  }

 private:
  /// For the inputs that vary within a tile.
  unsigned bit(Operation operation) const {
    const bool varies = operation >= Operation::score && operation <= Operation::distance &&
                        operation != Operation::batch &&
                        (operation != Operation::head || program_.group_ > 1);
    return varies ? 1U << (static_cast<int>(operation) - static_cast<int>(Operation::score)) : 0;
  }

  Domain domain_of(int index, Domain user) const {
    const unsigned inputs = inputs_[index];
    const unsigned others = inputs & ~bit(Operation::head);
    if (nodes_[index].operation == Operation::constant) {
      return user == Domain::full ? Domain::row : user;
    }
    if (inputs == 0) return Domain::uniform;
    if (others == 0) return user == Domain::diagonal ? user : Domain::row;
    if (others == bit(Operation::query)) return Domain::row;
    if (inputs == bit(Operation::key)) return Domain::key;
    // With a larger group, a tile would have more diagonals than scores.
    const bool few = program_.group_ <= 16;
    return few && others == bit(Operation::distance) ? Domain::diagonal : Domain::full;
  }

  int compute(Node node, Domain domain) {
    if (node.operation == Operation::distance && domain == Domain::full) {
      const int query = program_.emit({Operation::query}, Domain::row);
      const int key = program_.emit({Operation::key}, Domain::key);
      const int keys = program_.emit({Operation::spread, {key, -1, -1}}, domain);
      return program_.emit({Operation::subtract, {query, keys, -1}}, domain);
    }
    for (int& operand : node.operands) {
      if (operand >= 0) operand = lower(operand, domain);
    }
    return program_.emit(node, domain);
  }

  template <class Make>
  int once(int index, Domain domain, const Make& make) {
    const auto found = made_.find({index, domain});
    if (found != made_.end()) return found->second;
    const int instruction = make();
    made_[{index, domain}] = instruction;
    return instruction;
  }

  Program& program_;
  std::span<const Node> nodes_;
  std::vector<unsigned> inputs_;  // For each node, the `bit` of all that it depends on.
  std::map<std::pair<int, Domain>, int> made_;
};

Program::Program(const Checker& check, std::span<const Node> nodes, std::vector<Table> tables,
                 int64_t group)
    : check_(check), tables_(std::move(tables)), group_(group) {
  check.in_range("the number of operations", std::ssize(nodes), 1, max_program_nodes);
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (!is_sound(nodes[index], index, std::ssize(tables_))) {
      check.refuse("operation ", index, " of the program is malformed");
    }
  }
  for (const auto& [values, gradient] : tables_) {
    check.well_formed("a captured tensor", values);
    const int64_t size = element_count(values.shape());
    check.in_range("the size of a captured tensor", size, 0, cpu::bad_offset - 1);
    if (values.rank() != 1 || (size > 1 && values.strides()[0] != 1)) {
      check.refuse("a captured tensor has strides ", values.strides(), ", expected (1,)");
    }
    if (!gradient) continue;
    check.output("a captured tensor's gradient", *gradient, sum_type(gradient->dtype()), {size});
  }
  result_ = Lowering(*this, nodes).lower(static_cast<int>(nodes.size()) - 1, Domain::full);
  if (instructions_[result_].domain != Domain::full) {
    result_ = emit({Operation::spread, {result_, -1, -1}}, Domain::full);
  }
}

int Program::emit(const Node& node, Domain domain) {
  instructions_.push_back({node, domain});
  return static_cast<int>(instructions_.size()) - 1;
}

bool Program::trains_tables() const {
  return std::ranges::any_of(tables_,
                             [](const Table& table) { return table.gradient.has_value(); });
}

void Program::refuse_bad_index() const {
  if (bad_table_ < 0) return;
  check_.refuse<std::out_of_range>(
      "an index is out of range for a captured tensor of ",
      element_count(tables_[bad_table_].values.shape()),
      " elements, expected all in range, also where a mask hides the key");
}

}  // namespace regard
