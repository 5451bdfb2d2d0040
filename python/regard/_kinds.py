"""What NumPy arrays and torch tensors have in common."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from regard import _core

if TYPE_CHECKING:
    import torch

    from regard._core import Description

Array = TypeVar("Array", NDArray[Any], "torch.Tensor")
ArrayLike: TypeAlias = "NDArray[Any] | torch.Tensor | Sequence[Any]"

DTYPE_NUMBERS = {name: number for number, name in enumerate(_core.dtype_names)}


class Kind(Protocol):
    """The modules `_arrays` and `_torch.tensors`, and `_torch.gpu.Gpu`."""

    def adopt(self, function: str, name: str, value: Any, like: Any = None) -> Any:
        """An option's value as an array of this kind. One that it makes is on `like`'s device."""

    def describe(self, function: str, name: str, array: Any) -> Description:
        """Where an array lies in memory."""

    def empty(self, shape: Sequence[int], dtype: int) -> Any: ...

    def fit(self, gradient: Any, array: Any) -> Any:
        """A gradient in the shape and type of its array: summed over the axes that broadcast."""

    def executor(self) -> _core.Executor: ...


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def sum_dtype(dtype: int) -> int:
    """The type of log-sum-exps for inputs of type `dtype`."""
    return dtype if dtype == DTYPE_NUMBERS["float64"] else DTYPE_NUMBERS["float32"]


def refuse_rank(function: str, name: str, rank: int) -> NoReturn:
    raise ValueError(f"{function}: {name} has {rank} axes, expected at most {_core.max_rank}")


def refuse_dtype(function: str, name: str, dtype: object) -> NoReturn:
    known = ", ".join(_core.dtype_names)
    raise TypeError(f"{function}: {name} has type {dtype}, expected one that Regard reads: {known}")
