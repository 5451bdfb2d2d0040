"""The implementations that Regard is compared with. Each gets its fastest way to say a mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from regard._bench.workloads import Workload
from regard._torch.peers.runtimes import onnxruntime, openvino

Peer = Callable[[Workload, Tensor, Tensor, Tensor], Callable[[], Any]]


def pytorch(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    if work.additive_weights is not None:
        w = torch.from_numpy(work.additive_weights).to(q.dtype)
        return lambda: (torch.tanh(q[..., None, :] + k[..., None, :, :]) @ w).softmax(-1) @ v
    dense = work.needs_dense_mask
    return functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        q,
        k,
        v,
        attn_mask=torch.from_numpy(work.dense_mask()) if dense else None,
        dropout_p=work.dropout,
        is_causal=work.causal and not dense,
        enable_gqa=work.heads != work.kv_heads,
    )


def flex(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    if work.backward or work.additive_weights is not None:
        raise NotImplementedError("FlexAttention has no additive scores, and no backward on a CPU")
    lengths = torch.from_numpy(work.key_lengths)
    offset, window, padded = work.key_len - work.query_len, work.window, work.padded

    def visible(batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if padded:
            return key < lengths[batch]
        before = key <= query + offset
        return before & (key > query + offset - window) if window else before

    blocks = None
    if work.causal or padded:
        batch = work.batch if padded else None
        blocks = create_block_mask(visible, batch, None, work.query_len, work.key_len, device="cpu")
    torch.compiler.reset()  # After a few shapes the compiler would give up, and run eagerly.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(
        compiled, q, k, v, block_mask=blocks, enable_gqa=work.heads != work.kv_heads
    )


PEERS: dict[str, Peer] = {
    "pytorch": pytorch,
    "flex": flex,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
}
