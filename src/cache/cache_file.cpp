#include "cache/cache_file.h"

#include <algorithm>
#include <unordered_map>

#include "base/files/own_format.h"
#include "base/limits.h"

namespace regard {
namespace {

constexpr OwnFormat cache_format{"regard-kv-cache", "KV cache", 1};

TensorInfo pages_tensor(const PageStore& store, Side side, int64_t pages) {
  const KVCacheOptions& options = store.options();
  return {.name = side == Side::keys ? "keys" : "values",
          .dtype = options.dtype,
          .shape = {pages, options.layers, options.kv_heads, options.page_size,
                    store.layout().part(side).format.bytes() / size_of(options.dtype)}};
}

Metadata metadata_of(const PageStore& store) {
  const KVCacheOptions& options = store.options();
  Metadata metadata{{"layers", std::to_string(options.layers)},
                    {"kv_heads", std::to_string(options.kv_heads)},
                    {"head_dim", std::to_string(options.head_dim)},
                    {"value_dim", std::to_string(*options.value_dim)},
                    {"dtype", std::string(name_of(options.dtype))},
                    {"page_size", std::to_string(options.page_size)},
                    {"next_id", std::to_string(store.next_id())}};
  if (options.max_bytes) metadata["max_bytes"] = std::to_string(*options.max_bytes);
  metadata.merge(cache_format.metadata(options.metadata));
  return metadata;
}

struct UsedPage {
  const std::byte* data;
  int64_t tokens;  // The most that any owner has in it.
};

/// The rest of a page is written as zeros: it may hold tokens that were cut off, or any old memory.
void write_part(SafetensorsWriter& file, const PageStore& store, Side side, const UsedPage& page) {
  static constexpr std::byte zeros[max_head_dim * sizeof(float)]{};
  const KVCacheOptions& options = store.options();
  const auto row_bytes = static_cast<std::size_t>(store.layout().part(side).format.bytes());
  for (int64_t layer = 0; layer < options.layers; ++layer) {
    for (int64_t head = 0; head < options.kv_heads; ++head) {
      file.write({page.data + store.layout().offset(side, layer, head), page.tokens * row_bytes});
      for (int64_t token = page.tokens; token < options.page_size; ++token)
        file.write({zeros, row_bytes});
    }
  }
}

class Loader {
 public:
  explicit Loader(const std::filesystem::path& path)
      : file_(Checker("KVCache.load"), path, cache_format) {}

  std::unique_ptr<PageStore> load() {
    std::unique_ptr<PageStore> store = empty_store();
    const int64_t layers = store->options().layers;
    const std::vector<int64_t> ids = integers("sequences", {first_axis("sequences")});
    const std::vector<int64_t> lengths = integers("lengths", {std::ssize(ids), layers});
    const std::vector<int64_t> table = integers("page_table", {first_axis("page_table")});
    const std::vector<Page> pages = read_pages(*store);

    auto entry = table.begin();
    for (std::size_t index = 0; index < ids.size(); ++index) {
      const auto own = std::span(lengths).subspan(index * layers, layers);
      if (ids[index] < (index == 0 ? 0 : ids[index - 1] + 1) || ids[index] >= store->next_id()) {
        file_.refuse("is damaged: the sequence id ", ids[index], " is out of order");
      }
      if (own[0] < 0 || own[0] > max_length || std::ranges::count(own, own[0]) != layers) {
        file_.refuse("is damaged: sequence ", ids[index], " has impossible lengths");
      }
      CachedSequence sequence{.lengths = {own.begin(), own.end()}, .pages = {}};
      for (int64_t token = 0; token < own[0]; token += store->options().page_size, ++entry) {
        if (entry == table.end() || *entry < 0 || *entry >= std::ssize(pages)) {
          file_.refuse("is damaged: sequence ", ids[index], " lacks a page for token ", token);
        }
        sequence.pages.push_back(pages[*entry]);
      }
      store->restore(ids[index], std::move(sequence));
    }
    if (entry != table.end())
      file_.refuse("is damaged: its page table is longer than its sequences");
    return store;
  }

