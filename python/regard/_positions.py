"""Position encodings."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._kinds import Array, ArrayLike
from regard._library import rotate
from regard._request import kind_of
from regard._scalars import flag, integer, number, refuse_type

_LARGEST = 2**31 - 1


def rope(
    x: Array,
    positions: int | ArrayLike,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    dims: int | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
) -> Array:
    """Rotary positions: rotates pair i of each row by position · base^(-2i / dims).

    Args:
        x: (..., L, D), queries or keys.
        positions: (L,), or with an axis for each of x's but the last, such as (B, 1, L).
        base: Sets the frequencies.
        interleaved: Pair channels (2i, 2i + 1), and not (i, i + dims / 2).
        dims: How many leading channels rotate. The default is twice the tables' width, or else all.
        cos: Your own table, (positions, dims / 2), in place of `base`. `positions` picks its rows.
        sin: The table that goes with `cos`.
    """
    kind = kind_of("rope", {"x": x})
    if positions is None:
        refuse_type("rope", "positions", positions, "an array")
    arrays: list[Any] = [
        None if value is None else kind.adopt("rope", name, value, x)
        for name, value in (("positions", positions), ("cos", cos), ("sin", sin))
    ]
    scalars = (
        number("rope", "base", base),
        flag("rope", "interleaved", interleaved),
        None if dims is None else integer("rope", "dims", dims),
        False,
    )
    if isinstance(x, np.ndarray):
        out = rotate(kind, x, arrays[0], arrays[1], arrays[2], *scalars)
    else:
        from regard._torch import rope as on_tensors

        out = on_tensors.run(x, *arrays, *scalars)
    return cast(Array, out)


def alibi_slopes(heads: int) -> NDArray[np.float32]:
    """ALiBi's slopes, (heads,), for the option `alibi_slopes`."""
    out = np.empty(integer("alibi_slopes", "heads", heads, 0, _LARGEST), np.float32)
    _core.alibi_slopes(_arrays.describe("alibi_slopes", "out", out))
    return out


def sinusoidal(length: int, width: int) -> NDArray[np.float32]:
    """The table (length, width) to add to embeddings.

    Columns 2i and 2i + 1 are the sine and the cosine of position · 10000^(-2i / width).
    """
    sizes = (("length", length), ("width", width))
    out = np.empty(
        [integer("sinusoidal", name, size, 0, _LARGEST) for name, size in sizes], np.float32
    )
    _core.sinusoidal(_arrays.describe("sinusoidal", "out", out))
    return out
