"""PyTorch's `nn.MultiheadAttention`, with its attention on Regard's kernel."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from regard import _core
from regard._attention import attention_varlen
from regard._request import make_request, run
from regard._torch.calls import is_functional, is_transformed
from regard.torch._handing_on import count_handed_on, reason_to_hand_on
from regard.torch._modes import MODE_REASON, is_intercepted
from regard.torch._weighing import with_weights

_pytorch_forward = nn.MultiheadAttention.forward


def _project(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> list[Tensor]:
    if module.in_proj_weight is not None and query is key and key is value:
        return list(linear(query, module.in_proj_weight, module.in_proj_bias).chunk(3, -1))
    weights = (
        (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        if module.in_proj_weight is None
        else module.in_proj_weight.chunk(3)
    )
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    return [linear(*each) for each in zip((query, key, value), weights, biases, strict=True)]


def _is_sound(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
) -> bool:
    """Whether the shapes and types are those that PyTorch documents."""
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    if (query.shape[-1], key.shape[-1], value.shape[-1]) != (
        module.embed_dim,
        module.kdim,
        module.vdim,
    ):
        return False
    batched = query.dim() == 3
    axis = 1 if batched and module.batch_first else 0
    batch = query.shape[1 - axis] if batched else 1
    scores = query.shape[axis], key.shape[axis]
    return (
        (not batched or key.shape[1 - axis] == batch)
        and (padding is None or padding.shape == ((batch, scores[1]) if batched else scores[1:]))
        and (mask is None or mask.shape in (scores, (batch * module.num_heads, *scores)))
        and all(
            x is None or x.dtype is torch.bool or x.is_floating_point() for x in (padding, mask)
        )
    )


def _masks(
    padding: Tensor | None, mask: Tensor | None, heads: int, extra_keys: int
) -> dict[str, Tensor]:
    """As Regard's `mask` and `bias`: one of each where it can, so that neither is broadcast."""
    given = []
    if mask is not None:
        given.append(torch.unflatten(mask, 0, (-1, heads)) if mask.dim() == 3 else mask)
    if padding is not None:
        given.append(padding[..., None, None, :])
    options: dict[str, Tensor] = {}
    for each in given:
        x = pad(each, (0, extra_keys)) if extra_keys else each
        if x.dtype is torch.bool and "mask" not in options:
            options["mask"] = ~x  # In this module, True hides.
        elif x.dtype is torch.bool:
            options["bias"] = torch.where(x, -torch.inf, 0.0)
        else:
            options["bias"] = options["bias"] + x if "bias" in options else x
    return options


def _attend_nested(module: nn.MultiheadAttention, nested: Tensor) -> Tensor:
    """Self-attention over a batch whose padding `nn.TransformerEncoder` has taken out."""
    sequences = nested.unbind()
    lengths = [len(sequence) for sequence in sequences]
    offsets = [0, *itertools.accumulate(lengths)]
    x = torch.cat(sequences)
    q, k, v = (torch.unflatten(y, -1, (module.num_heads, -1)) for y in _project(module, x, x, x))
    out = attention_varlen(q, k, v, offsets, offsets).flatten(1)
    out = linear(out, module.out_proj.weight, module.out_proj.bias)
    return torch.nested.as_nested_tensor(list(torch.split(out, lengths)))


def _attend(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    length_first = query.dim() == 3 and not module.batch_first
    projected = _project(module, query, key, value)
    q, k, v = (x.transpose(0, 1) if length_first else x for x in projected)  # ([B,] L, E)
    keys = k.shape[-2]
    if module.bias_k is not None and module.bias_v is not None:
        k, v = (
            torch.cat([x, last[0].to(x.dtype).expand(*x.shape[:-2], 1, -1)], -2)
            for x, last in ((k, module.bias_k), (v, module.bias_v))
        )
    if module.add_zero_attn:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    # Only then does PyTorch trust the hint over the mask.
    causal = causal and padding is None and not need_weights
    options = _masks(padding, None if causal else mask, module.num_heads, k.shape[-2] - keys)
    q, k, v = (
        torch.unflatten(x, -1, (module.num_heads, module.head_dim)).transpose(-2, -3)
        for x in (q, k, v)
    )
    dropout = module.dropout if module.training else 0.0
    request = make_request(
        "MultiheadAttention",
        {"q": q, "k": k, "v": v},
        {},
        causal=causal,
        query_offset=0,
        dropout=dropout,
        **options,
    )
    request.heads_inner = True
    out, weights = run(request), None
    if need_weights:
        out, weights = with_weights(out, q, k, v, options)
    out = out.transpose(-2, -3).flatten(-2)
    return linear(
        out.transpose(0, 1) if length_first else out, module.out_proj.weight, module.out_proj.bias
    ), weights


def _gives_weights(module: nn.MultiheadAttention, query: Tensor) -> bool:
    """With dropout PyTorch returns the weights that it has cleared, which Regard never forms."""
    return (
        query.is_cpu
        and not (query.is_nested or (module.training and module.dropout))
        and not (torch.compiler.is_compiling() or is_functional() or is_transformed())
    )


def forward(
    self: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """As PyTorch's."""
    masks = key_padding_mask, attn_mask
    if need_weights and not _gives_weights(self, query):
        reason: str | None = "need_weights=True"
    elif self.head_dim > _core.max_head_dim:
        reason = "rank or head size out of range"
    elif query.is_nested and query.is_cpu and query.layout is torch.strided:
        plain = self.bias_k is None and not (self.add_zero_attn or self.training or is_causal)
        if plain and query is key is value and masks[0] is masks[1] is None:
            return _attend_nested(self, query), None
        reason = "nested or sparse tensor"
    else:
        reason = (
            MODE_REASON
            if is_intercepted()
            else reason_to_hand_on((query, key, value, *masks), self.head_dim)
        )
        if reason is None and (
            not _is_sound(self, query, key, value, *masks) or (is_causal and attn_mask is None)
        ):
            reason = "unusual arguments"  # So that the error is PyTorch's own.
    if reason is None:
        out, weights = _attend(self, query, key, value, *masks, bool(is_causal), need_weights)
        return out, weights.mean(-3) if weights is not None and average_attn_weights else weights
    result = _pytorch_forward(
        self,
        query,
        key,
        value,
        key_padding_mask,
        need_weights,
        attn_mask,
        average_attn_weights,
        is_causal,
    )
    count_handed_on(reason)
    return result


def _do_nothing(*_: Any) -> None:
    pass


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with the same arguments and the same `state_dict`.

    The weights take a second pass and quadratic memory, so pass `need_weights=False` if you can.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            add_bias_kv,
            add_zero_attn,
            kdim,
            vdim,
            batch_first,
            device,
            dtype,
        )
        # Without a hook, `nn.TransformerEncoderLayer` would use the weights and never call this.
        self.register_forward_pre_hook(_do_nothing)

    forward = forward
