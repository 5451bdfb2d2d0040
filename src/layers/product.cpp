#include "layers/product.h"

#include <cmath>
#include <cstring>

#include "layers/quantised/integer_product.h"

namespace regard::layers {
namespace {

using cpu::panel_columns;
using cpu::widest_columns;

// A block of B is 192 KB of float32, and stays in L2 while a task's rows pass over it. Fewer steps
// would load and store C more often: 128 cost a tenth.
constexpr int64_t most_steps = 384;
constexpr int64_t most_columns = 128;
constexpr int64_t most_rows = 384;
constexpr int64_t tasks_for_each_worker = 8;

/// How a product is cut into tasks, each a rectangle of C.
struct Cuts {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t column_tasks = 0;
  int64_t tasks = 0;

  Cuts() = default;
  Cuts(const Product& product, int register_rows, int64_t wanted) {
    if (product.a.rows == 0) return;
    const int64_t blocks = ceil_div(product.a.rows, register_rows);
    int64_t row_tasks = ceil_div(product.a.rows, most_rows);
    const bool narrow = blocks == 1 || row_tasks * (product.columns / most_columns) < wanted;
    columns = narrow ? widest_columns : most_columns;
    column_tasks = ceil_div(product.columns, columns);
    // Below this, prefetching B would cost more than using it.
    constexpr int64_t fewest_blocks = 8;
    row_tasks =
        std::max(row_tasks, std::min(ceil_div(wanted, column_tasks), blocks / fewest_blocks));
    rows = ceil_div(blocks, row_tasks) * register_rows;
    tasks = ceil_div(product.a.rows, rows) * column_tasks;
  }
};

const cpu::PanelProducts& panel_products(const Format& weights) {
  return cpu::active_path().find<cpu::PanelProducts>(formats::float32, weights).product;
}

/// A product with its kernels, and its tasks.
struct Planned {
  const cpu::PanelProducts* stored;  // For B as it lies, if it is weights.
  const cpu::PanelProducts* copied;  // For a copy of it in float32.
  Cuts cuts;
};

class Task {
 public:
  Task(const cpu::LayerKernels& kernels, const Product& product, const Planned& plan,
       int64_t number, float* block)
      : kernels_(kernels),
        product_(product),
        plan_(plan),
        row_(number / plan.cuts.column_tasks * plan.cuts.rows),
        column_(number % plan.cuts.column_tasks * plan.cuts.columns),
        block_(block) {
    const float* addend = product.addend;
    call_ = {
        .a = nullptr,
        .a_pitch = product.a.pitch,
        .b = nullptr,

        .b_panel_stride = 0,
        .c = product.c + product.c_layout.at(row_, column_),
        .c_layout = product.c_layout,
        .bias = product.bias == nullptr ? nullptr : product.bias + column_,
        .addend = addend == nullptr ? nullptr : addend + product.addend_layout.at(row_, column_),
        .addend_layout = product.addend_layout,
        .rows = static_cast<int>(std::min(plan.cuts.rows, product.a.rows - row_)),
        .columns = static_cast<int>(std::min(plan.cuts.columns, product.columns - column_)),
        .steps = 0};
  }

  void run() {
    const int64_t steps = product_.a.columns;
    const int64_t each = round_up(ceil_div(steps, ceil_div(steps, most_steps)), panel_columns);
    for (int64_t step = 0; step < steps; step += each) {
      call_.a = product_.a.row(row_) + step;
      call_.steps = static_cast<int>(std::min(each, steps - step));
      prepare_b(step).multiply(call_);
      call_.bias = nullptr;
      call_.addend = call_.c;
      call_.addend_layout = call_.c_layout;
    }
  }

 private:
  /// Returns the product that takes it.
  const cpu::PanelProducts& prepare_b(int64_t step) {
    const Weights* weights = product_.weights;
    if (product_.side == Product::Side::transposed_weights &&
        (call_.rows <= plan_.stored->register_rows || plan_.stored->widen == nullptr)) {
      call_.b = weights->address(step, column_);
      call_.b_panel_stride = weights->layout().panel_stride;
      return *plan_.stored;
    }
    call_.b = reinterpret_cast<const std::byte*>(block_);
    call_.b_panel_stride = round_up(call_.steps, panel_columns) * panel_columns;
    for (int64_t column = 0; column < round_up(call_.columns, widest_columns);
         column += panel_columns) {
      float* panel = block_ + column / panel_columns * call_.b_panel_stride;
      const int64_t count = std::min<int64_t>(call_.columns - column, panel_columns);
      if (count < panel_columns) std::fill_n(panel, call_.b_panel_stride, 0.0F);
      if (count > 0) fill_panel(step, column_ + column, count, panel);
    }
    return *plan_.copied;
  }

