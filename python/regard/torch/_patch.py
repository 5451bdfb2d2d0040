"""Putting Regard in the place of PyTorch's own attention."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from regard.torch._flex import create_block_mask, flex_attention, lenient, pytorch_flex
from regard.torch._handing_on import reason_to_hand_on
from regard.torch._modes import patch_lock
from regard.torch._multihead import forward as multihead_forward
from regard.torch._sdpa import scaled_dot_product_attention

_pytorch_layer_forward = nn.TransformerEncoderLayer.forward


def _layer_forward(
    self: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """It lacks PyTorch's fast path for inference, which never calls `self_attn`."""
    if self.training or not (
        src.is_cpu or reason_to_hand_on([src], self.self_attn.head_dim) is None
    ):
        return _pytorch_layer_forward(self, src, src_mask, src_key_padding_mask, is_causal)

    def attend(x: Tensor) -> Tensor:
        return self._sa_block(x, src_mask, src_key_padding_mask, is_causal=is_causal)

    if self.norm_first:
        hidden = src + attend(self.norm1(src))
        return hidden + self._ff_block(self.norm2(hidden))
    hidden = self.norm1(src + attend(src))
    out: Tensor = self.norm2(hidden + self._ff_block(hidden))
    return out


def _replacements() -> list[tuple[Any, str, Any]]:
    from torch.nn.attention.bias import CausalBias  # It takes seconds.

    dispatch: Any = CausalBias.__dict__["__torch_function__"].__func__

    def dispatch_either(cls: type, function: Any, *arguments: Any, **options: Any) -> Any:
        """A CausalBias knows the function only by its place. Given PyTorch's own, by code that had
        imported it, the bias would pass for an ordinary mask of arbitrary numbers."""
        if function is torch._C._nn.scaled_dot_product_attention:
            function = torch.nn.functional.scaled_dot_product_attention
        return dispatch(cls, function, *arguments, **options)

    return [
        (torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention),
        (CausalBias, "__torch_function__", classmethod(dispatch_either)),
        (pytorch_flex(), "flex_attention", lenient(flex_attention)),
        (pytorch_flex(), "create_block_mask", lenient(create_block_mask)),
        (nn.MultiheadAttention, "forward", multihead_forward),
        (nn.TransformerEncoderLayer, "forward", _layer_forward),
    ]


_originals: list[tuple[Any, str, Any]] = []
_patches = 0


def _undo() -> None:
    global _patches
    with patch_lock:
        _patches -= 1
        while _patches == 0 and _originals:
            setattr(*_originals.pop())


def patch() -> AbstractContextManager[object]:
    """Makes PyTorch's own attention run on Regard: for good, or to the end of a `with` block.

    It reaches `torch.nn.functional.scaled_dot_product_attention`, `nn.MultiheadAttention`, the
    `nn.Transformer` modules, `flex_attention` and `create_block_mask`, in all threads. Code that
    has imported a function by name before this call keeps PyTorch's.
    """
    global _patches
    with patch_lock:
        if _patches == 0:
            for owner, name, replacement in _replacements():
                _originals.append((owner, name, vars(owner)[name]))
                setattr(owner, name, replacement)
        _patches += 1
    stack = ExitStack()
    stack.callback(_undo)
    return stack
