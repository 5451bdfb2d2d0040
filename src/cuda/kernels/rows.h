// The kernels that work row by row, with a warp for each.
#pragma once

#include "cuda/kernels/scores.h"

namespace regard::cuda {

class WarpsRow {
 public:
  REGARD_DEVICE explicit WarpsRow(const Job& job) {
    const int64_t number = int64_t{block_index()} * block_warps + warp_index();
    row_ = static_cast<int>(number % job.query_len);
    head_ = static_cast<int>(number / job.query_len % job.heads);
    sequence_ = static_cast<int>(number / job.query_len / job.heads);
    exists_ = sequence_ < job.sequences;
  }

  REGARD_DEVICE explicit operator bool() const { return exists_; }
  REGARD_DEVICE int64_t integer(const Array& array) const {
    return integer_at(array, sequence_, head_, row_);
  }
  REGARD_DEVICE float read(const Array& array, int column = 0) const {
    return real_at(array, sequence_, head_, row_, column);
  }
  REGARD_DEVICE void write(const Array& array, int column, float value) const {
    if (array.dtype == DType::float32) {
      *array.at<float>(sequence_, head_, row_, column) = value;
    } else {
      *array.at<std::uint16_t>(sequence_, head_, row_, column) = static_cast<std::uint16_t>(
          array.dtype == DType::bfloat16 ? pack<DType::bfloat16>(value, 0)
                                         : pack<DType::float16>(value, 0));
    }
  }

 private:
  int sequence_, head_, row_;
  bool exists_;
};

struct Merge {
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    const WarpsRow row(job);
    const RowState all = row ? merge_outputs(job, row) : RowState{};
    barrier();  // The state may replace that of a part, which the other lanes read.
    if (!row || lane_index() > 0) return;
    if (job.lse) return row.write(job.lse, 0, all.max + logf(all.sum));
    row.write(job.state, 0, all.max);
    row.write(job.state, 1, all.sum);
  }

 private:
  REGARD_DEVICE static RowState merge_outputs(const Job& job, const WarpsRow& row) {
    const Merging& in = job.merging;
    const auto state = [&](int part) -> RowState {
      const float first = row.read(in.lses[part]);
      if (job.state) return {first, row.read(in.lses[part], 1)};
      return fabsf(first) == infinite ? RowState{} : RowState{first, 1};
    };
    RowState all;
    for (int part = 0; part < in.parts; ++part) all.max = fmaxf(all.max, state(part).max);
    for (int part = 0; part < in.parts; ++part) all.sum += state(part).share_at(all.max);
    for (int channel = lane_index(); channel < job.value_dim; channel += 32) {
      float sum = 0;
      for (int part = 0; part < in.parts; ++part) {
        // An empty part's output may hold anything.
        if (const RowState own = state(part); own.sum != 0)
          sum = fmaf(row.read(in.outputs[part], channel), own.share_at(all.max) / all.sum, sum);
      }
      row.write(job.out, channel, sum);
    }
    return all;
  }
};

struct Rope {
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    const WarpsRow row(job);
    if (!row) return;
    const Rotating& in = job.rotating;
    const int64_t position = row.integer(in.positions);
    if (position < 0 || position >= in.table_rows) return fail("a position is not in the tables");
    for (int pair = lane_index(); pair < in.pairs; pair += 32) {
      const float cos = real_at(in.cos, 0, 0, static_cast<int>(position), pair);
      const float sin =
          real_at(in.sin, 0, 0, static_cast<int>(position), pair) * (in.inverse ? -1.0F : 1.0F);
      const int first = in.interleaved ? 2 * pair : pair;
      const int second = first + (in.interleaved ? 1 : in.pairs);
      const float a = row.read(job.q, first);
      const float b = row.read(job.q, second);
      row.write(job.out, first, a * cos - b * sin);
      row.write(job.out, second, b * cos + a * sin);
    }
    for (int channel = 2 * in.pairs + lane_index(); channel < job.value_dim; channel += 32)
      row.write(job.out, channel, row.read(job.q, channel));
  }
};

}  // namespace regard::cuda
