#include "layers/quantised/integer_product.h"

#include <cstring>

#include "layers/quantised/quantised_weights.h"

namespace regard::layers {
namespace {

using cpu::QuantisedSegment;
using cpu::widest_columns;

/// A multiple of every kernel's rows.
constexpr int64_t row_multiple = 12;
/// The rows that pass over one segment of weights in L1. Their activations should stay in L2, but
/// unpacking the weights costs less with more.
constexpr int64_t most_pass_rows = 132;
constexpr int64_t most_unpacked_pass_rows = 264;
/// Threads get no fewer.
constexpr int64_t fewest_pass_rows = 60;
constexpr int64_t integer_tasks_for_each_worker = 12;

/// A product with its kernel, and its activations as that takes them: [segment][row].
struct Operand {
  const Product* product = nullptr;
  const cpu::IntegerKernel* kernel = nullptr;
  QuantisedSegment* segments = nullptr;
  int64_t padded_rows = 0;

  Operand() = default;
  explicit Operand(const Product& given) : product(&given) {
    const cpu::IntegerProducts& both = integer_products(given.weights->format());
    kernel = given.a.rows <= both.few_rows ? &both.few : &both.many;
    padded_rows = round_up(given.a.rows, kernel->row_step);
  }

  const ConstMatrix& a() const { return product->a; }
  const Weights& weights() const { return *product->weights; }
  QuantisedSegment& at(int64_t input, int64_t row) const {
    return segments[input / segment_elements * padded_rows + row];
  }

  void allocate(Pass& pass) {
    segments = pass.temporaries().take<QuantisedSegment>(ceil_div(a().columns, segment_elements) *
                                                         padded_rows);
    for (int64_t input = 0; input < a().columns; input += segment_elements) {
      for (int64_t row = a().rows; row < padded_rows; ++row) at(input, row) = {};
    }
  }

  void quantise(const float* values, int64_t input, int64_t row) const {
    const auto width = static_cast<int>(std::min<int64_t>(a().columns - input, segment_elements));
    kernel->quantise(values, width, at(input, row));
  }
};

/// Quantises each product's activations, unless an earlier one has done the same.
std::span<Operand> make_operands(Pass& pass, std::span<const Product> products) {
  const std::span operands(pass.temporaries().take<Operand>(std::ssize(products)), products.size());
  for (std::size_t index = 0; index < products.size(); ++index) {
    Operand& own = operands[index] = Operand(products[index]);
    for (const Operand& other : operands.first(index)) {
      if (other.a().data == own.a().data && other.a().rows == own.a().rows &&
          other.padded_rows == own.padded_rows && other.kernel->quantise == own.kernel->quantise) {
        own.segments = other.segments;
      }
    }
    if (own.segments != nullptr) continue;
    own.allocate(pass);
    pass.spread_rows(own.a(), 16, [&](int64_t row) {
      for (int64_t input = 0; input < own.a().columns; input += segment_elements) {
        own.quantise(own.a().row(row) + input, input, row);
      }
    });
  }
  return operands;
}

/// Some rows of a product, and `widest_columns` of its columns.
struct Part {
  const Operand* operand = nullptr;
  int64_t row = 0;
  int rows = 0;
  int64_t column = 0;

  cpu::Destination destination() const {
    const Product& product = *operand->product;
    return {
        .c = product.c + product.c_layout.at(row, column),
        .c_pitch = product.c_layout.pitch,
        .addend = product.addend == nullptr
                      ? nullptr
                      : product.addend + product.addend_layout.at(row, column),
        .addend_pitch = product.addend_layout.pitch,
        .rows = rows,
        .columns = static_cast<int>(std::min<int64_t>(product.columns - column, widest_columns))};
  }
};

/// Cuts a product into tasks, each `width` columns of a range of rows.
struct Grid {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t across = 0;
  int64_t tasks = 0;

  Grid() = default;
  Grid(const Product& product, int64_t columns, int64_t wanted) : width(columns) {
    const int64_t all = product.a.rows;
    if (all == 0) return;
    across = ceil_div(product.columns, width);
    const bool unpacks = integer_products(product.weights->format()).many.widen != nullptr;
    const int64_t ranges =
        std::max(ceil_div(all, unpacks ? most_unpacked_pass_rows : most_pass_rows),
                 std::min(ceil_div(wanted, across), all / fewest_pass_rows));
    rows = round_up(ceil_div(all, ranges), row_multiple);
    tasks = ceil_div(all, rows) * across;
  }

