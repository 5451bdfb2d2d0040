"""The kernels as PyTorch custom operators, which autograd and the compiler understand.

They live in the namespace `torch.ops.regard`, which is private.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_unpack_dual: Any = forward_ad.unpack_dual


def needs_operator(
    function: str, tensors: Iterable[Tensor | None], for_gradients: bool = True
) -> bool:
    """Whether PyTorch has to see this call. If not, it can skip some 30 µs of dispatch."""
    if torch.compiler.is_compiling():
        return True
    recording = for_gradients and torch.is_grad_enabled()
    dual = forward_ad._current_level >= 0
    needed = False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or (recording and tensor.requires_grad):
            needed = True
        if dual and _unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{function}: Regard has no forward-mode derivatives")
    return (
        needed
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )


def refuse_gradient(function: str, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{function}: {name} requires a gradient, expected a constant: Regard has none for it"
        )


def refuse_gradients(function: str, tensors: Mapping[str, Tensor]) -> None:
    """For a function that is no operator."""
    if needs_operator(function, tensors.values()):
        for name, tensor in tensors.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                raise NotImplementedError(
                    f"{function}: {name} requires a gradient, expected a constant: the cache has "
                    "no gradients, so call it under torch.no_grad()"
                )
        if torch._C._get_tracing_state() is not None or torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"{function}: a cache cannot be traced, or transformed by torch.func"
            )


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "Regard has no second derivatives. For double backward, use PyTorch's attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )
