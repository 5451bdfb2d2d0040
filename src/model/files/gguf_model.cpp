// A model in a GGUF file, or in several parts. A tensor that no layer takes is an error, since the
// architecture's name alone does not show all that a file's blocks do.
#include <numeric>

#include "base/files/crc32.h"
#include "layers/quantised/quantised_weights.h"
#include "model/files/gguf_settings.h"
#include "model/files/tensors.h"

namespace regard::model {
namespace {

class GgufModel final : public ModelFiles {
 public:
  GgufModel(const Checker& check, const std::filesystem::path& path);

  const Format& expect(const std::string& ours, const Dims& shape) override;
  std::uint32_t read(layers::WeightSet& set, Executor& executor) override;

 private:
  struct Stored {
    const GgufFile* file;
    GgufFile::Tensor tensor;
    bool used = false;
  };
  /// Where the outputs of one of our weights lie.
  struct Source {
    const Stored* stored;
    int64_t first;
    /// A head's size, if its rows have the two of each rotary pair side by side.
    int64_t paired;

    int64_t row_of(int64_t output) const {
      if (paired == 0) return first + output;
      const int64_t within = output % paired;
      return first + output - within + within % (paired / 2) * 2 + within / (paired / 2);
    }
  };

  void open_parts(const Checker& check, const std::filesystem::path& path);
  void divide_frequencies();
  static std::uint32_t read_rows(const Source& source, const layers::Weights& weights,
                                 int64_t first, int64_t count);

