#include "cache/cache_file.h"

#include <algorithm>
#include <unordered_map>

#include "base/files/own_format.h"
#include "base/limits.h"

namespace regard {
namespace {

/// A cache without windows is written as version 1, which earlier releases read too.
constexpr OwnFormat cache_format(int64_t version) {
  return {"regard-kv-cache", "KV cache", version, 2};
}

/// In a page table, for a page that a window has freed.
constexpr int64_t freed_page = -1;

std::string in_group(const char* name, int64_t group) {
  return group == 0 ? name : std::string(name).append(".").append(std::to_string(group));
}

TensorInfo pages_tensor(const PageStore& store, int64_t group, Side side, int64_t pages) {
  const KVCacheOptions& options = store.options();
  return {.name = in_group(side == Side::keys ? "keys" : "values", group),
          .dtype = options.dtype,
          .shape = {pages, store.groups()[group].layout.layers(), options.kv_heads,
                    options.page_size, store.format(side).bytes() / size_of(options.dtype)}};
}

Metadata metadata_of(const PageStore& store, const Metadata& users) {
  const KVCacheOptions& options = store.options();
  Metadata metadata{{"layers", std::to_string(options.layers)},
                    {"kv_heads", std::to_string(options.kv_heads)},
                    {"head_dim", std::to_string(options.head_dim)},
                    {"value_dim", std::to_string(*options.value_dim)},
                    {"dtype", std::string(name_of(options.dtype))},
                    {"page_size", std::to_string(options.page_size)},
                    {"next_id", std::to_string(store.next_id())}};
  if (options.max_bytes) metadata["max_bytes"] = std::to_string(*options.max_bytes);
  metadata.merge(cache_format(options.windows.empty() ? 1 : 2).metadata(users));
  return metadata;
}

struct UsedPage {
  const std::byte* data;
  int64_t tokens;  // The most that any owner has in it.
};

/// The rest of a page is written as zeros: it may hold tokens that were cut off, or any old memory.
void write_part(SafetensorsWriter& file, const PageStore& store, const PageLayout& layout,
                Side side, const UsedPage& page) {
  static constexpr std::byte zeros[max_head_dim * sizeof(float)]{};
  const KVCacheOptions& options = store.options();
  const auto row_bytes = static_cast<std::size_t>(store.format(side).bytes());
  for (int64_t layer = 0; layer < layout.layers(); ++layer) {
    for (int64_t head = 0; head < options.kv_heads; ++head) {
      file.write({page.data + layout.offset(side, layer, head), page.tokens * row_bytes});
      for (int64_t token = page.tokens; token < options.page_size; ++token)
        file.write({zeros, row_bytes});
    }
  }
}

/// One group's pages in order of first use, so that equal caches give equal files.
struct NumberedPages {
  NumberedPages(const PageStore& store, int64_t group) {
    std::unordered_map<const std::byte*, int64_t> numbers;
    for (const auto& [id, sequence] : store.sequences()) {
      const PageList& list = sequence.groups[group];
      table.insert(table.end(), list.freed, freed_page);
      for (int64_t index = list.freed; index < std::ssize(list.pages); ++index) {
        const std::byte* data = list.pages[index].get();
        const auto [found, is_new] = numbers.try_emplace(data, std::ssize(pages));
        if (is_new) pages.push_back({.data = data, .tokens = 0});
        int64_t& tokens = pages[found->second].tokens;
        tokens = std::max(tokens, store.tokens_in_page(sequence.lengths[0], index));
        table.push_back(found->second);
      }
    }
  }

  std::vector<int64_t> table;
  std::vector<UsedPage> pages;
};

class Loader {
 public:
  explicit Loader(const std::filesystem::path& path)
      : file_(Checker("KVCache.load"), path, cache_format(1)) {}

  std::unique_ptr<PageStore> load() {
    std::unique_ptr<PageStore> store = empty_store();
    const int64_t layers = store->options().layers;
    const std::vector<int64_t> ids = integers("sequences", {first_axis("sequences")});
    const std::vector<int64_t> lengths = integers("lengths", {std::ssize(ids), layers});
    std::vector<CachedSequence> sequences;
    for (std::size_t index = 0; index < ids.size(); ++index) {
      const auto own = std::span(lengths).subspan(index * layers, layers);
      if (ids[index] < (index == 0 ? 0 : ids[index - 1] + 1) || ids[index] >= store->next_id()) {
        file_.refuse("is damaged: the sequence id ", ids[index], " is out of order");
      }
      if (own[0] < 0 || own[0] > max_length || std::ranges::count(own, own[0]) != layers) {
        file_.refuse("is damaged: sequence ", ids[index], " has impossible lengths");
      }
      sequences.emplace_back(store->empty_sequence()).lengths.assign(own.begin(), own.end());
    }
    for (int64_t group = 0; group < std::ssize(store->groups()); ++group)
      read_group(*store, group, ids, sequences);
    for (std::size_t index = 0; index < ids.size(); ++index) {
      if (store->least_length(sequences[index]) > sequences[index].lengths[0])
        file_.refuse("is damaged: sequence ", ids[index], " lacks a page of its window");
      store->restore(ids[index], std::move(sequences[index]));
    }
    return store;
  }

