"""Torch tensors as a `Kind`. Imported only once the caller has imported torch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from regard import _arrays, _core
from regard._kinds import DTYPE_NUMBERS, refuse_dtype, refuse_rank

if TYPE_CHECKING:
    from regard._core import Description

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _core.dtype_names]
NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}
_CPU = torch.device("cpu")


def _address_of(function: str) -> int:
    """Found at run time among the libraries that torch has loaded, so the build needs no torch."""
    try:
        found = getattr(ctypes.CDLL(torch._C.__file__), function)
    except AttributeError:
        raise RuntimeError(
            f"torch is version {torch.__version__}, expected 2.10 or later"
        ) from None
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def register(plain: type) -> None:
    """Where this succeeds, CPU tensors of that very type are read without `describe`."""
    getters = (_address_of(f"aoti_torch_get_storage_{part}") for part in ("size", "offset"))
    _core.register_tensor_type(plain, *getters)


register(torch.Tensor)


def adopt(function: str, name: str, value: Any, like: Any = None) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if like is not None and like.is_cuda:
        return adopt(function, name, value).to(like.device)
    if torch.compiler.is_compiling():
        return torch.as_tensor(np.asarray(value))
    array = _arrays.adopt(function, name, value)
    dtype = DTYPE_NUMBERS.get(array.dtype.name)
    if dtype is None:
        refuse_dtype(function, name, array.dtype)
    # A copy, because torch takes neither read-only memory nor negative strides; nor ml_dtypes.
    copy = array.astype(_arrays.numpy_type(dtype), order="C")
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(DTYPES[dtype])


def describe(function: str, name: str, array: torch.Tensor) -> Description:
    if not array.is_cpu:
        raise ValueError(f"{function}: {name} is on the device {array.device}, expected the CPU")
    return describe_on(_core.host_device, function, name, array)


def describe_on(device: int, function: str, name: str, array: torch.Tensor) -> Description:
    if array.layout is not torch.strided or array.is_nested:
        raise TypeError(f"{function}: {name} is sparse or nested, expected a plain tensor")
    dtype = NUMBERS.get(array.dtype)
    if dtype is None:
        refuse_dtype(function, name, array.dtype)
    if array.is_neg():
        array = array.resolve_neg()
    strides = array.stride()
    if len(strides) > _core.max_rank:
        refuse_rank(function, name, len(strides))
    last = array.storage_offset() + sum(
        (n - 1) * x for n, x in zip(array.shape, strides, strict=True)
    )
    if array.numel() and (last + 1) * array.itemsize > array.untyped_storage().nbytes():
        raise ValueError(f"{function}: {name} reaches past its storage, which has been resized")
    return array.data_ptr(), dtype, array.shape, strides, device, array


def empty(shape: Sequence[int], dtype: int) -> torch.Tensor:
    sizes: Any = shape or [()]  # Separate sizes are parsed faster than a tuple.
    tensor = torch.empty(*sizes, dtype=DTYPES[dtype], device=_CPU)
    # A fault for each small page can take as long as a short call's work.
    if tensor.nbytes >= 2 << 20:
        _core.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def fit(gradient: torch.Tensor, array: torch.Tensor) -> torch.Tensor:
    return gradient.sum_to_size(array.shape).to(array.dtype)


def executor() -> _core.Executor:
    return executor_of(torch.get_num_threads())


@functools.cache
def executor_of(threads: int) -> _core.Executor:
    return _core.TorchExecutor(_address_of("torch_parallel_for"), threads)


def autocast_type(tensor: torch.Tensor) -> torch.dtype:
    """As for PyTorch's own attention, autocast takes every floating type but float64."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if (
        tensor.is_floating_point()
        and tensor.dtype != torch.float64
        and torch.is_autocast_enabled(device)
    ):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    dtype = autocast_type(tensor)
    return tensor if dtype is tensor.dtype else tensor.to(dtype)
