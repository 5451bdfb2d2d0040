#include "model/files/weight_files.h"

#include <exception>
#include <set>

#include "base/files/crc32.h"
#include "base/threads/parallel.h"

namespace regard::model {
namespace {

namespace fs = std::filesystem;

/// Whole panels, of a size that stays in the L2 cache while it is rearranged.
int64_t rows_in_piece(int64_t row_bytes) {
  return round_up(ceil_div(int64_t{128} << 10, row_bytes), cpu::panel_columns);
}

std::set<fs::path> weight_paths(const Checker& check, const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!fs::exists(index_path)) {
    check.refuse(folder, " has no model.safetensors or model.safetensors.index.json, expected ",
                 "weights in that format");
  }
  const Settings index = Settings::read(check, index_path);
  std::set<fs::path> paths;
  for (const std::string& key : index.members("weight_map")) {
    const fs::path name = index.text(key);
    if (name != name.filename()) index.refuse_value(key, "the name of a file in the same folder");
    paths.insert(folder / name);
  }
  return paths;
}

/// Early BERT checkpoints have other names for a norm's weights.
std::string with_early_ending(const std::string& name) {
  const std::string stem = name.substr(0, name.rfind('.'));
  if (!stem.ends_with("LayerNorm")) return name;
  return stem + (name.ends_with(".weight") ? ".gamma" : ".beta");
}

}  // namespace

std::uint32_t read_tensor(SafetensorsReader& file, const std::string& name, bool transposed,
                          std::span<const Destination> destinations) {
  const TensorInfo& info = file.info(name);
  const bool matrix = info.shape.size() == 2;
  const int64_t rows = info.shape[0];
  const int64_t columns = matrix ? info.shape[1] : 1;
  const int64_t size = size_of(info.dtype);
  const int64_t step = std::min(rows, rows_in_piece(columns * size));
  const Memory buffer = allocate(step * columns * size);
  std::uint32_t checksum = 0;
  for (int64_t row = 0; row < rows; row += step) {
    const int64_t count = std::min(step, rows - row);
    const std::span<std::byte> piece(buffer.get(), count * columns * size);
    file.read(name, piece);
    checksum = crc32(piece, checksum);
    for (const auto& [weights, array, first] : destinations) {
      if (matrix && transposed) {
        weights->pack(
            {piece.data() + first * size, info.dtype, {weights->outputs(), count}, {1, columns}},
            array, 0, row);
        continue;
      }
      const int64_t begin = std::max(row, first);
      const int64_t end = std::min(row + count, first + weights->outputs());
      if (begin >= end) continue;
      weights->pack(
          {piece.data() + (begin - row) * columns * size, info.dtype, {end - begin, columns}},
          array, begin - first);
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

WeightFiles::WeightFiles(const Checker& check, const fs::path& folder,
                         const Architecture& architecture)
    : check_(check), folder_(folder), architecture_(architecture) {
  for (const fs::path& path : weight_paths(check, folder)) files_.emplace_back(check, path);
}

WeightFiles::Source WeightFiles::find(const std::string& ours) const {
  Source missing;
  for (const Naming& naming : architecture_.names) {
    const std::optional<std::string> bare = their_name(naming, ours);
    if (!bare) continue;
    for (const std::string& name : {*bare, std::string(architecture_.body) + *bare}) {
      for (const std::string& spelling : {name, with_early_ending(name)}) {
        for (SafetensorsReader& file : files_) {
          if (file.has(spelling)) return {&file, spelling, naming};
        }
      }
    }
    missing.name = *bare;
  }
  return missing;
}

DType WeightFiles::expect(const std::string& ours, const Dims& shape) const {
  const auto [file, name, naming] = find(ours);
  if (file == nullptr) check_.refuse(folder_, " lacks the weight ", printable(name));
  Dims expected = shape;
  expected[0] *= naming.parts;
  if (naming.transposed && shape.size() == 2) std::swap(expected[0], expected[1]);
  const DType dtype = file->info(name).dtype;
  const bool known = is_floating(dtype) && dtype != DType::float64;
  file->expect({name, known ? dtype : DType::float32, expected});
  return dtype;
}

std::uint32_t WeightFiles::read(layers::WeightSet& set, Executor& executor) const {
  struct Task {
    Source source;
    std::vector<Destination> destinations{};
    std::uint32_t checksum = 0;
    std::exception_ptr error{};
  };
  set.allocate();
  std::map<std::string, Task> by_name;
  std::vector<Task*> tasks;  // The embedding, which is the largest, comes first.
  for (const layers::Weights& weights : set.all()) {
    const Source source = find(weights.name());
    const auto [entry, is_new] = by_name.try_emplace(source.name, Task{source});
    if (is_new) tasks.push_back(&entry->second);
    entry->second.destinations.push_back(
        {&weights, weights.values(), source.naming.part * weights.outputs()});
  }
  run_tasks(executor, std::max(executor.worker_count(), 1), std::ssize(tasks),
            [&](int64_t number, int /*worker*/) {
              Task& task = *tasks[number];
              for (const Destination& to : task.destinations) to.weights->clear_padding();
              try {
                task.checksum = read_tensor(*task.source.file, task.source.name,
                                            task.source.naming.transposed, task.destinations);
              } catch (...) {
                task.error = std::current_exception();
              }
            });
  std::uint32_t checksum = 0;
  for (const auto& [name, task] : by_name) {
    if (task.error) std::rethrow_exception(task.error);
    checksum = crc32(std::as_bytes(std::span(&task.checksum, 1)), checksum);
  }
  return checksum;
}

}  // namespace regard::model
