#include "model/files/tensors.h"

#include "base/files/crc32.h"
#include "layers/quantised/quantised_weights.h"

namespace regard::model {
namespace {

/// Whole panels, of a size that stays in the L2 cache while it is rearranged.
int64_t rows_in_piece(int64_t row_bytes) {
  return round_up(ceil_div(int64_t{128} << 10, row_bytes), cpu::panel_columns);
}

}  // namespace

void Destination::put(const ConstView& block, int64_t output, int64_t input) const {
  if (weights->format().is_quantised()) return layers::quantise(block, *weights, output, input);
  weights->pack(block, array.value_or(weights->values()), output, input);
}

DType expect_floats(const SafetensorsReader& file, const std::string& name, const Dims& shape) {
  const DType dtype = file.info(name).dtype;
  const bool known = is_floating(dtype) && dtype != DType::float64;
  file.expect({name, known ? dtype : DType::float32, shape});
  return dtype;
}

std::uint32_t read_tensor(SafetensorsReader& file, const std::string& name, bool transposed,
                          std::span<const Destination> destinations) {
  const TensorInfo& info = file.info(name);
  const bool matrix = info.shape.size() == 2;
  const int64_t rows = info.shape[0];
  const int64_t columns = matrix ? info.shape[1] : 1;
  const int64_t size = size_of(info.dtype);
  const bool by_segments = transposed && destinations[0].weights->format().is_quantised();
  const int64_t step =
      std::min(rows, by_segments ? segment_elements : rows_in_piece(columns * size));
  const Memory buffer = allocate(step * columns * size);
  std::uint32_t checksum = 0;
  // A quantised piece must begin a panel, so none spans two destinations.
  const int64_t part = matrix && !transposed ? destinations[0].weights->outputs() : rows;
  for (int64_t row = 0, count = 0; row < rows; row += count) {
    count = std::min(step, part - row % part);
    const std::span<std::byte> piece(buffer.get(), count * columns * size);
    file.read(name, piece);
    checksum = crc32(piece, checksum);
    for (const Destination& to : destinations) {
      const auto& [weights, array, first] = to;
      if (matrix && transposed) {
        to.put({piece.data() + first * size, info.dtype, {weights->outputs(), count}, {1, columns}},
               0, row);
        continue;
      }
      const int64_t begin = std::max(row, first);
      const int64_t end = std::min(row + count, first + weights->outputs());
      if (begin >= end) continue;
      to.put({piece.data() + (begin - row) * columns * size, info.dtype, {end - begin, columns}},
             begin - first, 0);
    }
  }
  return checksum;
}

void write_tensor(SafetensorsWriter& file, const layers::Weights& weights,
                  const layers::Weights::Array& array) {
  const int64_t step = rows_in_piece(weights.inputs() * int64_t{sizeof(float)});
  std::vector<float> piece;
  for (int64_t row = 0; row < weights.outputs(); row += step) {
    const int64_t count = std::min(step, weights.outputs() - row);
    piece.resize(count * weights.inputs());
    weights.unpack(array, {piece.data(), {count, weights.inputs()}}, row);
    file.write(std::as_bytes(std::span(piece)));
  }
}

}  // namespace regard::model
