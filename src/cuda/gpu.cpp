#include "cuda/gpu.h"

#include <vector>

#include "cuda/describe.h"

namespace regard::cuda {
namespace {

constexpr int64_t device_alignment = 16;

/// Hands out scratch memory. Without any, it only counts.
class DeviceArena {
 public:
  explicit DeviceArena(void* memory) : memory_(static_cast<std::byte*>(memory)) {}
  int64_t used() const { return used_; }

  std::byte* take(int64_t bytes) {
    const int64_t first = std::exchange(used_, used_ + round_up(bytes, device_alignment));
    return memory_ == nullptr ? nullptr : memory_ + first;
  }

  /// (sequences, heads, rows, columns), which broadcasts along each axis of 1.
  Array take(const Dims& shape, int64_t element_bytes) {
    int64_t strides[4];
    int64_t bytes = element_bytes;
    for (int axis = 3; axis >= 0; --axis) {
      strides[axis] = shape[axis] == 1 ? 0 : bytes;
      bytes *= shape[axis];
    }
    return {take(bytes), strides[0], strides[1], strides[2], strides[3]};
  }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

void lay_out_bitmap(const Job& job, Bitmap& map, DeviceArena& arena) {
  if (!map.source || job.key_len == 0) return;
  map.sequences = extent(map.source.sequence_stride, job.sequences);
  map.heads = extent(map.source.head_stride, job.heads);
  map.rows = extent(map.source.row_stride, job.query_len);
  map.tiles = extent(map.source.column_stride, static_cast<int>(ceil_div(job.key_len, tile_keys)));
  map.words = arena.take({map.sequences, map.heads, map.rows, map.tiles}, sizeof(uint64_t));
  map.summaries =
      arena.take({map.sequences, map.heads, ceil_div(map.rows, 64), map.tiles}, sizeof(Seen));
}

int64_t squares_of(const Bitmap& map) {
  return int64_t{map.sequences} * map.heads * ceil_div(map.rows, 64) * map.tiles;
}

void lay_out(Job& job, DeviceArena& arena) {
  const Dims rows{job.q_offsets ? 1 : job.sequences, job.heads, job.query_len, 1};
  if (job.is_backward) job.terms = arena.take(rows, sizeof(RowTerms));
  if (job.splits > 1) {
    job.split_stride = int64_t{sizeof(float)} * (job.value_dim + 2);
    job.parts = arena.take(rows, job.splits * job.split_stride);
  }
  if (job.d_relative_bias) {
    job.relative_parts =
        arena.take({blocks_over(job, bool{job.q_offsets}, job.query_len, block_rows), job.heads, 1,
                    2 * job.radius + 1},
                   sizeof(float));
  }
  lay_out_bitmap(job, job.mask, arena);
  lay_out_bitmap(job, job.bias, arena);
}

Variant variant_for(const Job& job, DType dtype) {
  const int width =
      static_cast<int>(std::bit_ceil<unsigned>(std::max({job.head_dim, job.value_dim, 64})));
  // The plain forward pass takes maxima before it scales.
  const bool plain = width <= 128 && job.aligned && job.scale > 1e-30F && job.softcap == 0 &&
                     !job.slopes && !job.relative_bias && !job.bias.source && !job.drops &&
                     !job.page_lengths;
  return {dtype, width, !plain};
}

int64_t forward_blocks(const Job& job, bool general) {
  return job.kv_heads * blocks_over(job, bool{job.q_offsets}, int64_t{job.query_len} * job.group,
                                    forward_rows(general));
}

}  // namespace

void Gpu::forward(const Checker& check, const Problem& problem) {
  Job job = describe(check, problem, nullptr);
  if (job.heads == 0 || job.query_len == 0) return;
  Variant variant = variant_for(job, problem.q.first().dtype);
  // Where few rows would leave multiprocessors idle, each part of at least four tiles gets a block.
  const int64_t blocks = std::max<int64_t>(forward_blocks(job, true), 1);
  job.splits = static_cast<int>(std::clamp<int64_t>(
      std::min<int64_t>(4 * multiprocessors() / blocks, job.key_len / (4 * tile_keys)), 1, 64));
  variant.general |= job.splits > 1 || int64_t{job.query_len} * job.group <= block_rows;
  const Launch launches[] = {
      {Kernel::forward, forward_blocks(job, variant.general) * job.splits},
      {Kernel::combine,
       job.splits == 1 ? 0 : job.heads * blocks_over(job, problem.packed(), job.query_len, 1)}};
  run(check, job, variant, launches);
}

void Gpu::backward(const Checker& check, const Problem& problem,
                   const Differentials& differentials) {
  Job job = describe(check, problem, &differentials);
  const Variant variant = variant_for(job, problem.q.first().dtype);
  const auto entries = [&](const Array& sum) {
    return sum ? int64_t{extent(sum.sequence_stride, job.sequences)} *
                     extent(sum.head_stride, job.heads)
               : 0;
  };
  const auto parts = [](int64_t stride, int size, int rows) {
    return ceil_div(extent(stride, size), rows);
  };
  const int64_t query_blocks =
      job.heads * blocks_over(job, problem.packed(), job.query_len, block_rows);
  const int64_t key_blocks = job.kv_heads *
                             blocks_over(job, problem.packed(), job.key_len, tile_keys) *
                             (variant.width / key_gradient_width(variant.width));
  const Launch launches[] = {
      {Kernel::backward_queries, query_blocks},
      {Kernel::backward_keys, job.d_k || job.d_v ? key_blocks : 0},
      {Kernel::backward_bias,
       entries(job.d_bias) * parts(job.d_bias.row_stride, job.query_len, block_rows) *
           parts(job.d_bias.column_stride, job.key_len, step_rows(variant.width))},
      {Kernel::backward_sinks, entries(job.d_sinks)},
      {Kernel::backward_relative, job.d_relative_bias ? query_blocks : 0},
      {Kernel::sum_relative, entries(job.d_relative_bias)}};
  run(check, job, variant, launches);
}

void Gpu::merge(const Checker& check, std::span<const ConstView> outputs,
                std::span<const ConstView> lses, const View& out, const View& lse) {
  run_rows(check, Kernel::merge, describe_merge(check, outputs, lses, out, lse));
}

void Gpu::rope(const Checker& check, const ConstView& x, const ConstView& positions,
               const View& out, const RopeOptions& options, int dims) {
  run_rows(check, Kernel::rope, describe_rope(check, x, positions, out, options, dims));
}

void Gpu::run_rows(const Checker& check, Kernel kernel, Job job) {
  const Launch launch{kernel,
                      ceil_div(int64_t{job.sequences} * job.heads * job.query_len, block_warps)};
  run(check, job, {}, {&launch, 1});
}

void Gpu::run(const Checker& check, Job& job, const Variant& variant,
              std::span<const Launch> launches) {
  DeviceArena counted(nullptr);
  lay_out(job, counted);
  const bool has_integers =
      job.q_offsets || job.page_lengths || job.key_lengths || job.query_offsets;
  std::vector<Launch> all{{Kernel::prepare, has_integers ? multiprocessors() : 0},
                          {Kernel::mask_bitmap, squares_of(job.mask)},
                          {Kernel::bias_bitmap, squares_of(job.bias)}};
  all.insert(all.end(), launches.begin(), launches.end());
  for (const Launch& each : all)
    check.in_range("the number of thread blocks", each.blocks, 0, INT32_MAX);

  void* memory = counted.used() == 0 ? nullptr : scratch(counted.used());
  if (counted.used() > 0 &&
      (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory) % device_alignment != 0)) {
    check.refuse("the scratch memory is at ", memory, ", expected ", counted.used(),
                 " bytes that are aligned to 16");
  }
  DeviceArena arena(memory);
  lay_out(job, arena);
  job.seed_offset = seed_offset;
  for (const auto& [kernel, blocks] : all) {
    if (blocks > 0) launch(kernel, variant, static_cast<int>(blocks), job);
  }
}

}  // namespace regard::cuda