  void fill_panel(int64_t first, int64_t column, int64_t count, float* panel) const {
    const int64_t steps = call_.steps;
    if (product_.side == Product::Side::transposed_weights) {
      plan_.stored->widen(product_.weights->address(first, column), steps * panel_columns, panel);
    } else if (product_.side == Product::Side::weights) {  // Only float32 is trained.
      for (int64_t step = 0; step < steps; step += panel_columns) {
        kernels_.transpose(
            reinterpret_cast<const float*>(product_.weights->address(column, first + step)),
            panel_columns, panel + step * panel_columns, panel_columns);
      }
    } else {
      for (int64_t step = 0; step < steps; ++step) {
        const float* from = product_.rows.row(first + step) + column;
        float* to = panel + step * panel_columns;
        // With a constant size, the copy is a few instructions.
        count == panel_columns ? std::memcpy(to, from, panel_columns * sizeof(float))
                               : std::memcpy(to, from, count * sizeof(float));
      }
    }
  }

  const cpu::LayerKernels& kernels_;
  const Product& product_;
  const Planned& plan_;
  int64_t row_;
  int64_t column_;
  float* block_;  // B's columns and steps in use, if they are not read where they lie.
  cpu::PanelProduct call_{};
};

}  // namespace

void multiply(Pass& pass, std::span<const Product> products) {
  if (std::ranges::all_of(products, &Product::is_quantised))
    return multiply_quantised(pass, products);
  if (std::ranges::any_of(products, &Product::is_quantised)) {
    for (const Product& product : products) multiply(pass, {&product, 1});
    return;
  }
  const auto scope = pass.scope();
  // With few rows the time goes on reading the weights.
  const auto work_of = [](const Product& product) {
    return static_cast<double>(std::max<int64_t>(product.a.rows, 8)) *
           static_cast<double>(product.a.columns * product.columns);
  };
  double work = 0;
  for (const Product& product : products) work += work_of(product);
  const int workers = workers_for(pass.executor(), work);

  Planned* plans = pass.temporaries().take<Planned>(std::ssize(products));
  const cpu::PanelProducts& floats = panel_products(formats::float32);
  int64_t tasks = 0;
  for (std::size_t index = 0; index < products.size(); ++index) {
    const Product& product = products[index];
    const auto wanted = static_cast<double>(workers > 1 ? workers * tasks_for_each_worker : 0);
    const cpu::PanelProducts& stored =
        product.weights == nullptr ? floats : panel_products(product.weights->format());
    plans[index] = {
        &stored, &floats,
        Cuts(product, stored.register_rows, std::lround(wanted * work_of(product) / work))};
    tasks += plans[index].cuts.tasks;
  }
  const Matrix blocks = pass.temporary(workers, most_steps * most_columns);
  run_tasks(pass.executor(), workers, tasks, [&](int64_t task, int worker) {
    if (Interrupt::poll()) return;
    std::size_t index = 0;
    while (task >= plans[index].cuts.tasks) task -= plans[index++].cuts.tasks;
    Task(pass.kernels(), products[index], plans[index], task, blocks.row(worker)).run();
  });
}

Matrix transpose(Pass& pass, const ConstMatrix& matrix) {
  constexpr int64_t task_rows = 64;
  const Matrix result = pass.temporary(matrix.columns, matrix.rows);
  const auto square = [&](int64_t row, int64_t column) {
    const int64_t rows = std::min<int64_t>(matrix.rows - row, panel_columns);
    const int64_t columns = std::min<int64_t>(matrix.columns - column, panel_columns);
    const float* from = matrix.row(row) + column;
    float* to = result.row(column) + row;
    if (rows == panel_columns && columns == panel_columns) {
      return pass.kernels().transpose(from, matrix.pitch, to, result.pitch);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[j * result.pitch + i] = from[i * matrix.pitch + j];
    }
  };
  run_tasks(pass.executor(), workers_for_elements(pass.executor(), matrix.size()),
            ceil_div(matrix.rows, task_rows), [&](int64_t task, int /*worker*/) {
              const int64_t end = std::min(matrix.rows, (task + 1) * task_rows);
              for (int64_t column = 0; column < matrix.columns; column += panel_columns) {
                for (int64_t row = task * task_rows; row < end; row += panel_columns) {
                  square(row, column);
                }
              }
            });
  return result;
}

}  // namespace regard::layers