 private:
  void read_group(PageStore& store, int64_t group, std::span<const int64_t> ids,
                  std::span<CachedSequence> sequences) {
    const std::string name = in_group("page_table", group);
    const std::vector<int64_t> table = integers(name, {first_axis(name)});
    const std::vector<Page> pages = read_pages(store, group);
    auto entry = table.begin();
    for (std::size_t index = 0; index < ids.size(); ++index) {
      PageList& list = sequences[index].groups[group];
      for (int64_t token = 0; token < sequences[index].lengths[0];
           token += store.options().page_size, ++entry) {
        const bool may_be_freed =
            store.groups()[group].window > 0 && list.freed == std::ssize(list.pages);
        if (entry == table.end() || *entry < (may_be_freed ? freed_page : 0) ||
            *entry >= std::ssize(pages)) {
          file_.refuse("is damaged: sequence ", ids[index], " lacks a page for token ", token);
        }
        list.pages.push_back(*entry == freed_page ? nullptr : pages[*entry]);
        list.freed += *entry == freed_page ? 1 : 0;
      }
    }
    if (entry != table.end())
      file_.refuse("is damaged: its page table is longer than its sequences");
  }

  std::unique_ptr<PageStore> empty_store() {
    const auto* type = std::ranges::find(dtype_table, file_.text("dtype"), &DTypeInfo::name);
    KVCacheOptions options{.layers = file_.number("layers"),
                           .kv_heads = file_.number("kv_heads"),
                           .head_dim = file_.number("head_dim"),
                           .value_dim = file_.number("value_dim"),
                           .dtype = static_cast<DType>(type - dtype_table),
                           .page_size = file_.number("page_size")};
    if (file_.metadata().contains("max_bytes")) options.max_bytes = file_.number("max_bytes");
    options.metadata = file_.users();
    if (file_.number("version") > 1) options.windows = integers("windows", {options.layers});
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

  std::vector<Page> read_pages(PageStore& store, int64_t group) {
    const int64_t count = first_axis(in_group("keys", group));
    const PageLayout& layout = store.groups()[group].layout;
    for (const Side side : both_sides) file_.expect(pages_tensor(store, group, side, count));
    const std::optional<int64_t> limit = store.options().max_bytes;
    if (limit && count > (*limit - store.bytes_used()) / layout.page_bytes()) {
      file_.refuse("is damaged: its ", count, " pages exceed its max_bytes of ", *limit);
    }
    std::vector<Page> pages(count);
    for (const Side side : both_sides) {
      const std::string name = pages_tensor(store, group, side, count).name;
      const PageLayout::Part& part = layout.part(side);
      for (Page& page : pages) {
        if (!page) page = store.new_page(group);
        file_.read(name, {page.get() + part.offset, static_cast<std::size_t>(part.bytes)});
      }
    }
    return pages;
  }

  OwnFile file_;
};

}  // namespace

void save_cache(const PageStore& store, const std::filesystem::path& path,
                const Metadata& metadata) {
  std::vector<int64_t> ids;
  std::vector<int64_t> lengths;
  for (const auto& [id, sequence] : store.sequences()) {
    PageStore::require_even(Checker("KVCache.save"), id, sequence);
    ids.push_back(id);
    lengths.insert(lengths.end(), sequence.lengths.begin(), sequence.lengths.end());
  }
  const std::vector<int64_t>& windows = store.options().windows;
  std::vector<TensorInfo> tensors{
      {"sequences", DType::int64, {std::ssize(ids)}},
      {"lengths", DType::int64, {std::ssize(ids), store.options().layers}}};
  if (!windows.empty()) tensors.push_back({"windows", DType::int64, {std::ssize(windows)}});
  std::vector<NumberedPages> groups;
  for (int64_t group = 0; group < std::ssize(store.groups()); ++group) {
    const NumberedPages& own = groups.emplace_back(store, group);
    tensors.push_back({in_group("page_table", group), DType::int64, {std::ssize(own.table)}});
    for (const Side side : both_sides)
      tensors.push_back(pages_tensor(store, group, side, std::ssize(own.pages)));
  }

  SafetensorsWriter file(path, metadata_of(store, metadata), tensors);
  const auto write = [&](std::span<const int64_t> integers) {
    file.write(std::as_bytes(integers));
  };
  write(ids);
  write(lengths);
  write(windows);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    write(groups[group].table);
    for (const Side side : both_sides) {
      for (const UsedPage& page : groups[group].pages)
        write_part(file, store, store.groups()[group].layout, side, page);
    }
  }
  file.commit();
}

std::unique_ptr<PageStore> load_cache(const std::filesystem::path& path) {
  return Loader(path).load();
}

}  // namespace regard
