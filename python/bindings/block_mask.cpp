// Python holds a BlockMask as the array of its words.
#include <nanobind/ndarray.h>

#include "attention/mask/block_table.h"
#include "base/errors.h"
#include "bindings.h"

namespace regard::python {
namespace {

using Words = nb::ndarray<nb::numpy, int64_t, nb::ndim<1>, nb::c_contig>;

Words to_words(const BlockMask& mask) {
  const std::span<const int64_t> words = BlockMaskAccess::table(mask).all();
  const nb::capsule owner(new BlockMask(mask),
                          [](void* own) noexcept { delete static_cast<BlockMask*>(own); });
  return {const_cast<int64_t*>(words.data()), {words.size()}, owner};
}

BlockMask to_mask(const Words& words) {
  return borrow_mask({words.data(), {static_cast<int64_t>(words.size())}});
}

/// Runs `make` without the GIL.
template <class Make>
Words unlocked_words(const Make& make) {
  return to_words([&] {
    const nb::gil_scoped_release release;
    return make();
  }());
}

}  // namespace

nb::object words_of(const BlockMask& mask) {
  return nb::cast(to_words(mask));
}

BlockMask borrow_mask(const ConstView& words) {
  const auto* data = static_cast<const int64_t*>(words.data());
  if (words.dtype() != DType::int64 || words.rank() != 1 || words.strides()[0] != 1 ||
      words.shape()[0] < BlockTable::count || data[BlockTable::words] != words.shape()[0]) {
    Checker("attention")
        .refuse("blocks has shape ", words.shape(), ", expected the words of a BlockMask");
  }
  return BlockMaskAccess::wrap({std::shared_ptr<void>(), data});
}

void bind_block_mask(nb::module_& parent) {
  using Side = std::optional<int64_t>;
  nb::module_ module = parent.def_submodule("masks");
  module.def(
      "window",
      [](int64_t queries, int64_t keys, Side left, Side right, const std::vector<int64_t>& tokens) {
        return unlocked_words(
            [&] { return BlockMask::window({queries, keys}, {left, right}, tokens); });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("strided", [](int64_t queries, int64_t keys, int64_t stride, int64_t width) {
    return unlocked_words([&] { return BlockMask::strided({queries, keys}, stride, width); });
  });
  module.def("prefix", [](int64_t queries, int64_t keys, int64_t prefix) {
    return unlocked_words([&] { return BlockMask::prefix({queries, keys}, prefix); });
  });
  module.def("documents", [](const Views& arrays) {
    return unlocked_words([&] { return BlockMask::documents(arrays.at("ids")); });
  });
  module.def("from_blocks", [](int64_t queries, int64_t keys, const Views& arrays, int64_t size) {
    return unlocked_words(
        [&] { return BlockMask::from_blocks({queries, keys}, arrays.at("blocks"), size); });
  });
  module.def("from_predicate", [](int64_t queries, int64_t keys, const nb::callable& predicate) {
    return to_words(BlockMask::from_predicate(
        {queries, keys}, [&](int64_t query, int64_t key, const View& visible) {
          const auto part =
              nb::cast<nb::bytes>(predicate(query, key, visible.shape()[0], visible.shape()[1]));
          std::memcpy(visible.data(), part.data(),
                      std::min<int64_t>(std::ssize(part), element_count(visible.shape())));
        }));
  });
  module.def("stack", [](const std::vector<Words>& heads) {
    std::vector<BlockMask> masks;
    masks.reserve(heads.size());
    for (const Words& head : heads) masks.push_back(to_mask(head));
    return unlocked_words([&] { return BlockMask::stack(masks); });
  });
  module.def("combine", [](const Words& first, const Words& second, bool both) {
    const BlockMask a = to_mask(first);
    const BlockMask b = to_mask(second);
    return unlocked_words([&] { return both ? a & b : a | b; });
  });
  module.def("shape", [](const Words& words) { return to_tuple(to_mask(words).shape()); });
  module.def("density", [](const Words& words) { return to_mask(words).density(); });
  module.def("read", [](const Words& words, const Views& arrays) {
    to_mask(words).read(arrays.at("dense"));
  });
}

}  // namespace regard::python