  bool pairs_rows_ = false;
  std::deque<GgufFile> parts_;
  std::map<std::string, Stored> tensors_;
  std::map<std::string, Source> sources_;  // By our names.
};

GgufModel::GgufModel(const Checker& check, const std::filesystem::path& path) {
  open_parts(check, path);
  for (const GgufFile& part : parts_) {
    for (const auto& [name, tensor] : part.tensors()) {
      if (!tensors_.try_emplace(name, Stored{&part, tensor}).second) {
        part.refuse("has the tensor ", printable(name), ", and so has an earlier part");
      }
    }
  }
  const auto shape_of = [&](const std::string& name) {
    return tensors_.contains(name) ? tensors_.at(name).tensor.shape : Dims();
  };
  pairs_rows_ = read_gguf_settings(check, parts_[0], shape_of, *this).pairs_rows;
  divide_frequencies();
}

/// Any part may be the one that is given.
void GgufModel::open_parts(const Checker& check, const std::filesystem::path& path) {
  const int64_t count = parts_.emplace_back(check, path).integer("split.count", 0, 65535, 1);
  if (count <= 1) return;
  const auto ending = [count](int64_t part) {
    const auto digits = [](int64_t number) { return std::to_string(100000 + number).substr(1); };
    return "-" + digits(part + 1) + "-of-" + digits(count) + ".gguf";
  };
  const std::string own = ending(parts_[0].integer("split.no", 0, count - 1, 0));
  const std::u8string name = path.u8string();
  if (!name.ends_with(std::u8string(own.begin(), own.end()))) {
    parts_[0].refuse("is one of ", count, " parts, expected a name that ends in ", own);
  }
  parts_.clear();
  for (int64_t part = 0; part < count; ++part) {
    const GgufFile& file = parts_.emplace_back(
        check,
        std::filesystem::path(name.substr(0, name.size() - own.size())).concat(ending(part)));
    file.integer("split.count", count, count, count);
    file.integer("split.no", part, part, part);
  }
}

/// Llama 3's rotary scaling comes as a tensor of divisors.
void GgufModel::divide_frequencies() {
  const auto found = tensors_.find("rope_freqs.weight");
  if (found == tensors_.end() || !architecture.first().attention.rotary) return;
  auto& [file, tensor, used] = found->second;
  const Dims shape{*architecture.first().attention.head_dim / 2};
  std::vector<float> divisors(shape[0]);
  if (*tensor.format == formats::float32 && tensor.shape == shape) {
    file->file().read(tensor.offset, std::as_writable_bytes(std::span(divisors)));
  }
  if (!std::ranges::all_of(divisors, [](float each) { return each >= 1e-6F; })) {
    file->refuse("has a wrong \"rope_freqs.weight\", expected ", shape[0],
                 " positive numbers in F32");
  }
  for (BlockSpec& block : architecture.stack.blocks) {
    std::vector<double>& frequencies = block.attention.rotary->frequencies;
    std::ranges::transform(frequencies, divisors, frequencies.begin(), std::divides());
  }
  used = true;
}

const Format& GgufModel::expect(const std::string& ours, const Dims& shape) {
  const Naming& naming = *std::ranges::find_if(
      architecture.names, [&](const Naming& each) { return their_name(each, ours).has_value(); });
  const std::string name = *their_name(naming, ours);
  if (!tensors_.contains(name)) parts_[0].refuse("lacks the weight ", printable(name));
  Stored& stored = tensors_.at(name);
  Dims expected = shape;
  expected[0] *= naming.parts;
  const bool lone_row = shape.size() == 2 && shape[0] == 1 && stored.tensor.shape == Dims{shape[1]};
  if (stored.tensor.shape != expected && !lone_row) {
    stored.file->refuse("has ", printable(name), " of shape ", stored.tensor.shape, ", expected ",
                        expected);
  }
  const Format& format = *stored.tensor.format;
  if (shape.size() == 1 && format.is_quantised()) {
    stored.file->refuse("has the vector ", printable(name), " in ", format.name,
                        ", expected F32, F16 or BF16");
  }
  stored.used = true;
  const bool rotated = naming.ours.ends_with(".query.") || naming.ours.ends_with(".key.");
  const bool paired = rotated && pairs_rows_;
  sources_.emplace(ours, Source{&stored, naming.part * shape[0],
                                paired ? *architecture.first().attention.head_dim : 0});
  return format;
}

std::uint32_t GgufModel::read_rows(const Source& source, const layers::Weights& weights,
                                   int64_t first, int64_t count) {
  const auto& [file, tensor, used] = *source.stored;
  const int64_t row_bytes = tensor.format->bytes(weights.inputs());
  const Memory rows = allocate(count * row_bytes);
  const int64_t run = source.paired == 0 ? count : 1;
  for (int64_t row = 0; row < count; row += run) {
    file->file().read(tensor.offset + source.row_of(first + row) * row_bytes,
                      std::span(rows.get() + row * row_bytes, run * row_bytes));
  }
  if (tensor.format->is_quantised()) {
    for (int64_t row = 0; row < count; ++row)
      layers::interleave(rows.get() + row * row_bytes, weights, first + row);
  } else {
    Destination{&weights}.put({rows.get(), dtype_of(*tensor.format), {count, weights.inputs()}},
                              first, 0);
  }
  return crc32(std::span(rows.get(), count * row_bytes), 0);
}

std::uint32_t GgufModel::read(layers::WeightSet& set, Executor& executor) {
  for (const auto& [name, stored] : tensors_) {
    // A classifier's head changes no state.
    if (stored.used || name.starts_with("cls.")) continue;
    stored.file->refuse("has the tensor ", printable(name), ", which Regard's ",
                        architecture.family, " has no place for");
  }
  // A piece is a whole number of panels. Saved contexts depend on its size, through the checksum.
  constexpr int64_t piece_rows = 64;
  set.allocate();
  std::vector<std::pair<const layers::Weights*, int64_t>> pieces;
  for (const layers::Weights& weights : set.all()) {
    weights.clear_padding();
    for (int64_t row = 0; row < weights.outputs(); row += piece_rows)
      pieces.emplace_back(&weights, row);
  }
  std::vector<int64_t> order(pieces.size());
  std::iota(order.begin(), order.end(), 0);
  return read_on_all_threads(executor, order, [&](int64_t piece) {
    const auto [weights, row] = pieces[piece];
    return read_rows(sources_.at(weights->name()), *weights, row,
                     std::min(piece_rows, weights->outputs() - row));
  });
}

}  // namespace

std::unique_ptr<ModelFiles> open_gguf(const Checker& check, const std::filesystem::path& path) {
  return std::make_unique<GgufModel>(check, path);
}

}  // namespace regard::model
