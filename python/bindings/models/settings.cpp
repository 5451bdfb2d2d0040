// The lists of keys in a model's files.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "base/files/gguf.h"
#include "bindings.h"
#include "model/families/family.h"
#include "model/files/use_settings.h"

namespace regard::python {
namespace {

nb::object to_object(const auto& number) {
  return nb::cast(number);
}

nb::object to_object(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

}  // namespace

nb::list to_texts(const std::vector<std::string>& texts) {
  nb::list list;
  // They may hold a file's name, which need not be UTF-8.
  for (const std::string& text : texts)
    list.append(nb::steal(PyUnicode_DecodeFSDefault(text.c_str())));
  return list;
}

void bind_settings(nb::module_& module) {
  module.def("check_config", [](const std::filesystem::path& folder) {
    const Checker check("Model.load");
    model::refuse_adapter(check, folder);
    model::read_architecture(Settings::read(check, folder / "config.json"));
  });
  module.def("gguf_tokenizer", [](const std::filesystem::path& path) {
    const GgufFile file(Checker("Model"), path);
    nb::dict entries;
    for (const std::string& key : file.keys()) {
      if (!key.starts_with("tokenizer.")) continue;
      nb::list values;
      for (const GgufFile::Scalar& value : file.values(key)) {
        std::visit([&](const auto& each) { values.append(to_object(each)); }, value);
      }
      entries[to_object(key)] = file.is_array(key) ? nb::object(values) : values[0];
    }
    return entries;
  });
  module.def("review_keys", [](std::string_view list, std::string name, const std::string& json) {
    const Settings settings(Checker("Model"), std::move(name), json);
    model::Warnings warnings;
    for (const model::KnownKeys* keys : model::all_known_keys()) {
      if (keys->name != list) continue;
      model::review_keys(settings, *keys, warnings);
      return to_texts(warnings);
    }
    throw nb::key_error("there is no such list of keys");
  });
  nb::dict tokenizers;
  for (const model::Family* family : model::families)
    tokenizers[nb::cast(family->model_type)] = family->tokenizer;
  module.attr("tokenizer_classes") = tokenizers;
  module.def("known_keys", [] {
    nb::dict lists;
    const auto add = [&](std::string_view name, const model::KnownKeys& keys) {
      lists[nb::cast(name)] = nb::make_tuple(keys.honoured, keys.harmless, keys.refused);
    };
    for (const model::KnownKeys* keys : model::all_known_keys()) add(keys->name, *keys);
    for (const model::Family* family : model::families) add(family->model_type, *family->keys);
    return lists;
  });
}

}  // namespace regard::python
