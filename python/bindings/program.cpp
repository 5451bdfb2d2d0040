// Score programs, as `regard._torch.flex` traces them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "attention/program/mask_program.h"
#include "bindings.h"

namespace regard::python {
namespace {

/// The fields of a Node, with the operation by its number.
using NodeFields = std::tuple<std::uint8_t, std::array<int, 3>, double, int64_t, int64_t, int>;

/// Tables and their gradients are named by their numbers. Gradients make it a backward program.
void make_program(Program* self, const std::vector<NodeFields>& fields, const Views& values,
                  int64_t group, const Views* gradients) {
  std::vector<Node> nodes;
  nodes.reserve(fields.size());
  for (const auto& [operation, operands, value, size, stride, table] : fields) {
    nodes.push_back({static_cast<Operation>(operation), operands, value, size, stride, table});
  }
  std::vector<Table> tables;
  for (std::string name = "0"; values.find(name); name = std::to_string(tables.size())) {
    tables.push_back(
        {values.at(name), gradients != nullptr ? gradients->find(name) : std::nullopt});
  }
  new (self) Program(Checker("flex_attention"), nodes, std::move(tables), group);
  if (gradients != nullptr) self->differentiate();
}

MaskGrid to_grid(const std::array<int64_t, 4>& shape, const std::array<int64_t, 2>& block,
                 const Views& arrays, bool wide) {
  return {Dims(shape), block[0], block[1], arrays.at("kinds"), wide};
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::list names;
  for (const std::string_view name : cpu::operation_names) {
    names.append(nb::str(name.data(), name.size()));
  }
  module.attr("operation_names") = nb::tuple(names);
  module.attr("max_program_nodes") = max_program_nodes;
  nb::class_<Program>(module, "Program")
      .def("__init__", make_program, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 5>())
      .def("classify_blocks",
           [](const Program& program, const std::array<int64_t, 4>& shape,
              const std::array<int64_t, 2>& block, const Views& arrays, bool wide,
              Executor& executor) {
             interruptibly(
                 [&] { classify_blocks(program, to_grid(shape, block, arrays, wide), executor); });
           })
      .def("mask_from_blocks",
           [](const Program& program, const std::array<int64_t, 4>& shape,
              const std::array<int64_t, 2>& block, const Views& arrays, bool wide) {
             return words_of(interruptibly(
                 [&] { return mask_from_blocks(program, to_grid(shape, block, arrays, wide)); }));
           });
}

}  // namespace regard::python
