"""Latent attention, as in DeepSeek's models, without expanding the cache.

A head's key is [Wk·c, r] and its value Wv·c, where all heads share the latent row c and the rotary
part r. So q·k = (Wkᵀ·q)·c + q·r, and the output is Wv times the weighted sum of the rows c.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.modules import module as hooks
from torch.utils._pytree import tree_map_only

from regard._torch.calls import is_functional, is_transformed


class Latent:
    """Rows (B, 1, L, rank) and their rotary parts, with the layer that would expand them."""

    def __init__(
        self, layer: Any, expand: Callable[..., Any], rows: Tensor, rotary: Tensor
    ) -> None:
        self.rows, self._rotary = rows, rotary
        self._expand = functools.partial(expand, layer, rows, rotary)
        self.expanded: tuple[Tensor, Tensor] | None = None
        plain, values = layer.qk_nope_head_dim, layer.v_head_dim
        weights = layer.kv_b_proj.weight.unflatten(0, (-1, plain + values))
        self._keys: Tensor = weights[:, :plain]  # (H, size, rank)
        self._values: Tensor = weights[:, plain:]

    def shape_of(self, side: int) -> tuple[int, ...]:
        heads, plain, _ = self._keys.shape
        width = self._values.shape[1] if side else plain + self._rotary.shape[3]
        return self.rows.shape[0], heads, self.rows.shape[2], width

    def expand(self) -> tuple[Tensor, Tensor]:
        if self.expanded is None:
            with torch.no_grad():
                self.expanded = self._expand()
        return self.expanded

    def pays(self, queries: int) -> bool:
        """Whether absorbing takes fewer multiply-adds than expanding."""
        keys, rank = self.rows.shape[2:]
        widths = self._keys.shape[1] + self._values.shape[1]
        return queries * keys * (2 * rank - widths) < (keys - queries) * rank * widths

    def absorb(self, query: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The queries for the latent rows, and the scores of the rotary parts as a bias."""
        plain, dtype = self._keys.shape[1], torch.promote_types(query.dtype, torch.float32)
        rotary = (query[..., plain:].to(dtype) * scale).flatten(1, 2)
        bias = torch.unflatten(rotary @ self._rotary[:, 0].to(dtype).mT, 1, query.shape[1:3])
        return torch.einsum("bhld,hdr->bhlr", query[..., :plain], self._keys).to(dtype), bias

    def project(self, out: Tensor) -> Tensor:
        """(B, L, H, rank) to (B, L, H, Dv)."""
        return torch.einsum("blhr,hdr->blhd", out.to(self._values.dtype), self._values).contiguous()


class Unexpanded(Tensor):
    """The keys (side 0) or the values (side 1). To compute with one is to expand both."""

    latent: Latent
    side: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, latent: Latent, side: int) -> Unexpanded:
        self = Tensor._make_wrapper_subclass(
            cls, latent.shape_of(side), dtype=latent.rows.dtype, device=latent.rows.device
        )
        self.latent, self.side = latent, side
        return self

    def dense(self) -> Tensor:
        return self.latent.expand()[self.side]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def latent_of(key: Tensor, value: Tensor) -> Latent | None:
    """If these are still as `expand_kv` gave them."""
    if not (isinstance(key, Unexpanded) and isinstance(value, Unexpanded)):
        return None
    untouched = key.latent is value.latent and key.latent.expanded is None
    return key.latent if untouched and (key.side, value.side) == (0, 1) else None


def _can_wait(layer: Any, arguments: tuple[Any, ...]) -> bool:
    """Only if all that the projection would do is to multiply by its weight."""
    projection = getattr(layer, "kv_b_proj", None)
    return (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and layer.config._attn_implementation == "regard"
        and not (is_functional() or is_transformed() or torch.is_autocast_enabled("cpu"))
        and len(arguments) == 2
        and all(type(x) is Tensor and x.is_cpu and x.dim() == 4 for x in arguments)
        and type(projection) is Linear
        and type(projection.weight) is torch.nn.Parameter
        and projection.bias is None
        and "forward" not in vars(projection)
        and not (projection._forward_hooks or projection._forward_pre_hooks)
        and not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
    )


def _follows_the_formula(layer: Any, expand: Callable[..., Any], arguments: Any) -> bool:
    """Tries the layer's own code on a few random rows."""
    random = torch.Generator().manual_seed(0)
    rows, rotary = (
        torch.randn(1, x.shape[1], 3, x.shape[3], generator=random, device="cpu").to(x.dtype)
        for x in arguments
    )
    try:
        projected = layer.kv_b_proj(rows[:, 0])
        heads = projected.unflatten(-1, (-1, layer.qk_nope_head_dim + layer.v_head_dim))
        plain, values = heads.transpose(1, 2).tensor_split([layer.qk_nope_head_dim], -1)
        keys = torch.cat([plain, rotary.expand(-1, plain.shape[1], -1, -1)], -1)
        found = expand(layer, rows, rotary)
        return rows.shape[1] == rotary.shape[1] == 1 and all(
            torch.equal(x, y) for x, y in zip(found, (keys, values), strict=True)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def adopt_latent_attention(layer: Module) -> None:
    kind: Any = type(layer)
    expand = getattr(kind, "expand_kv", None)
    if expand is None or hasattr(expand, "can_wait") or not hasattr(layer, "config"):
        return

    @functools.wraps(expand)
    def expand_kv(self: Any, *arguments: Any, **options: Any) -> Any:
        if options or not _can_wait(self, arguments):
            return expand(self, *arguments, **options)
        if "_is_latent" not in vars(self):
            self._is_latent = _follows_the_formula(self, expand, arguments)
        if not self._is_latent:
            return expand(self, *arguments)
        latent = Latent(self, expand, *arguments)
        return Unexpanded(latent, 0), Unexpanded(latent, 1)

    vars(expand_kv)["can_wait"] = True
    kind.expand_kv = expand_kv
