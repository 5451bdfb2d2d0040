"""The linear attention of hybrid models, such as Qwen3-Next.

Their layers call functions of their own module, which Transformers gives no way to choose. So those
are wrapped, and a layer on the back end marks its calls with a keyword that it passes on.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from regard._delta_rule import gated_delta_rule
from regard._torch.calls import is_functional
from regard.torch._handing_on import count_handed_on, reason_to_hand_on

_FUNCTIONS = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_MARK = "on_regard"


def _reason(
    query: Tensor, key: Tensor, value: Tensor, g: Any, beta: Any, offsets: Any
) -> str | None:
    if offsets is not None:  # Their own code knows whether their convolution keeps those apart.
        return "packed sequences in a hybrid model"
    if not query.is_cpu:
        return f"device {query.device.type}"
    if is_functional():
        return "torch.func or forward-mode derivatives"
    if any(x is None or x.shape != value.shape[:3] for x in (g, beta)):
        return "unusual arguments"
    return reason_to_hand_on((query, key, value, g, beta))


def _wrap(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def delta_rule(*arguments: Any, **options: Any) -> Any:
        if not options.pop(_MARK, False):
            return own(*arguments, **options)
        g: Any = options.get("g")
        beta: Any = options.get("beta")
        given: Any = (*arguments, g, beta, options.get("cu_seqlens"))
        reason = _reason(*given) if len(arguments) == 3 else "unusual arguments"
        if reason is not None:
            count_handed_on(reason)
            return own(*arguments, **options)
        query, key, value = arguments
        dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
        out, state = gated_delta_rule(
            query.to(dtype),
            key.to(dtype),
            value.to(dtype),
            g,
            beta,
            initial_state=options.get("initial_state"),
            normalize=options.get("use_qk_l2norm_in_kernel", False),
        )
        return out.to(query.dtype), state if options.get("output_final_state") else None

    vars(delta_rule)[_MARK] = True
    return delta_rule


class _Marker:
    def __init__(self, config: Any) -> None:
        self.config = config

    def __call__(self, _layer: Module, arguments: Any, options: dict[str, Any]) -> Any:
        if self.config._attn_implementation != "regard":
            return None
        return arguments, {**options, _MARK: True}


@functools.cache
def _wraps_functions_of(method: Callable[..., Any]) -> bool:
    """Whether a layer's `forward` calls them. They are wrapped if so."""
    forward = inspect.unwrap(method)
    if not inspect.isfunction(forward) or not forward.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return False
    space = forward.__globals__
    names = [name for name in _FUNCTIONS if name in forward.__code__.co_names and name in space]
    for name in names:
        if not hasattr(space[name], _MARK):
            space[name] = _wrap(space[name])
    return bool(names)


def adopt_linear_attention(layer: Module, config: Any) -> None:
    marked = any(isinstance(hook, _Marker) for hook in layer._forward_pre_hooks.values())
    if not marked and _wraps_functions_of(type(layer).forward):
        layer.register_forward_pre_hook(_Marker(config), with_kwargs=True)
