"""What is known of a model's main graph, and the nodes that are to go into it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from regard import _core

Node = Any
"""A NodeProto, or None where there is no such node."""
DOMAIN = "regard"
MICROSOFT = "com.microsoft"
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class NoMatchError(Exception):
    """Why a node must be left alone."""


def kind(node: Node) -> tuple[str, str]:
    return "" if node.domain == "ai.onnx" else node.domain, node.op_type


def is_op(node: Node, *names: str, domain: str = "") -> bool:
    return node is not None and kind(node) in [(domain, name) for name in names]


def attributes(node: Node) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def inner_nodes(node: Node) -> Iterator[Node]:
    """Those in a node's branches or its body, at any depth."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from inner_nodes(inner)


def names_read(node: Node) -> Iterator[str]:
    for each in (node, *inner_nodes(node)):
        yield from filter(None, each.input)
        yield from (output.name for attribute in each.attribute for output in attribute.g.output)


class Graph:
    def __init__(self, model: Any) -> None:
        graph = model.graph
        self.opset = max(
            (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")),
            default=0,
        )
        self._producers = {name: node for node in graph.node for name in node.output if name}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.node:
            for name in names_read(node):
                self._readers[name].append(node)
        for output in graph.output:
            self._readers[output.name].append(None)

        inferred = shape_inference.infer_shapes(model).graph
        self.types = {
            each.name: each.type
            for each in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        replaceable = {each.name for each in graph.input if model.ir_version >= 4}
        self._constants = {
            each.name: each for each in graph.initializer if each.name not in replaceable
        }
        for name, tensor in self._constants.items():
            self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for node in graph.node:
            if is_op(node, "Constant") and node.attribute and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        self._only_float32 = all(
            each.tensor_type.elem_type not in _OTHER_FLOATS for each in self.types.values()
        )

        taken = {*self._producers, *self.types}
        self._names = (
            name for number in itertools.count() if (name := f"regard_{number}") not in taken
        )
        self.added: list[Node] = []

    def producer(self, name: str) -> Node:
        return self._producers.get(name)

    def readers(self, name: str) -> list[Node]:
        """None stands for the model's outputs."""
        return self._readers[name]

    def element_type(self, name: str) -> int:
        """Types are not inferred past the runtime's own operators, where this is 0."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def require_float32(self, name: str) -> None:
        if (self.element_type(name) or self._only_float32 * TensorProto.FLOAT) != TensorProto.FLOAT:
            raise NoMatchError("it is not known to be in float32")

    def require_head_size(self, name: str, axis: int = -1, heads: int = 1) -> None:
        """`heads` are joined along that axis."""
        size = [None, None, *(self.shape(name) or [])][axis]
        if isinstance(size, int) and size > heads * _core.max_head_dim:
            raise NoMatchError(f"its head size is over {_core.max_head_dim}")

    def shape(self, name: str) -> list[int | str | None] | None:
        """A size is a number, a symbol, or unknown."""
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        return [
            each.dim_value or each.dim_param or None
            for each in self.types[name].tensor_type.shape.dim
        ]

    def rank(self, name: str) -> int:
        if (shape := self.shape(name)) is not None:
            return len(shape)
        node = self.producer(name)
        if is_op(node, "Transpose") and "perm" in attributes(node):
            return len(attributes(node)["perm"])
        raise NoMatchError(f"the rank of {name} is not known")

    def scalar(self, name: str) -> float | None:
        tensor = self._constants.get(name)
        if (
            tensor is None
            or list(tensor.dims) not in ([], [1])
            or tensor.data_location == TensorProto.EXTERNAL
        ):
            return None
        return float(numpy_helper.to_array(tensor).item())

    def add(
        self, op_type: str, *inputs: Any, output: str = "", domain: str = "", **given: Any
    ) -> str:
        """Adds a node, and returns its output. Inputs that are no names become constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or next(self._names)
        self.added.append(helper.make_node(op_type, names, [output], domain=domain, **given))
        return output

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def total(self, terms: list[str]) -> str:
        """Their sum, or no input if there are none."""
        total = terms[0] if terms else ""
        for term in terms[1:]:
            total = self.add("Add", total, term)
        return total