 private:
  std::unique_ptr<PageStore> empty_store() const {
    const auto* type = std::ranges::find(dtype_table, file_.text("dtype"), &DTypeInfo::name);
    KVCacheOptions options{.layers = file_.number("layers"),
                           .kv_heads = file_.number("kv_heads"),
                           .head_dim = file_.number("head_dim"),
                           .value_dim = file_.number("value_dim"),
                           .dtype = static_cast<DType>(type - dtype_table),
                           .page_size = file_.number("page_size")};
    if (file_.metadata().contains("max_bytes")) options.max_bytes = file_.number("max_bytes");
    options.metadata = file_.users();
    const int64_t next_id = file_.number("next_id");
    try {
      const Checker check("is damaged");
      check.in_range("next_id", next_id, 0, int64_t{1} << 62);
      return std::make_unique<PageStore>(check, options, next_id);
    } catch (const std::invalid_argument& error) {
      file_.refuse(error.what());
    }
  }

  int64_t first_axis(const std::string& name) const {
    const Dims& shape = file_.info(name).shape;
    return shape.size() == 0 ? 0 : shape[0];
  }

  std::vector<int64_t> integers(const std::string& name, const Dims& shape) {
    file_.expect({name, DType::int64, shape});
    std::vector<int64_t> values(element_count(shape));
    file_.read(name, std::as_writable_bytes(std::span(values)));
    return values;
  }

  std::vector<Page> read_pages(PageStore& store) {
    const int64_t count = first_axis("keys");
    for (const Side side : both_sides) file_.expect(pages_tensor(store, side, count));
    const std::optional<int64_t> limit = store.options().max_bytes;
    if (limit && count > *limit / store.layout().page_bytes()) {
      file_.refuse("is damaged: its ", count, " pages exceed its max_bytes of ", *limit);
    }
    std::vector<Page> pages(count);
    for (const Side side : both_sides) {
      const std::string name = pages_tensor(store, side, count).name;
      const PageLayout::Part& part = store.layout().part(side);
      for (Page& page : pages) {
        if (!page) page = store.new_page();
        file_.read(name, {page.get() + part.offset, static_cast<std::size_t>(part.bytes)});
      }
    }
    return pages;
  }

  OwnFile file_;
};

}  // namespace

void save_cache(const PageStore& store, const std::filesystem::path& path) {
  std::vector<int64_t> ids;
  std::vector<int64_t> lengths;
  std::vector<int64_t> table;
  std::vector<UsedPage> pages;  // In order of first use, so equal caches give equal files.
  std::unordered_map<const std::byte*, int64_t> numbers;
  for (const auto& [id, sequence] : store.sequences()) {
    PageStore::require_even(Checker("KVCache.save"), id, sequence);
    ids.push_back(id);
    lengths.insert(lengths.end(), sequence.lengths.begin(), sequence.lengths.end());
    for (int64_t index = 0; index < std::ssize(sequence.pages); ++index) {
      const std::byte* data = sequence.pages[index].get();
      const auto [found, is_new] = numbers.try_emplace(data, std::ssize(pages));
      if (is_new) pages.push_back({.data = data, .tokens = 0});
      int64_t& tokens = pages[found->second].tokens;
      tokens = std::max(tokens, store.tokens_in_page(sequence.lengths[0], index));
      table.push_back(found->second);
    }
  }

  SafetensorsWriter file(path, metadata_of(store),
                         {{"sequences", DType::int64, {std::ssize(ids)}},
                          {"lengths", DType::int64, {std::ssize(ids), store.options().layers}},
                          {"page_table", DType::int64, {std::ssize(table)}},
                          pages_tensor(store, Side::keys, std::ssize(pages)),
                          pages_tensor(store, Side::values, std::ssize(pages))});
  for (const auto* integers : {&ids, &lengths, &table})
    file.write(std::as_bytes(std::span(*integers)));
  for (const Side side : both_sides) {
    for (const UsedPage& page : pages) write_part(file, store, side, page);
  }
  file.commit();
}

std::unique_ptr<PageStore> load_cache(const std::filesystem::path& path) {
  return Loader(path).load();
}

}  // namespace regard
