// A program's backward pass, as more instructions of the same kind.
//
// A hidden score's gradient is 0, and its partial derivatives may be NaN or Inf. So gradients are
// multiplied by `chain`, which keeps a 0.
#include <numbers>

#include "attention/program/program.h"

namespace regard {

class Program::Differentiation {
 public:
  explicit Differentiation(Program& program)
      : program_(program), gradients_(program.result_ + 1, -1) {
    for (const Instruction& instruction : program.instructions_) {
      varies_.push_back(has_gradient(instruction));
    }
  }

  void run() {
    // The runner puts the result's gradient here.
    gradients_.back() = program_.emit({Operation::score}, Domain::full);
    int d_score = -1;
    for (int index = program_.result_; index >= 0; --index) {
      if (gradients_[index] < 0 || !varies_[index]) continue;
      if (program_.instructions_[index].operation == Operation::score) d_score = gradients_[index];
      pass_back(index);
    }
    domain_ = Domain::full;
    make(Operation::copy, d_score >= 0 ? d_score : number(0));
  }

 private:
  using enum Operation;

  bool has_gradient(const Instruction& instruction) const {
    const auto varies = [&](int slot) {
      return instruction.operands[slot] >= 0 && varies_[instruction.operands[slot]];
    };
    switch (instruction.operation) {
      case score:
        return true;
      case look_up:
        return program_.tables_[instruction.table].gradient.has_value();
      case select:
        return varies(1) || varies(2);
      case copy:
      case floor:
      case less:
      case less_equal:
      case equal:
      case bit_and:
      case offset:
        return false;
      default:
        return varies(0) || varies(1);
    }
  }

  int make(Operation operation, int a, int b = -1, int c = -1) {
    return program_.emit({operation, {a, b, c}}, domain_);
  }

  int number(double value) {
    return program_.emit({.operation = constant, .value = value},
                         domain_ == Domain::full ? Domain::row : domain_);
  }

  void pass_back(int index) {
    const Instruction instruction = program_.instructions_[index];
    const int gradient = gradients_[index];
    domain_ = instruction.domain;
    if (instruction.operation == look_up) {
      program_.emit({.operation = scatter,
                     .operands = {instruction.operands[0], gradient, -1},
                     .table = instruction.table},
                    domain_);
      return;
    }
    for (int slot = 0; slot < 3; ++slot) {
      const int operand = instruction.operands[slot];
      if (operand < 0 || !varies_[operand] || (instruction.operation == select && slot == 0)) {
        continue;
      }
      domain_ = instruction.domain;
      int part = share(instruction, index, slot, gradient);
      const Domain own = program_.instructions_[operand].domain;
      if (std::exchange(domain_, own) != own) part = make(reduce, part);
      gradients_[operand] = gradients_[operand] < 0 ? part : make(add, gradients_[operand], part);
    }
  }

  /// What the operand in `slot` gets of the gradient of instruction `y`.
  int share(const Instruction& instruction, int y, int slot, int gradient) {
    const auto [a, b, c] = instruction.operands;
    switch (instruction.operation) {
      case add:
      case spread:
      case to_float32:
        return gradient;
      case select:
        return slot == 1 ? make(select, a, gradient, number(0))
                         : make(select, a, number(0), gradient);
      default:
        return make(chain, gradient,
                    b < 0 ? derivative(instruction.operation, a, y)
                          : partial_derivative(instruction.operation, a, b, y, slot == 0));
    }
  }

  int negated(int a) { return make(multiply, a, number(-1)); }
  int sign(int a, int b) {
    const int above = make(less, b, a);
    return make(subtract, above, make(less, a, b));
  }

  /// Of y = f(a).
  int derivative(Operation f, int a, int y) {
    const auto over = [&](double top, int bottom) { return make(divide, number(top), bottom); };
    const auto times = [&](double factor, int x) { return make(multiply, number(factor), x); };
    const auto plus_one = [&](int x) { return make(add, x, number(1)); };
    switch (f) {
      case abs:
        return sign(a, number(0));
      case tanh:
        return plus_one(negated(make(multiply, y, y)));
      case sqrt:
        return over(0.5, y);
      case exp2:
        return times(std::numbers::ln2, y);
      case expm1:
        return plus_one(y);
      case log:
        return over(1, a);
      case log2:
        return over(std::numbers::log2e, a);
      case log10:
        return over(std::numbers::log10e, a);
      case log1p:
        return over(1, plus_one(a));
      case sin:
        return make(cos, a);
      case cos:
        return negated(make(sin, a));
      case erf:
        return times(2 * std::numbers::inv_sqrtpi, make(exp, negated(make(multiply, a, a))));
      default:  // exp
        return y;
    }
  }

  /// Of y = f(a, b), by the `first` operand or the second.
  int partial_derivative(Operation f, int a, int b, int y, bool first) {
    switch (f) {
      case subtract:
        return number(first ? 1 : -1);
      case divide:
        return make(divide, first ? number(1) : negated(y), b);
      case minimum:
      case maximum: {  // A tie gives each operand half, as in PyTorch.
        const int wins = first == (f == maximum) ? sign(a, b) : sign(b, a);
        const int doubled = make(add, wins, number(1));
        return make(multiply, doubled, number(0.5));
      }
      case power:
        if (first) return make(chain, b, make(power, a, make(subtract, b, number(1))));
        return make(chain, y, make(log, make(select, a, a, number(1))));  // 0 where a is.
      case fmod:
        return first ? number(1) : make(divide, make(subtract, y, a), b);
      default:  // multiply and chain
        return first ? b : a;
    }
  }

  Program& program_;
  std::vector<bool> varies_;    // Whether each forward instruction leads to a gradient.
  std::vector<int> gradients_;  // The instruction that has its gradient so far.
  Domain domain_ = Domain::full;
};

void Program::differentiate() {
  Differentiation(*this).run();
}

}  // namespace regard
