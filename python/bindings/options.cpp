// From Python's values to AttentionOptions, for every row of the option table.
#include "attention/options.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "base/errors.h"
#include "bindings.h"

namespace regard::python {
namespace {

using Offset = decltype(AttentionOptions::query_offset);
using Side = std::optional<int64_t>;

template <class Value>
constexpr bool takes_array =
    std::is_same_v<Value, std::optional<ConstView>> ||
    std::is_same_v<Value, std::optional<BlockMask>> || std::is_same_v<Value, Offset>;

std::optional<Precision> to_precision(nb::handle given) {
  std::string_view name;
  if (!nb::try_cast(given, name) || (name != "exact" && name != "int8")) return std::nullopt;
  return name == "int8" ? Precision::int8 : Precision::exact;
}

/// From a value whose type Python has checked.
template <class Value>
void read_scalar(nb::handle given, Value& value) {
  if constexpr (std::is_same_v<Value, Window>) {
    std::tie(value.left, value.right) = nb::cast<std::pair<Side, Side>>(given);
  } else if constexpr (std::is_same_v<Value, Offset>) {
    value = nb::cast<int64_t>(given);
  } else if constexpr (std::is_same_v<Value, Precision>) {
    value = to_precision(given).value();
  } else if constexpr (takes_array<Value>) {
    throw nb::type_error("an option that is an array was given as a scalar");
  } else {
    value = nb::cast<Value>(given);
  }
}

/// From any value but None. False unless it has the very type that is usual.
template <class Value>
bool read_plain(nb::handle given, bool records_gradients, Value& value) {
  if constexpr (std::is_same_v<Value, bool>) {
    value = given.ptr() == Py_True;
    return PyBool_Check(given.ptr());
  } else if constexpr (std::is_same_v<Value, std::optional<double>>) {
    if (PyFloat_CheckExact(given.ptr())) value = PyFloat_AsDouble(given.ptr());
    return value.has_value();
  } else if constexpr (std::is_same_v<Value, std::optional<ConstView>>) {
    return (value = plain_input(given, records_gradients)).has_value();
  } else if constexpr (std::is_same_v<Value, Offset>) {
    const Side offset = plain_integer(given);
    if (offset) value = *offset;
    return offset.has_value();
  } else if constexpr (std::is_same_v<Value, Precision>) {
    const std::optional<Precision> precision = to_precision(given);
    if (precision) value = *precision;
    return precision.has_value();
  } else if constexpr (std::is_same_v<Value, Window>) {
    if (!PyTuple_CheckExact(given.ptr()) || nb::len(given) != 2) return false;
    const auto sides = nb::borrow<nb::tuple>(given);
    value = {plain_integer(sides[0]), plain_integer(sides[1])};
    return (value.left || sides[0].is_none()) && (value.right || sides[1].is_none());
  } else {
    return false;
  }
}

/// Calls `visit(option)` with the row of that name. False if there is none.
template <class Visit>
bool with_option(nb::handle key, const Visit& visit) {
  const auto name = nb::cast<std::string_view>(key);
  const auto match = [&](const auto& option) {
    return option.name == name && (visit(option), true);
  };
  return std::apply([&](const auto&... option) { return (match(option) || ...); }, option_table);
}

}  // namespace

std::optional<int64_t> plain_integer(nb::handle value) {
  int64_t number = 0;
  return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number) ? Side(number)
                                                                       : std::nullopt;
}

std::optional<ConstView> plain_input(nb::handle array, bool records_gradients) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  const std::optional<View> view = plain_tensor_view(array);
  if (!view || view->rank() != 4 || (records_gradients && array.attr(requires_grad).is(Py_True))) {
    return std::nullopt;
  }
  return *view;
}

AttentionOptions to_options(const Views& arrays, const nb::dict& scalars) {
  AttentionOptions options;
  for_each_option([&]<class Value>(const Option<Value>& option) {
    const std::optional<View> array = arrays.find(option.name);
    if (!array) return;
    if constexpr (std::is_same_v<Value, std::optional<BlockMask>>) {
      const BlockMask mask = borrow_mask(*array);
      const std::optional<View> copy = arrays.find("blocks_on_gpu");
      options.*option.member = copy ? mask.on(copy->device(), copy->data()) : mask;
    } else if constexpr (takes_array<Value>) {
      options.*option.member = ConstView(*array);
    } else {
      Checker("regard").refuse<WrongType>(option.name, " is an array, expected a scalar");
    }
  });
  for (const auto entry : scalars) {
    const auto read = [&](const auto& option) {
      read_scalar(entry.second, options.*option.member);
    };
    if (!with_option(entry.first, read)) {
      Checker("regard").refuse("there is no option ", nb::cast<std::string_view>(entry.first));
    }
  }
  return options;
}

bool read_plain_options(const nb::dict& given, nb::handle defaults, bool records_gradients,
                        AttentionOptions& options) {
  for (const auto entry : given) {
    const nb::handle value = entry.second;
    const nb::handle usual =
        defaults.is_none() ? Py_None : PyDict_GetItem(defaults.ptr(), entry.first.ptr());
    if (!usual.is_valid()) return false;
    if (value.is(usual) || (PyFloat_CheckExact(value.ptr()) && value.equal(usual))) continue;
    bool plain = false;
    with_option(entry.first, [&](const auto& option) {
      plain = option.rules.direct && read_plain(value, records_gradients, options.*option.member);
    });
    if (!plain) return false;
  }
  return true;
}

}  // namespace regard::python