  Part part(const Operand& operand, int64_t task) const {
    const int64_t row = task / across * rows;
    return {&operand, row, static_cast<int>(std::min(rows, operand.a().rows - row)),
            task % across * width};
  }
};

/// Computes a part's totals. `next` is the part that this worker will take after it, if it knows.
void sum_part(const Part& part, const Part& next, float* totals, std::byte* widened,
              const cpu::Destination& destination = {}) {
  const Operand& operand = *part.operand;
  const Weights& weights = operand.weights();
  const cpu::IntegerKernel& kernel = *operand.kernel;
  const auto rows = static_cast<int>(round_up(part.rows, kernel.row_step));
  const float* bias = operand.product->bias;
  static constexpr float zeros[widest_columns]{};
  for (int64_t input = 0; input < weights.inputs(); input += segment_elements) {
    cpu::IntegerProduct call{.a = &operand.at(input, part.row),
                             .b = {weights.segment(input, part.column), weights.panel_bytes(),
                                   blocks_in_segment(weights, input)},
                             .totals = totals,
                             .rows = rows};
    const bool last = input + segment_elements >= weights.inputs();
    if (input == 0) call.start = bias == nullptr ? zeros : bias + part.column;
    if (last) call.destination = destination;
    if (const Part& later = last ? next : part; later.operand != nullptr) {
      const Weights& coming = later.operand->weights();
      const int64_t first = last ? 0 : input + segment_elements;
      call.next = coming.segment(first, later.column);
      call.next_panel_stride = coming.panel_bytes();
      call.next_bytes = static_cast<int>(
          coming.format().bytes(std::min<int64_t>(coming.inputs() - first, segment_elements)) *
          cpu::panel_columns);
    }
    if (kernel.widen != nullptr) {
      kernel.widen(call.b, widened);
      call.b = {widened, cpu::widened_panel_bytes, call.b.blocks};
    }
    kernel.multiply(call);
  }
}

/// Calls `run(task, next, totals, widened)` for each task. A worker takes runs of them that get
/// shorter towards the end, so it reads long stretches of weights, and all finish together. `next`
/// is the task to prefetch, or `tasks`.
template <class Run>
void share_tasks(Pass& pass, int workers, int64_t tasks, int64_t totals, const Run& run) {
  constexpr int64_t widened_floats =
      widest_columns / cpu::panel_columns * cpu::widened_panel_bytes / sizeof(float);
  const Matrix scratch = pass.temporary(workers, widened_floats + totals);
  alignas(scratch_alignment) std::atomic<int64_t> next = 0;
  run_workers(pass.executor(), workers, tasks, [&](TaskQueue& /*queue*/, int worker) {
    int64_t end = 0;
    const auto claim = [&] {
      int64_t first = next;
      do {
        end = workers == 1 ? tasks : first + ceil_div(tasks - first, 2 * int64_t{workers});
      } while (first < tasks && !next.compare_exchange_weak(first, end));
      return first;
    };
    for (int64_t task = claim(); task < tasks && !Interrupt::poll();) {
      // The last tasks go to whoever is free.
      const bool knows = task + 1 < end || tasks - next >= workers;
      const int64_t after = task + 1 < end ? task + 1 : knows ? claim() : tasks;
      run(task, after, scratch.row(worker) + widened_floats,
          reinterpret_cast<std::byte*>(scratch.row(worker)));
      task = knows ? after : claim();
    }
  });
}

int workers_for_products(const Pass& pass, std::span<const Product> products) {
  double work = 0;
  for (const Product& product : products) {
    // Integers multiply faster than floats, but with few rows the time goes on reading the weights.
    work += static_cast<double>(std::max<int64_t>(product.a.rows / 4, 4) * product.columns) *
            static_cast<double>(product.a.columns);
  }
  return workers_for(pass.executor(), work);
}

int64_t wanted_tasks(int workers) {
  return workers > 1 ? workers * integer_tasks_for_each_worker : 0;
}

void multiply_operands(Pass& pass, std::span<const Product> products,
                       std::span<const Operand> operands) {
  const int workers = workers_for_products(pass, products);
  Grid* grids = pass.temporaries().take<Grid>(std::ssize(products));
  int64_t columns = 0;
  for (const Product& product : products) columns += product.columns;
  int64_t tasks = 0;
  int64_t rows = 0;
  for (std::size_t index = 0; index < products.size(); ++index) {
    grids[index] = Grid(products[index], widest_columns,
                        wanted_tasks(workers) * products[index].columns / columns);
    tasks += grids[index].tasks;
    rows = std::max(rows, grids[index].rows);
  }
  const auto part_of = [&](int64_t task) {
    std::size_t index = 0;
    while (task >= grids[index].tasks) task -= grids[index++].tasks;
    return grids[index].part(operands[index], task);
  };
  share_tasks(pass, workers, tasks, rows * widest_columns,
              [&](int64_t task, int64_t next, float* totals, std::byte* widened) {
                const Part part = part_of(task);
                sum_part(part, next < tasks ? part_of(next) : Part{}, totals, widened,
                         part.destination());
              });
}

/// One segment of the hidden rows, from its products to its codes.
struct HiddenSegment {
  static constexpr int groups = segment_elements / widest_columns;
  const cpu::LayerKernels& kernels;
  std::span<const Operand> operands;
  Activation function;
  const Operand& hidden;

