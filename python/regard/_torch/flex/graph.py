"""The nodes of a program as it is traced. src/cpu/program_kernels.h has the operations."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import _core
from regard._torch import tensors

_NUMBERS = {name: number for number, name in enumerate(_core.operation_names)}

SMALL = 2**23
"""Integers up to this are exact in float32, and so are their sums and the floors of quotients."""
LARGEST = 2**52


class UnsupportedError(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"flex_attention: the function uses {what}, which Regard does not support. "
            "docs/flex-attention.md lists what it does"
        )


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    value: float = 0.0
    size: int = 0
    stride: int = 0
    table: int = 0


@dataclass(frozen=True, eq=False)
class Term:
    """A node, with what PyTorch would know of it and what is known of its range."""

    graph: Graph
    node: int
    dtype: torch.dtype
    low: int = 0
    """Of an integer or a boolean, like `high`."""
    high: int = 1
    literal: float | None = None
    """The Python number that it is, whose type yields to a tensor's."""
    linear: tuple[int, int, Term | None] | None = None
    """(a, b, rest), if it is known to be a · query + b · key + a rest that has neither."""
    rounded_twice: bool = False
    """Whether float32 may give this integer as other than the nearest float."""

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Traced:
    nodes: list[tuple[Any, ...]]
    tables: list[Tensor]
    """Flat, and still linked to the captured tensors by autograd."""
    wide: bool
    """Whether it has to run in float64."""
    inputs: frozenset[str]

    def program(
        self, group: int = 1, gradients: Sequence[Tensor | None] | None = None
    ) -> _core.Program:
        def views(arrays: Sequence[Tensor | None]) -> _core.Views:
            named = {str(number): x for number, x in enumerate(arrays)}
            return _core.Views(tensors.describe, "flex_attention", named)

        wanted = None if gradients is None else views(gradients)
        return _core.Program(self.nodes, views(self.tables), group, wanted)


class Graph:
    def __init__(self, differentiates: bool) -> None:
        self._differentiates = differentiates
        self._nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._placed: set[int] = set()  # The nodes that depend on the query or the key.
        self._wide: set[int] = set()
        self._tables: list[Tensor] = []
        self._entries: dict[int, tuple[Tensor, int, Sequence[int], int, int]] = {}
        # Since the last step: see `_StandIn.__class__`.
        self.asked: dict[tuple[int, int], int] = {}

    def add(self, operation: str, *operands: int, wide: bool = False, **fields: Any) -> int:
        self.asked.clear()
        node = Node(operation, operands, **fields)
        number = self._numbers.setdefault(node, len(self._nodes))
        if number == len(self._nodes):
            if number > 64 * _core.max_program_nodes:
                raise UnsupportedError(f"more than {_core.max_program_nodes} operations")
            self._nodes.append(node)
            if operation in ("query", "key", "distance") or self._placed.intersection(operands):
                self._placed.add(number)
        if wide:
            self._wide.add(number)
        return number

    def refuse_hidden_gradients(self) -> None:
        if self._differentiates:
            raise UnsupportedError("`torch.no_grad()` or an autograd.Function: use `detach`")

    def is_placed(self, term: Term) -> bool:
        return term.node in self._placed

    def number(self, value: float, dtype: torch.dtype | None = None) -> Term:
        """Without a type it is a literal."""
        own = {bool: torch.bool, int: torch.int64}.get(type(value), torch.float64)
        if dtype is not None and dtype.is_floating_point:
            value = value if dtype is torch.float64 else ctypes.c_float(value).value
        elif dtype is not None:
            value = bool(value) if dtype is torch.bool else int(value)
        node = self.add("constant", value=float(value))
        bound = int(value) if isinstance(value, int) else 0
        return Term(self, node, dtype or own, bound, bound, value if dtype is None else None)

    def look_up(self, tensor: Tensor, indices: Sequence[Term]) -> Term:
        if not torch.is_grad_enabled():
            self.refuse_hidden_gradients()
        _, table, strides, low, high = self._entries.get(id(tensor)) or self._capture(tensor)
        offset = self.add("constant")
        for index, size, stride in zip(indices, tensor.shape, strides, strict=True):
            if index.is_float or index.dtype is torch.bool:
                raise UnsupportedError(f"an index of type {index.dtype}")
            offset = self.add(
                "offset", offset, index.node, wide=size > SMALL, size=size, stride=stride
            )
        node = self.add("look_up", offset, wide=tensor.dtype is torch.float64, table=table)
        return Term(self, node, tensor.dtype, low, high)

    def _capture(self, tensor: Tensor) -> tuple[Tensor, int, Sequence[int], int, int]:
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_complex():
            raise UnsupportedError(f"a tensor that is sparse, complex or on {tensor.device}")
        # An axis that repeats one entry needs no copy, unless each entry has its own gradient.
        repeats = [stride == 0 and not tensor.requires_grad for stride in tensor.stride()]
        own = tensor[tuple(slice(1 if each else None) for each in repeats)].contiguous()
        if own.dtype not in tensors.NUMBERS:
            own = own.to(torch.float32 if own.is_floating_point() else torch.int64)
        strides = [0 if each else step for each, step in zip(repeats, own.stride(), strict=True)]
        low, high = 0, 1
        if not (own.is_floating_point() or own.dtype is torch.bool) and own.numel():
            low, high = map(int, own.aminmax())
        self._entries[id(tensor)] = tensor, len(self._tables), strides, low, high
        self._tables.append(own.view(-1))
        return self._entries[id(tensor)]

    def finish(self, result: Term, wide: bool) -> Traced:
        """Keeps only what the result needs. `wide` says that it will run in float64 anyway."""
        live = {result.node}
        for number in range(result.node, -1, -1):
            if number in live:
                live.update(self._nodes[number].operands)
        wide = wide or not live.isdisjoint(self._wide)
        places: dict[int, int] = {}
        tables: dict[int, int] = {}
        nodes: list[tuple[Any, ...]] = []
        for number in sorted(live):
            node = self._nodes[number]
            operands = [places[each] for each in node.operands]
            if node.operation == "to_float32" and not wide:
                places[number] = operands[0]
                continue
            table = tables.setdefault(node.table, len(tables)) if node.operation == "look_up" else 0
            places[number] = len(nodes)
            nodes.append((_NUMBERS[node.operation], (*operands, -1, -1, -1)[:3], *node[2:5], table))
        if len(nodes) > _core.max_program_nodes:
            raise UnsupportedError(f"more than {_core.max_program_nodes} operations")
        inputs = frozenset(self._nodes[number].operation for number in live)
        return Traced(nodes, [self._tables[table] for table in tables], wide, inputs)
