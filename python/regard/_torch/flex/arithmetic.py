"""PyTorch's arithmetic on terms: its types, and integers that stay exact.

A program holds integers as floats. One past SMALL is then only approximate in float32, which still
serves a product, a bound, or a comparison with a small one. Any other use makes the program wide.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

import torch

from regard._torch.flex.graph import LARGEST, SMALL, Term, UnsupportedError


def _rank(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def common_type(*terms: Term, floating: bool = False) -> torch.dtype:
    typed = [x.dtype for x in terms if x.literal is None] or [torch.bool]
    dtype = functools.reduce(torch.promote_types, typed)
    rank = 2 if floating else max(_rank(x.dtype) for x in terms)
    if rank == _rank(dtype):
        return dtype
    return torch.get_default_dtype() if rank == 2 else torch.int64


def make(
    operation: str,
    dtype: torch.dtype,
    *operands: Term,
    bounds: tuple[int, int] = (0, 1),
    exact: bool = False,
    wide: bool = False,
) -> Term:
    """`exact` says that integer operands must be, and `wide` that it needs float64. Floats are
    rounded as their type would be."""
    graph = operands[0].graph
    largest = max((x.magnitude for x in operands if not x.is_float), default=0) if exact else 0
    if largest > LARGEST:
        raise UnsupportedError("integers that may pass 2**52")
    twice = any(x.rounded_twice for x in operands)
    wide |= dtype is torch.float64 or largest > SMALL or (twice and dtype.is_floating_point)
    node = graph.add(operation, *(x.node for x in operands), wide=wide)
    if dtype.is_floating_point and dtype is not torch.float64 and operation != "to_float32":
        node = graph.add("to_float32", node)
    elif dtype in (torch.int8, torch.uint8, torch.int16, torch.int32):
        _refuse_overflow(dtype, bounds)
    sizes = [x.magnitude for x in operands]
    twice |= (
        operation in ("add", "subtract", "multiply", "power")
        and min(sizes) > 0
        and max(sizes) > SMALL
    )
    return Term(graph, node, dtype, *bounds, rounded_twice=twice and max(map(abs, bounds)) > SMALL)


def _refuse_overflow(dtype: torch.dtype, bounds: tuple[int, int]) -> None:
    """PyTorch would wrap around. With int32 the bounds are too often just loose."""
    limits = torch.iinfo(dtype)
    if dtype is not torch.int32 and not limits.min <= bounds[0] <= bounds[1] <= limits.max:
        raise UnsupportedError(f"arithmetic that may overflow {dtype}")


def cast(x: Term, dtype: torch.dtype) -> Term:
    if x.literal is not None:
        return x.graph.number(x.literal, dtype)
    if dtype is x.dtype:
        return x
    if dtype is torch.bool:
        return not_(equal(x, x.graph.number(0)))
    if dtype.is_floating_point:
        if _rank(x.dtype) == 1:  # Adding 0 turns a product's -0 into the 0 that an integer is.
            return make("add", dtype, x, x.graph.number(0))
        if dtype is not torch.float64 and x.dtype is torch.float64:
            return make("to_float32", dtype, x)
        return Term(x.graph, x.node, dtype)
    if x.is_float:
        return Term(x.graph, truncate(x).node, dtype, -(2**31), 2**31)
    if dtype is not torch.int64:
        _refuse_overflow(dtype, (x.low, x.high))
    return replace(x, dtype=dtype)


def _alike(*terms: Term, floating: bool = False) -> list[Term]:
    dtype = common_type(*terms, floating=floating)
    return [cast(x, dtype) for x in terms]


def floating(operation: str, *terms: Term) -> Term:
    operands = _alike(*terms, floating=True)
    return make(operation, operands[0].dtype, *operands)


def _corners(function: Callable[[int, int], int], a: Term, b: Term) -> tuple[int, int]:
    if a.is_float:
        return 0, 1
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def _linear(x: Term) -> tuple[int, int, Term | None] | None:
    if x.is_float:
        return None
    return x.linear if x.graph.is_placed(x) else (0, 0, x)


def _sum(a: Term, b: Term, sign: int) -> Term:
    """query - key is an input of its own, on which programs run fastest. This finds it in sums."""
    a, b = _alike(a, b)
    if a.dtype is torch.bool:
        return maximum(a, b) if sign > 0 else _sum(cast(a, torch.int64), b, sign)
    name = "add" if sign > 0 else "subtract"
    bounds = _corners(lambda x, y: x + sign * y, a, b)
    cancels = min(a.low, sign * b.low, sign * b.high) < 0 and min(a.magnitude, b.magnitude) > 2**20
    total = make(name, a.dtype, a, b, bounds=bounds, exact=cancels)
    first, second = _linear(a), _linear(b)
    if first is None or second is None or not a.graph.is_placed(total):
        return total
    queries, keys = first[0] + sign * second[0], first[1] + sign * second[1]
    rest = first[2]
    if second[2] is not None:
        rest = _sum(rest or a.graph.number(0), second[2], sign)
    if queries == -keys and abs(queries) == 1 and total.magnitude <= SMALL // 2:
        graph = a.graph
        node = graph.add("distance")
        if rest is not None or queries < 0:
            start = graph.add("constant") if rest is None else rest.node
            node = graph.add("add" if queries > 0 else "subtract", start, node)
        total = replace(total, node=node)
    return replace(total, linear=(queries, keys, rest))


def add(a: Term, b: Term) -> Term:
    return _sum(a, b, 1)


def subtract(a: Term, b: Term) -> Term:
    return _sum(a, b, -1)


def negate(a: Term) -> Term:
    return multiply(a, a.graph.number(-1)) if a.is_float else subtract(a.graph.number(0), a)


def multiply(a: Term, b: Term) -> Term:
    same = a is b
    a, b = _alike(a, b)
    low, high = _corners(operator.mul, a, b)
    return make("multiply", a.dtype, a, b, bounds=(max(low, 0) if same else low, high))


def absolute(a: Term) -> Term:
    return make("abs", a.dtype, a, bounds=(max(a.low, -a.high, 0), a.magnitude))


def minimum(a: Term, b: Term) -> Term:
    a, b = _alike(a, b)
    return make("minimum", a.dtype, a, b, bounds=_corners(min, a, b))


def maximum(a: Term, b: Term) -> Term:
    a, b = _alike(a, b)
    return make("maximum", a.dtype, a, b, bounds=_corners(max, a, b))


def _compare(operation: str, a: Term, b: Term) -> Term:
    wide = common_type(a, b) is torch.float64
    a, b = _alike(a, b) if a.is_float or b.is_float else (a, b)
    if a.linear and b.linear:
        a, b = subtract(a, b), a.graph.number(0)
    return make(operation, torch.bool, a, b, exact=min(a.magnitude, b.magnitude) > SMALL, wide=wide)


less = functools.partial(_compare, "less")
less_equal = functools.partial(_compare, "less_equal")
equal = functools.partial(_compare, "equal")


def not_(a: Term) -> Term:
    return equal(a, a.graph.number(0))


def select(condition: Term, a: Term, b: Term) -> Term:
    a, b = _alike(a, b)
    return make("select", a.dtype, condition, a, b, bounds=(min(a.low, b.low), max(a.high, b.high)))


def floor(a: Term) -> Term:
    return make("floor", a.dtype, a) if a.is_float else a


def truncate(a: Term) -> Term:
    return select(less(a, a.graph.number(0)), negate(floor(negate(a))), floor(a))


def floor_divide(a: Term, b: Term) -> Term:
    a, b = _alike(a, b)
    if a.is_float:
        whole = floating("divide", subtract(a, remainder(a, b)), b)
        return floor(add(whole, a.graph.number(0.5)))
    if b.low <= 0 <= b.high:
        raise UnsupportedError("a division of integers whose divisor may be 0: `clamp` that")
    quotient = make("divide", torch.int64, a, b, exact=True)
    return make("floor", a.dtype, quotient, bounds=_corners(operator.floordiv, a, b))


def remainder(a: Term, b: Term) -> Term:
    """It has the sign of b."""
    a, b = _alike(a, b)
    if a.is_float:
        rest = make("fmod", a.dtype, a, b)
        return select(less(multiply(rest, b), a.graph.number(0)), add(rest, b), rest)
    whole = multiply(cast(floor_divide(a, b), torch.int64), b)
    return make("subtract", a.dtype, a, whole, bounds=(min(b.low + 1, 0), max(b.high - 1, 0)))


def bit_and(a: Term, b: Term) -> Term:
    a, b = _alike(a, b)
    if a.dtype is torch.bool:
        return multiply(a, b)
    if a.is_float:
        raise UnsupportedError(f"a bitwise operation on {a.dtype}")
    most = max(a.magnitude, b.magnitude)
    highs = [x.high for x in (a, b) if x.low >= 0]
    bounds = (0, min(highs)) if highs else (-2 * most, most)
    return make("bit_and", a.dtype, a, b, bounds=bounds, exact=True)


def bit_or(a: Term, b: Term, exclusive: bool = False) -> Term:
    a, b = _alike(a, b)
    if a.dtype is torch.bool:
        return not_(equal(a, b)) if exclusive else maximum(a, b)
    both = bit_and(a, b)
    result = add(subtract(a, both), subtract(b, both) if exclusive else b)
    top = 1 << max(a.magnitude, b.magnitude).bit_length()
    return replace(result, low=0 if min(a.low, b.low) >= 0 else -top, high=top - 1)


def power(a: Term, b: Term) -> Term:
    exponent = b.literal
    a, b = _alike(a, b)
    if exponent in (1, 2, 3, 4):
        half = a if exponent < 4 else multiply(a, a)
        return a if exponent == 1 else multiply(multiply(a, a) if exponent == 3 else half, half)
    if a.is_float:
        return floating("sqrt", a) if exponent == 0.5 else floating("power", a, b)
    if b.low < 0 or b.high > 64:
        raise UnsupportedError("a power of integers whose exponent may be negative or past 64")
    most = max(a.magnitude, 1) ** b.high
    return make("power", a.dtype, a, b, bounds=(min(a.low, 1) if a.low >= 0 else -most, most))
