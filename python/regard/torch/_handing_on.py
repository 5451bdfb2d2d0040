"""Which calls go to PyTorch's own kernels, and the count of them."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from regard._torch.calls import call_counts


def _has_own_kernels(tensor: Tensor) -> bool:
    """Such as a distributed or quantised tensor, which knows PyTorch's operators and not ours."""
    own = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own and not isinstance(tensor, (FakeTensor, FunctionalTensor))


def reason_to_hand_on(tensors: Iterable[Tensor | None]) -> str | None:
    """Why Regard's kernel cannot take a call on these tensors, if it cannot."""
    eager = not torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if not tensor.is_cpu:
            return f"device {tensor.device.type}"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "nested or sparse tensor"
        if eager and type(tensor) is not Tensor and _has_own_kernels(tensor):
            return f"tensor subclass {type(tensor).__name__}"
    if not eager:
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode derivatives"
    if not torch._C._get_flash_sdp_enabled() and not torch._C._get_mem_efficient_sdp_enabled():
        return "sdpa_kernel allows no fused kernel"  # As for a second derivative.
    return None


def count_handed_on(reason: str) -> None:
    if not torch.compiler.is_compiling():  # A compiled graph would be specialised to the count.
        call_counts[f"pytorch: {reason}"] += 1
