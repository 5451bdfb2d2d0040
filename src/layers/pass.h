// What one forward or backward call shares among its layers: threads, kernels and memory.
#pragma once

#include <span>

#include "base/memory.h"
#include "base/threads/parallel.h"
#include "cpu/path.h"
#include "layers/matrix.h"

namespace regard::layers {

class Pass {
 public:
  /// `tape` receives what a backward pass will need. It is null if none will follow.
  explicit Pass(Executor* executor, Stack* tape = nullptr);
  ~Pass();
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  Executor& executor() const { return executor_; }
  const cpu::LayerKernels& kernels() const { return kernels_; }
  bool trains() const { return tape_ != nullptr; }

  /// Temporaries that are made while the result lives are released with it.
  [[nodiscard]] Stack::Scope scope() { return Stack::Scope(temporaries_); }
  Stack& temporaries() { return temporaries_; }
  /// The tape, or else the temporaries.
  Stack& kept() { return trains() ? *tape_ : temporaries_; }

  Matrix temporary(int64_t rows, int64_t columns) { return take(temporaries_, rows, columns); }
  Matrix keep(int64_t rows, int64_t columns) { return take(kept(), rows, columns); }
  std::span<int64_t> keep_integers(int64_t count) {
    return {kept().take<int64_t>(count), static_cast<std::size_t>(count)};
  }

  /// Calls `function(row)` for each row of a job that costs `passes` passes over `matrix`.
  template <class Function>
  void each_row(const ConstMatrix& matrix, int passes, const Function& function) const {
    run_rows(executor_, matrix.rows, passes * matrix.size() / 4, function);
  }

  /// The same for independent rows that are costly enough to share out even a batch of decoding.
  template <class Function>
  void spread_rows(const ConstMatrix& matrix, int passes, const Function& function) const {
    run_rows(executor_, matrix.rows, passes * matrix.size() / 4, function, true);
  }

 private:
  static Matrix take(Stack& stack, int64_t rows, int64_t columns) {
    const int64_t pitch = cpu::packed_pitch(static_cast<int>(columns));
    return {stack.take<float>(rows * pitch), rows, columns, pitch};
  }

  Executor& executor_;
  const cpu::LayerKernels& kernels_;
  Stack temporaries_;
  Stack* tape_;
};

/// Adds the sum of the rows to `sums`, in an order that does not depend on the threads.
void add_rows(const Pass& pass, const ConstMatrix& rows, float* sums);

}  // namespace regard::layers
