"""Modes and tensors with their own `__torch_function__` get the calls that they would anyway."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch.overrides import _get_current_function_mode_stack

MODE_REASON = "a TorchFunctionMode"
patch_lock = threading.RLock()


def is_intercepted() -> bool:
    """PyTorch's own modes, as for a default device or for tracing, leave attention alone."""
    return _is_torch_function_mode_enabled() and any(
        not type(mode).__module__.startswith("torch.")
        for mode in _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    )


def intercepts(tensor: Tensor) -> bool:
    own = getattr(type(tensor).__torch_function__, "__module__", None) or "torch"
    return own.partition(".")[0] != "torch"


def offer(*arguments: Any, **options: Any) -> Tensor:
    """Calls PyTorch's attention. A mode may know it by its place, where `patch` puts ours."""
    functional, own = torch.nn.functional, torch._C._nn.scaled_dot_product_attention
    if torch.compiler.is_compiling() or functional.scaled_dot_product_attention is own:
        return own(*arguments, **options)
    with patch_lock:
        patched = functional.scaled_dot_product_attention
        functional.scaled_dot_product_attention = own
        try:
            return own(*arguments, **options)
        finally:
            functional.scaled_dot_product_attention = patched
