"""The functions and methods of PyTorch that a traced function may use, by their names."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from regard._torch.flex import arithmetic as a
from regard._torch.flex.graph import Term, UnsupportedError


def _plus(x: Term, value: float) -> Term:
    return a.add(x, x.graph.number(value))


def _below(x: Term, value: float) -> Term:
    return a.less(x, x.graph.number(value))


def _reciprocal(x: Term) -> Term:
    return a.floating("divide", x.graph.number(1), x)


def _sign(x: Term) -> Term:
    above = a.cast(a.less(x.graph.number(0), x), x.dtype)
    return a.subtract(above, a.cast(_below(x, 0), x.dtype))


def _divide(x: Term, other: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return a.floating("divide", x, other)
    if rounding_mode == "floor":
        return a.floor_divide(x, other)
    if x.is_float or other.is_float:
        return a.truncate(a.floating("divide", x, other))
    size = a.floor_divide(a.absolute(x), a.absolute(other))
    return a.select(_below(a.multiply(x, other), 0), a.negate(size), size)


def _fmod(x: Term, other: Term) -> Term:
    if x.is_float or other.is_float:
        return a.floating("fmod", x, other)
    return a.multiply(_sign(x), a.remainder(a.absolute(x), a.absolute(other)))


def _round(x: Term) -> Term:
    """Halves go to the even neighbour."""
    if not x.is_float:
        return x
    lower, half = a.floor(x), x.graph.number(0.5)
    rest, odd = a.subtract(x, lower), a.remainder(lower, x.graph.number(2))
    up = a.select(a.equal(rest, half), odd, a.less(half, rest))
    return _detach(a.add(lower, up))


def _detach(x: Term) -> Term:
    return a.make("copy", x.dtype, x) if x.is_float else x


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    """At a bound, x gets no gradient if that is a Python number, and half if it is a tensor."""
    if min is not None:
        fixed = x.is_float and min.literal is not None
        x = a.select(a.less_equal(x, min), min, x) if fixed else a.maximum(x, min)
    if max is not None:
        fixed = x.is_float and max.literal is not None
        x = a.select(a.less_equal(max, x), max, x) if fixed else a.minimum(x, max)
    return x


def _relu(x: Term, inplace: Any = None) -> Term:
    zero = x.graph.number(0)
    return a.select(a.less_equal(x, zero), zero, x) if x.is_float else a.maximum(x, zero)


def _sigmoid(x: Term) -> Term:
    return _reciprocal(_plus(a.floating("exp", a.negate(x)), 1))


def _softplus(x: Term, beta: Term | None = None, threshold: Term | None = None) -> Term:
    scaled = x if beta is None else a.multiply(x, beta)
    soft = a.floating("log1p", a.floating("exp", scaled))
    linear = a.less(threshold or x.graph.number(20), scaled)
    return a.select(linear, x, soft if beta is None else a.floating("divide", soft, beta))


def _sum(combine: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda x, other, alpha=None: combine(
        x, other if alpha is None else a.multiply(other, alpha)
    )


def _logical(combine: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda x, other: combine(a.cast(x, torch.bool), a.cast(other, torch.bool))


def _shifted(combine: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda x, other: combine(x, a.cast(a.power(x.graph.number(2), other), x.dtype))


def _to(x: Term, *targets: Any, dtype: torch.dtype | None = None, **_placement: Any) -> Term:
    for target in targets:
        if isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, Term) and target.literal is None:
            dtype = target.dtype
    return a.cast(x, dtype or x.dtype)


def _full(x: Term, fill_value: Term, dtype: torch.dtype | None = None, **_placement: Any) -> Term:
    return a.cast(fill_value, dtype or x.dtype)


def _new_full(x: Term, size: Any, fill_value: Term, **options: Any) -> Term:
    if isinstance(size, Term) or len(size):
        raise UnsupportedError("a new tensor with axes")
    return _full(x, fill_value, **options)


def _new(value: int) -> Callable[..., Term]:
    return lambda x, size, **options: _new_full(x, size, x.graph.number(value), **options)


def _like(value: int) -> Callable[..., Term]:
    return lambda x, **options: _full(x, x.graph.number(value), **options)


def _invert(x: Term) -> Term:
    return a.not_(x) if x.dtype is torch.bool else _plus(a.negate(x), -1)


_XOR = functools.partial(a.bit_or, exclusive=True)
_KERNELS = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "tanh",
    "sin",
    "cos",
    "erf",
)
_TYPES = ("float", "double", "half", "bfloat16", "long", "int", "bool")
_BY_NAMES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(a.floating, name) for name in _KERNELS},
    **{name: functools.partial(a.cast, dtype=getattr(torch, name)) for name in _TYPES},
    "add": _sum(a.add),
    "sub subtract": _sum(a.subtract),
    "mul multiply": a.multiply,
    "div divide true_divide truediv": _divide,
    "floor_divide floordiv": a.floor_divide,
    "remainder mod": a.remainder,
    "fmod": _fmod,
    "pow": a.power,
    "neg negative": a.negate,
    "pos positive clone contiguous squeeze": lambda x: x,
    "abs absolute": a.absolute,
    "sign sgn": _sign,
    "square": lambda x: a.multiply(x, x),
    "reciprocal": _reciprocal,
    "rsqrt": lambda x: _reciprocal(a.floating("sqrt", x)),
    "sigmoid expit": _sigmoid,
    "log_sigmoid": lambda x: a.negate(_softplus(a.negate(x))),
    "softplus": _softplus,
    "silu": lambda x, inplace=None: a.multiply(x, _sigmoid(x)),
    "relu": _relu,
    "minimum min": a.minimum,
    "maximum max": a.maximum,
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "floor": a.floor,
    "ceil": lambda x: a.negate(a.floor(a.negate(x))),
    "trunc": a.truncate,
    "round": _round,
    "lt less": a.less,
    "le less_equal": a.less_equal,
    "gt greater": lambda x, other: a.less(other, x),
    "ge greater_equal": lambda x, other: a.less_equal(other, x),
    "eq": a.equal,
    "ne not_equal": lambda x, other: a.not_(a.equal(x, other)),
    "and bitwise_and": a.bit_and,
    "or bitwise_or": a.bit_or,
    "xor bitwise_xor": _XOR,
    "invert bitwise_not": _invert,
    "lshift bitwise_left_shift": _shifted(a.multiply),
    "rshift bitwise_right_shift": _shifted(a.floor_divide),
    "logical_and": _logical(a.bit_and),
    "logical_or": _logical(a.bit_or),
    "logical_xor": _logical(_XOR),
    "logical_not": a.not_,
    "where": lambda condition, input, other: a.select(condition, input, other),
    "masked_fill": lambda x, mask, value: a.select(mask, a.cast(value, x.dtype), x),
    "to type type_as": _to,
    "detach": _detach,
    "new_zeros": _new(0),
    "new_ones": _new(1),
    "new_tensor": _full,
    "isnan": lambda x: a.not_(a.equal(x, x)),
    "new_full": _new_full,
    "zeros_like": _like(0),
    "ones_like": _like(1),
    "full_like": _full,
}
VOCABULARY = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
