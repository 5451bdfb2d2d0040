"""The kernels as PyTorch custom operators, which autograd and the compiler understand.

They live in the namespace `torch.ops.regard`, which is private.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._C._functorch import get_interpreter_stack, is_gradtrackingtensor
from torch.autograd import forward_ad

call_counts: defaultdict[str, int] = defaultdict(int)
"""Forward calls on torch tensors, by where they ran."""

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_unpack_dual: Any = forward_ad.unpack_dual


def is_transformed() -> bool:
    """Whether a dispatch mode, torch.func or the tracer watches every call."""
    return bool(
        _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _get_tracing_state()
    )


def transforms() -> list[str]:
    """Those of torch.func that are running, such as "Grad", "Jvp" and "Vmap"."""
    return [each.key().name for each in get_interpreter_stack() or ()]


def is_functional() -> bool:
    """Whether torch.func or forward mode is at work, which an operator cannot serve."""
    if not torch.compiler.is_compiling() and _are_functorch_transforms_active():
        return "Functionalize" not in transforms()  # It takes operators, and no Function.
    return forward_ad._current_level >= 0


def needs_operator(
    function: str, tensors: Iterable[Tensor | None], for_gradients: bool = True
) -> bool:
    """Whether PyTorch has to see this call. If not, it can skip some 30 µs of dispatch."""
    if torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:  # The operator would drop the tangents.
            raise NotImplementedError(f"{function}: forward mode cannot be compiled")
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
            raise NotImplementedError(f"{function}: it has no forward-mode derivatives")
        if needed and tensor.requires_grad and is_gradtrackingtensor(tensor):
            raise NotImplementedError(
                f"{function}: torch.func cannot differentiate it, though torch.autograd.grad can"
            )
    return needed or is_transformed()


def refuse_gradient(
    function: str,
    name: str,
    tensor: Tensor | None,
    expected: str = "a constant: Regard has none for it",
    error: type[Exception] = NotImplementedError,
) -> None:
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise error(f"{function}: {name} requires a gradient, expected {expected}")


def refuse_gradients(function: str, tensors: Mapping[str, Tensor]) -> None:
    """For a function that is no operator."""
    if needs_operator(function, tensors.values()):
        expected = "a constant: the cache has no gradients, so call it under torch.no_grad()"
        for name, tensor in tensors.items():
            refuse_gradient(function, name, tensor, expected)
        if _get_tracing_state() is not None or _are_functorch_transforms_active():
            raise NotImplementedError(
                f"{function}: a cache cannot be traced, or transformed by torch.func"
            )


def second_derivative_refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"Regard has no second derivatives of {what}")

    return refuse
