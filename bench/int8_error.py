"""The error that each stored type of a KVCache gives on the keys and values of real models."""

import sys

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer

import regard
from regard._model.demo import demo_text

MODELS = sys.argv[1:] or ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
errors: dict[str, list[float]] = {}


def measured_attention(module, q, k, v, _mask, scaling=None, **_):
    """Notes |error| / |output| of this layer for each type, and goes on with the exact output."""
    exact = regard.attention(q, k, v, causal=True, scale=scaling)
    for dtype in ("int8", "bfloat16", "float16"):
        cache = regard.KVCache(layers=1, kv_heads=k.shape[1], head_dim=k.shape[3], dtype=dtype)
        sequence = cache.new_sequence()
        cache.append(sequence, k[0], v[0])
        out = cache.attend([sequence], q, causal=True, scale=scaling)
        errors.setdefault(dtype, []).append(float((out - exact).norm() / exact.norm()))
    return exact.transpose(1, 2), None


AttentionInterface.register("measured", measured_attention)
text = demo_text()
for name in MODELS:
    errors.clear()
    model = AutoModel.from_pretrained(name, attn_implementation="measured", dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]
    with torch.no_grad():
        model(ids)
    for dtype, layers in errors.items():
        print(
            f"{name}, {dtype}: mean {sum(layers) / len(layers):.2%}, worst layer {max(layers):.2%}"
        )
