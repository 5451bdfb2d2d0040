"""Calls a score_mod or a mask_mod on stand-ins that record what it does."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from regard._torch.flex import arithmetic
from regard._torch.flex.graph import Graph, Term, Traced, UnsupportedError
from regard._torch.flex.vocabulary import VOCABULARY


def _lift(graph: Graph, value: Any) -> Any:
    """Numbers of any kind become terms. Other arguments, such as a type, stay as they are."""
    if isinstance(value, _Number):
        return value.term
    if isinstance(value, _Part):
        raise UnsupportedError("a whole row of a captured tensor: index it down to one number")
    if isinstance(value, Tensor):
        if value.numel() != 1:
            shape = tuple(value.shape)
            raise UnsupportedError(f"a whole tensor of shape {shape}: index it down to one number")
        return graph.look_up(value, [graph.number(0)] * value.dim())
    if isinstance(value, numbers.Integral):
        return graph.number(value if isinstance(value, bool) else int(value))
    return graph.number(float(value)) if isinstance(value, numbers.Real) else value


def _apply(graph: Graph, name: str, /, *arguments: Any, **options: Any) -> _Number:
    if name not in VOCABULARY:
        raise UnsupportedError(f"`{name}`")
    if not torch.is_grad_enabled():
        graph.refuse_hidden_gradients()
    lifted = [_lift(graph, x) for x in arguments]
    named = {key: _lift(graph, x) for key, x in options.items()}
    try:
        return _Number(VOCABULARY[name](*lifted, **named))
    except (TypeError, AttributeError) as error:
        raise UnsupportedError(f"`{name}` with these arguments") from error


def _in_function_order(name: str, arguments: Sequence[Any]) -> Sequence[Any]:
    """`x.where(condition, y)` is `torch.where(condition, x, y)`."""
    return (*arguments[1::-1], *arguments[2:]) if name == "where" else arguments


class _StandIn:
    graph: Graph
    device = torch.device("cpu")
    __array_ufunc__ = None  # A NumPy number on the left then defers to this.

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        name = getattr(function, "__name__", repr(function))
        if name == "__getitem__":
            tensor, index = arguments
            items = index if isinstance(index, tuple) else (index,)
            graph = next((x.graph for x in items if isinstance(x, _StandIn)), None)
            if graph is not None:
                return _Part(graph, tensor, {})[items]
        given = [x for x in (*arguments, *options.values()) if isinstance(x, _StandIn)]
        if not given:
            raise UnsupportedError(f"`{name}`")
        if name == "embedding" and options["padding_idx"] is options["max_norm"] is None:
            return _Part(given[0].graph, arguments[1], {})[arguments[0]]
        if function is Tensor.where:
            arguments = _in_function_order(name, arguments)
        short = name[2:-2] if name.startswith("__") else name.removeprefix("special_")
        return _apply(given[0].graph, short, *arguments, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """All that shows of an autograd.Function that returns its argument: within one call,
        PyTorch asks whether that is a tensor, makes a node of its own graph, and asks again."""
        caller, nodes = sys._getframe(1), torch._C._autograd._get_sequence_nr()
        place = id(caller), caller.f_lasti
        if caller.f_globals is not globals() and self.graph.asked.setdefault(place, nodes) != nodes:
            self.graph.refuse_hidden_gradients()
        return type(self)

    def __getattr__(self, name: str) -> Callable[..., _Number]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name not in VOCABULARY:
            raise UnsupportedError(f"`{name}`")
        return lambda *arguments, **options: _apply(
            self.graph, name, *_in_function_order(name, (self, *arguments)), **options
        )

    def __bool__(self) -> NoReturn:
        raise UnsupportedError("`if`, `and`, `or` or `not` on a tensor: use `torch.where`, & and |")

    def __index__(self) -> NoReturn:
        raise UnsupportedError("a tensor as a Python number, as in `math` or the index of a list")

    __int__ = __float__ = __index__


def _operator(name: str, reflected: bool = False) -> Callable[..., _Number]:
    return lambda self, *other: _apply(
        self.graph, name, *((*other, self) if reflected else (self, *other))
    )


for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "matmul"):
    setattr(_StandIn, f"__{_name}__", _operator(_name))
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    setattr(_StandIn, f"__{_name}__", _operator(_name))
    setattr(_StandIn, f"__r{_name}__", _operator(_name, reflected=True))


class _Number(_StandIn):
    """For a tensor without axes."""

    shape = torch.Size()
    ndim = 0

    def __init__(self, term: Term) -> None:
        self.term, self.graph, self.dtype = term, term.graph, term.dtype


class _Part(_StandIn):
    """For a captured tensor of which only some axes have been indexed."""

    def __init__(self, graph: Graph, tensor: Tensor, chosen: dict[int, Term]) -> None:
        graph.asked.clear()
        self.graph, self._tensor, self._chosen = graph, tensor, chosen
        self._free = [axis for axis in range(tensor.dim()) if axis not in chosen]

    def __getitem__(self, index: Any) -> _StandIn:
        items: list[Any] = []
        given = index if isinstance(index, tuple) else (index,)
        for item in given:
            items += [slice(None)] * (len(self._free) - len(given) + 1) if item is ... else [item]
        if len(items) > len(self._free):
            raise IndexError(
                f"flex_attention: a captured tensor of shape {tuple(self._tensor.shape)} gets too "
                "many indices"
            )
        tensor, chosen = self._tensor, dict(self._chosen)
        for axis, item in zip(self._free, items, strict=False):
            if isinstance(item, slice):
                tensor = tensor[(*[slice(None)] * axis, item)]
            elif isinstance(term := _lift(self.graph, item), Term):
                chosen[axis] = term
            else:
                raise UnsupportedError(f"an index of type {type(item).__name__}")
        if len(chosen) < tensor.dim():
            return _Part(self.graph, tensor, chosen)
        return _Number(self.graph.look_up(tensor, [chosen[axis] for axis in sorted(chosen)]))

    def __iter__(self) -> Iterator[_StandIn]:
        return (self[index] for index in range(self._tensor.shape[self._free[0]]))


def trace(function: Callable[..., Any], shape: Sequence[int], dtype: torch.dtype) -> Traced:
    """`shape` is (B, H, Lq, Lk). `dtype` is that of the scores, or bool for a mask_mod."""
    graph = Graph(differentiates=dtype is not torch.bool and torch.is_grad_enabled())
    forms = {"batch": None, "head": None, "query": (1, 0, None), "key": (0, 1, None)}
    inputs = [
        Term(graph, graph.add(name), torch.int64, 0, max(size - 1, 0), linear=form)
        for (name, form), size in zip(forms.items(), shape, strict=True)
    ]
    if dtype is not torch.bool:
        inputs.insert(0, Term(graph, graph.add("score"), dtype))
    try:
        result = _lift(graph, function(*map(_Number, inputs)))
    except UnsupportedError:
        raise
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"something that fails on stand-ins ({error})") from error
    if not isinstance(result, Term):
        found = type(result).__name__
        raise TypeError(f"flex_attention: the function returns {found}, expected a tensor")
    return graph.finish(arithmetic.cast(result, dtype), wide=dtype is torch.float64)