  void run(const Part& first, const Part& next, float* totals, int64_t stride,
           std::byte* widened) const {
    const int64_t end = std::min(first.column + segment_elements, hidden.a().columns);
    float* factor = operands.size() > 1 ? totals + groups * stride : nullptr;
    float* own = totals;
    for (Part part = first; part.column < end; part.column += widest_columns, own += stride) {
      const Part other{&operands.back(), part.row, part.rows, part.column};
      const Part after = part.column + widest_columns < end
                             ? Part{part.operand, part.row, part.rows, part.column + widest_columns}
                             : next;
      sum_part(part, factor != nullptr ? other : after, own, widened);
      if (factor != nullptr) sum_part(other, after, factor, widened);
      kernels.activate(function, own, factor, part.rows * widest_columns, own);
    }
    for (int row = 0; row < first.rows; ++row) {
      alignas(cpu::cache_line) float values[segment_elements];
      for (int group = 0; group < groups; ++group) {
        std::memcpy(values + group * widest_columns, totals + group * stride + row * widest_columns,
                    sizeof values / groups);
      }
      hidden.quantise(values, first.column, first.row + row);
    }
  }
};

}  // namespace

void multiply_quantised(Pass& pass, std::span<const Product> products) {
  const auto scope = pass.scope();
  multiply_operands(pass, products, make_operands(pass, products));
}

bool fuses_feed_forward(const Pass& pass, std::span<const Product> products, const Product& last) {
  if (!last.is_quantised() || !std::ranges::all_of(products, &Product::is_quantised)) return false;
  const int64_t wanted = wanted_tasks(workers_for_products(pass, products));
  return Grid(products[0], segment_elements, wanted).tasks >= wanted;
}

void feed_forward_quantised(Pass& pass, std::span<const Product> products, Activation function,
                            const Product& last) {
  const auto scope = pass.scope();
  const std::span<const Operand> operands = make_operands(pass, products);
  Operand hidden(last);
  hidden.allocate(pass);
  const int workers = workers_for_products(pass, products);
  const Grid grid(products[0], segment_elements, wanted_tasks(workers));
  const int64_t stride = grid.rows * widest_columns + cpu::panel_columns;
  const HiddenSegment segment{pass.kernels(), operands, function, hidden};
  share_tasks(pass, workers, grid.tasks, (HiddenSegment::groups + 1) * stride,
              [&](int64_t task, int64_t next, float* totals, std::byte* widened) {
                segment.run(grid.part(operands[0], task),
                            next < grid.tasks ? grid.part(operands[0], next) : Part{}, totals,
                            stride, widened);
              });
  multiply_operands(pass, {&last, 1}, {&hidden, 1});
}

}  // namespace regard::layers
