"""NumPy arrays as a `Kind`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from regard import _core
from regard._kinds import DTYPE_NUMBERS, refuse_dtype, refuse_rank
from regard._scalars import refuse_type

if TYPE_CHECKING:
    from regard._core import Description

_NUMBERS = {np.dtype(name): at for name, at in DTYPE_NUMBERS.items() if name != "bfloat16"}


@functools.cache
def numpy_type(dtype: int) -> np.dtype[Any]:
    name = _core.dtype_names[dtype]
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes longer than all else that a command imports.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def adopt(function: str, name: str, value: Any, like: Any = None) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.asanyarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{function}: {name} cannot be read as an array: {error}") from None
    return array


def describe(function: str, name: str, array: NDArray[Any]) -> Description:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        refuse_type(function, name, array, "a plain array; hide keys with the option `mask`")
    if array.ndim > _core.max_rank:
        refuse_rank(function, name, array.ndim)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    dtype = _NUMBERS.get(native)
    if dtype is None:
        if native.name != "bfloat16":
            refuse_dtype(function, name, array.dtype)
        dtype = _NUMBERS[native] = DTYPE_NUMBERS["bfloat16"]
    size = array.itemsize
    # The only arrays that are copied: those of foreign byte order, and fields of packed records.
    if not array.dtype.isnative or any(stride % size for stride in array.strides):
        array = array.astype(native, order="C")
    strides = tuple(stride // size for stride in array.strides)
    return array.ctypes.data, dtype, array.shape, strides, _core.host_device, array


def views(**arrays: NDArray[Any] | None) -> _core.Views:
    """For arrays of our own making."""
    return _core.Views(describe, "regard", arrays)


def empty(shape: Sequence[int], dtype: int) -> NDArray[Any]:
    return np.empty(shape, numpy_type(dtype))


def fit(gradient: NDArray[Any], array: NDArray[Any]) -> NDArray[Any]:
    if gradient.shape != array.shape:
        sizes = (1,) * (gradient.ndim - array.ndim) + array.shape
        axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        gradient = gradient.sum(axes, np.float64).reshape(array.shape)
    return gradient.astype(array.dtype, copy=False)


def executor() -> _core.Executor:
    return _core.default_executor()
