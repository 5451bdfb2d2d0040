// Every call that takes the cache's lock releases the GIL first.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.h"
#include "cache/token_copy.h"

namespace regard::python {
namespace {

using Id = std::int64_t;
using Size = std::int64_t;

AttentionOptions with_outputs(AttentionOptions options, const Views& outputs, Executor& executor) {
  options.lse = outputs.find("lse");
  options.state = outputs.find("state");
  options.executor = &executor;
  return options;
}

void attend_paged(const Views& inputs, const nb::dict& scalars, const Views& outputs,
                  Executor& executor) {
  const AttentionOptions options = with_outputs(to_options(inputs, scalars), outputs, executor);
  const KeyPages pages{inputs.at("k"), inputs.at("v"), inputs.at("table"), inputs.at("lengths")};
  interruptibly([&] {
    if (const std::optional<View> q_offsets = inputs.find("q_offsets")) {
      attention_paged_varlen(inputs.at("q"), pages, *q_offsets, outputs.at("out"), options);
    } else {
      attention_paged(inputs.at("q"), pages, outputs.at("out"), options);
    }
  });
}

void attend(const KVCache& cache, const std::vector<Id>& sequences, Size layer, const Views& inputs,
            const nb::dict& scalars, const Views& outputs, Executor& executor) {
  const AttentionOptions options = with_outputs(to_options(inputs, scalars), outputs, executor);
  interruptibly([&] {
    if (const std::optional<View> q_offsets = inputs.find("q_offsets")) {
      cache.attend_varlen(sequences, inputs.at("q"), *q_offsets, outputs.at("out"), layer, options);
    } else {
      cache.attend(sequences, inputs.at("q"), outputs.at("out"), layer, options);
    }
  });
}

bool read_if_there(const KVCache& cache, Id sequence, Size layer, const Views& arrays) {
  try {
    cache.read(sequence, arrays.at("k"), arrays.at("v"), layer);
  } catch (const TooFewTokens&) {
    return false;
  }
  return true;
}

}  // namespace

void bind_kv_cache(nb::module_& module) {
  module.def("attend_paged", attend_paged);

  const nb::exception<CacheFull> full(module, "CacheFullError", PyExc_ValueError);
  full.attr("__module__") = "regard";
  full.attr("__doc__") = "An append would pass the cache's `max_bytes`.";

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<KVCache>(module, "KVCache")
      .def(
          "__init__",
          [](KVCache* cache, Size layers, Size kv_heads, Size head_dim,
             std::optional<Size> value_dim, int dtype, Size page_size,
             std::optional<Size> max_bytes, const std::map<std::string, std::string>& metadata,
             const std::vector<Size>& windows) {
            new (cache) KVCache({.layers = layers,
                                 .kv_heads = kv_heads,
                                 .head_dim = head_dim,
                                 .value_dim = value_dim,
                                 .dtype = static_cast<DType>(dtype),
                                 .page_size = page_size,
                                 .max_bytes = max_bytes,
                                 .metadata = metadata,
                                 .windows = windows});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(),
          nb::arg(), nb::arg())
      .def("options",
           [](const KVCache& cache) {
             const KVCacheOptions& given = cache.options();
             return nb::make_tuple(given.layers, given.kv_heads, given.head_dim, given.value_dim,
                                   static_cast<int>(given.dtype), given.page_size, given.max_bytes,
                                   given.metadata, given.windows);
           })
      .def("bytes_used", &KVCache::bytes_used, unlocked)
      .def("sequences", &KVCache::sequences, unlocked)
      .def("length", &KVCache::length, unlocked)
      .def("new_sequence", &KVCache::new_sequence, unlocked)
      .def("fork", &KVCache::fork, unlocked)
      .def("truncate", &KVCache::truncate, unlocked)
      .def(
          "evict",
          [](KVCache& cache, Id sequence, Size first, Size recent, std::optional<double> base,
             const std::vector<double>& frequencies, std::optional<Size> dims, bool interleaved) {
            return cache.evict(sequence, {.first = first,
                                          .recent = recent,
                                          .rotary = base ? std::optional(Rotary{*base, frequencies})
                                                         : std::nullopt,
                                          .dims = dims,
                                          .interleaved = interleaved});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(),
          unlocked)
      .def("release", &KVCache::release, unlocked)
      .def(
          "append",
          [](KVCache& cache, Id sequence, Size layer, const Views& arrays, Executor& executor) {
            cache.append(sequence, arrays.at("k"), arrays.at("v"), layer, &executor);
          },
          unlocked)
      .def("read", read_if_there, unlocked)
      .def("attend", attend)
      .def("least_length", &KVCache::least_length, unlocked)
      .def("save",
           nb::overload_cast<const std::filesystem::path&,
                             const std::map<std::string, std::string>&>(&KVCache::save, nb::const_),
           unlocked)
      .def_static("load", &KVCache::load, unlocked);
}

}  // namespace regard::python
