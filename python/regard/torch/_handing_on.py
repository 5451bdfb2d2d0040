"""Which calls go to PyTorch's own kernels, and the count of them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from regard._torch import gpu
from regard._torch.calls import call_counts, transforms


def _has_own_kernels(tensor: Tensor) -> bool:
    """Such as a distributed or quantised tensor, which knows PyTorch's operators and not ours."""
    own = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own and not isinstance(tensor, (FakeTensor, FunctionalTensor))


def _reason_on_gpu(tensors: Sequence[Tensor | None], head_size: int | None) -> str | None:
    given = [x for x in tensors if x is not None]
    q, inputs = given[0], given[:3]
    if any(x.device != q.device or x.dtype is torch.float64 for x in given):
        return "another device or float64 beside a GPU's tensors"
    if head_size is not None:
        return gpu.why_not(q, head_size)
    if any(not 2 <= x.dim() <= 4 or x.stride(-1) != 1 for x in inputs):
        return "rank or last stride out of range on a GPU"
    return gpu.why_not(q, max(x.shape[-1] for x in inputs))


def reason_to_hand_on(tensors: Sequence[Tensor | None], head_size: int | None = None) -> str | None:
    """Why Regard's kernel cannot take a call on these tensors, if it cannot. The first three are q,
    k and v, or with `head_size` what those will be projected from."""
    eager = not torch.compiler.is_compiling()
    on_gpu = tensors[0] is not None and gpu.holds(tensors[0])
    if on_gpu and not gpu.is_chosen():
        return "device cuda"
    for tensor in tensors:
        if tensor is None:
            continue
        if not (on_gpu or tensor.is_cpu):
            return f"device {tensor.device.type}"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "nested or sparse tensor"
        if eager and type(tensor) is not Tensor and _has_own_kernels(tensor):
            return f"tensor subclass {type(tensor).__name__}"
    if on_gpu and (reason := _reason_on_gpu(tensors, head_size)):
        return reason
    if not eager:
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        running = [name for name in transforms() if name != "Vmap"]
        if on_gpu or len(running) > 2 or running == ["Jvp", "Jvp"] or "Functionalize" in running:
            return "torch.func or forward-mode derivatives"
    if not torch._C._get_flash_sdp_enabled() and not torch._C._get_mem_efficient_sdp_enabled():
        return "sdpa_kernel allows no fused kernel"  # As for a third derivative.
    return None


def count_handed_on(reason: str) -> None:
    if not torch.compiler.is_compiling():  # A compiled graph would be specialised to the count.
        call_counts[f"pytorch: {reason}"] += 1
