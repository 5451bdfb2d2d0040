// A libFuzzer target for the readers of caches, checkpoints, models' folders and GGUF files.
#include "base/files/crc32.h"
#include "cache/cache_file.h"
#include "input_file.h"
#include "regard/regard.h"

std::uint32_t regard::crc32(std::span<const std::byte> /*bytes*/, std::uint32_t /*before*/) {
  return 0;
}

namespace {

/// What the rest of the library assumes of any cache.
void check(const regard::PageStore& store, std::size_t file_size) {
  require(static_cast<std::size_t>(store.bytes_used()) <= file_size);
  require(store.bytes_used() <= store.options().max_bytes.value_or(INT64_MAX));
  for (const auto& [id, sequence] : store.sequences()) {
    require(id >= 0 && id < store.next_id() &&
            std::ssize(sequence.lengths) == store.options().layers);
    require(store.least_length(sequence) <= sequence.lengths[0]);
    for (std::size_t group = 0; group < store.groups().size(); ++group) {
      const auto& [pages, freed] = sequence.groups[group];
      for (const std::int64_t length : sequence.lengths)
        require(length >= 0 &&
                regard::ceil_div(length, store.options().page_size) == std::ssize(pages));
      for (const regard::Page& page : std::span(pages).subspan(freed))
        std::memset(page.get(), 0, store.groups()[group].layout.page_bytes());
    }
  }
}

/// What loads must also run.
void run_model(const std::filesystem::path& path) {
  const regard::Model model = regard::Model::load(path);
  const std::int64_t ids[] = {0};
  const std::int64_t offsets[] = {0, 1};
  std::vector<float> out(model.info().width);
  model.embed(ids, offsets, {out.data(), {1, model.info().width}});
}

/// The kept model, with one of its files replaced.
void load_model_with(const char* name, const std::string& path) {
  const std::filesystem::path folder = "model-folder";
  std::filesystem::remove_all(folder);
  std::filesystem::create_directory(folder);
  for (const std::string own : {"config.json", "model.safetensors"}) {
    std::filesystem::create_symlink(own == name ? path : REGARD_TEST_DATA "/trained-v1/" + own,
                                    folder / own);
  }
  run_model(folder);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using Path = const std::string&;
  const std::string bytes(data, data + size);
  if (bytes.starts_with("GGUF")) {
    load_bytes(bytes, "Model.load: ", run_model);
  } else if (bytes.starts_with('{')) {
    load_bytes(bytes, "Model.load: ", [](Path path) { load_model_with("config.json", path); });
  } else if (bytes.find("regard-checkpoint") != std::string::npos) {
    load_safetensors(bytes, "Trainer.load: ", [](Path path) { regard::Trainer::load(path); });
  } else if (bytes.find(R"("pt")") != std::string::npos) {
    load_safetensors(bytes,
                     "Model.load: ", [](Path path) { load_model_with("model.safetensors", path); });
  } else {
    load_safetensors(bytes,
                     "KVCache.load: ", [&](Path path) { check(*regard::load_cache(path), size); });
  }
  return 0;
}
