"""CUDA tensors as a `Kind`. Calls go on PyTorch's current stream, and wait for nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from regard import _core
from regard._kinds import Kind
from regard._library import Request
from regard._torch import tensors as _tensors

if TYPE_CHECKING:
    from regard._core import Description

SEED_BIAS = 2**63
"""A tensor holds a seed less this, since it is signed."""

_LARGEST_HEAD = 256
_copies: Any = WeakTensorKeyDictionary()
"""Of a BlockMask's words, by device."""


def holds(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _stream_of(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _is_ampere_or_later(device: torch.device) -> bool:
    return bool(torch.cuda.get_device_capability(device)[0] >= 8)


def is_chosen() -> bool:
    """Whether the adapters are to run on Regard's GPU kernels."""
    return os.environ.get("REGARD_CUDA") == "1"


def why_not(q: Tensor, head_size: int) -> str | None:
    """What keeps the kernels from the call of an adapter, as far as its queries tell."""
    if _core.cuda_stream is None:
        return "Regard was built without CUDA"
    if not _is_ampere_or_later(q.device):
        return "a GPU older than sm_80"
    if _tensors.autocast_type(q) not in (torch.bfloat16, torch.float16):
        return "no 16-bit type on a GPU"
    if head_size > _LARGEST_HEAD or q.dim() > 4:
        return "rank or head size out of range"
    return None


class Gpu:
    adopt = staticmethod(_tensors.adopt)
    fit = staticmethod(_tensors.fit)

    def __init__(self, device: torch.device, seed: Tensor | None = None) -> None:
        self._device = device
        self._seed = seed

    def describe(self, function: str, name: str, array: Tensor) -> Description:
        if name == "blocks":
            return _tensors.describe(function, name, array)
        if array.device != self._device:
            raise ValueError(
                f"{function}: {name} is on the device {array.device}, expected {self._device}"
            )
        return _tensors.describe_on(self._device.index or 0, function, name, array)

    def empty(self, shape: Sequence[int], dtype: int) -> Tensor:
        return torch.empty(shape, dtype=_tensors.DTYPES[dtype], device=self._device)

    def executor(self) -> _core.Executor:
        if _core.cuda_stream is None:
            raise ValueError(
                f"Regard was built without CUDA, so it cannot run on {self._device}: "
                "install it with `pip install -C cmake.define.REGARD_BUILD_CUDA=ON`"
            )
        # Once this is freed, PyTorch gives its memory only to later work on the same stream.
        kept: list[Tensor] = []

        def scratch(size: int) -> int:
            kept.append(torch.empty(size, dtype=torch.uint8, device=self._device))
            return kept[-1].data_ptr()

        seed = 0 if self._seed is None else self._seed.data_ptr()
        return _core.cuda_stream(self._device.index or 0, _stream_of(self._device), scratch, seed)


def kind_for(tensor: Tensor) -> Kind:
    return Gpu(tensor.device) if holds(tensor) else _tensors


def place(request: Request) -> Kind:
    """Where the request runs. It readies a seed that is a tensor, and a BlockMask, for there."""
    arrays = request.arrays
    seed = arrays.pop("seed", None)
    if seed is not None and holds(seed):
        request.scalars["seed"] = SEED_BIAS  # The kernel adds the tensor.
    elif seed is not None:
        request.scalars["seed"], seed = int(seed) + SEED_BIAS, None
    if not holds(arrays["q"]):
        return _tensors
    device = arrays["q"].device
    if (words := arrays.get("blocks")) is not None:
        copies = _copies.setdefault(words, {})
        if device not in copies:
            copies[device] = words.to(device, copy=True)
        arrays["blocks_on_gpu"] = copies[device]
    return Gpu(device, seed)
