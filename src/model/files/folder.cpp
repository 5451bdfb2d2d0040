// A Hugging Face folder, with its weights in one safetensors file or several. Tensors that no layer
// takes are ignored.
#include <set>

#include "model/files/model_files.h"
#include "model/files/tensors.h"

namespace regard::model {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> weight_paths(const Checker& check, const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!fs::exists(index_path)) {
    check.refuse(quoted_path(folder),
                 " has no model.safetensors or model.safetensors.index.json, expected ",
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

class Folder final : public ModelFiles {
 public:
  Folder(const Checker& check, const fs::path& folder);

  const Format& expect(const std::string& ours, const Dims& shape) override;
  std::uint32_t read(layers::WeightSet& set, Executor& executor) override;

 private:
  struct Source {
    SafetensorsReader* file = nullptr;  // Null if no file has the tensor.
    std::string name{};
    Naming naming{};
  };

  Source find(const std::string& ours);
  bool has(const std::string& ours) { return find(ours).file != nullptr; }

  Checker check_;
  fs::path folder_;
  std::deque<SafetensorsReader> files_;
};

Folder::Folder(const Checker& check, const fs::path& folder) : check_(check), folder_(folder) {
  refuse_adapter(check, folder);
  const Settings config = Settings::read(check, folder / "config.json");
  architecture = read_architecture(config);
  generation = GenerationSettings::read(check, folder, config, architecture.warnings);
  embedding =
      EmbeddingSettings::read(check, folder, architecture.embedding.width,
                              architecture.name.ends_with("ForCausalLM"), architecture.warnings);
  for (const fs::path& path : weight_paths(check, folder)) files_.emplace_back(check, path);

  // An embedder's folder often has the class of the model that it was tuned from, and no head.
  HeadSpec& head = architecture.head;
  if ((head.dense && !has("head.dense.weight")) ||
      (head.task == HeadSpec::Task::classes && !has("head.output.weight")))
    head.task = HeadSpec::Task::none;
  if (head.tied && !has("embedding.weight")) {
    // A file may hold a tied matrix under either of its names.
    std::vector<Naming>& names = architecture.names;
    const auto output = std::ranges::find(names, "head.output.", &Naming::ours);
    if (output != names.end())
      names.insert(names.begin(), Naming{"embedding.weight", output->theirs + "weight"});
  } else if (has("head.output.weight")) {
    head.tied = false;
  }
}

Folder::Source Folder::find(const std::string& ours) {
  Source missing;
  for (const Naming& naming : architecture.names) {
    const std::optional<std::string> bare = their_name(naming, ours);
    if (!bare) continue;
    std::vector<std::string> names{*bare};
    for (const std::string_view body : architecture.bodies)
      names.push_back(std::string(body) + *bare);
    for (const std::string& name : names) {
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

const Format& Folder::expect(const std::string& ours, const Dims& shape) {
  const auto [file, name, naming] = find(ours);
  if (file == nullptr) check_.refuse(folder_, " lacks the weight ", printable(name));
  Dims expected = shape;
  expected[0] *= naming.parts;
  if (naming.transposed && shape.size() == 2) std::swap(expected[0], expected[1]);
  return format_of(expect_floats(*file, name, expected));
}

std::uint32_t Folder::read(layers::WeightSet& set, Executor& executor) {
  struct Task {
    Source source;
    std::vector<Destination> destinations{};
  };
  set.allocate();
  std::map<std::string, Task> by_name;
  for (const layers::Weights& weights : set.all()) {
    const Source source = find(weights.name());
    by_name.try_emplace(source.name, Task{source})
        .first->second.destinations.push_back(
            {&weights, {}, source.naming.part * weights.outputs()});
  }
  std::vector<const Task*> tasks;  // The checksum takes them by name.
  std::vector<int64_t> order;
  for (const auto& [name, task] : by_name) {
    order.push_back(std::ssize(tasks));
    tasks.push_back(&task);
  }
  std::ranges::sort(order, std::greater(),
                    [&](int64_t task) { return tasks[task]->destinations[0].weights->size(); });
  return read_on_all_threads(executor, order, [&](int64_t task) {
    const auto& [source, destinations] = *tasks[task];
    for (const Destination& to : destinations) to.weights->clear_padding();
    const std::uint32_t checksum =
        read_tensor(*source.file, source.name, source.naming.transposed, destinations);
    if (const layers::Weights& own = *destinations[0].weights;
        architecture.norms_add_one && own.name().ends_with("norm.weight")) {
      for (float& value : std::span(own.floats(), own.outputs())) value += 1;
    }
    return checksum;
  });
}

}  // namespace

std::unique_ptr<ModelFiles> open_folder(const Checker& check, const fs::path& folder) {
  return std::make_unique<Folder>(check, folder);
}

}  // namespace regard::model
