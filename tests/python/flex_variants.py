"""Kinds of attention as FlexAttention states them. bench/flex.py times them too."""

import math

import torch


def variants(batch, heads, length, dtype):
    """By name: a score_mod, a mask_mod, and the tensors that they learn."""
    random = torch.Generator().manual_seed(0)

    def learned(*shape):
        return torch.randn(shape, generator=random, dtype=dtype)

    slopes, table, buckets = (
        learned(heads).abs() / 8,
        learned(heads, 2 * length - 1),
        learned(32, heads),
    )
    gates, kerple = -learned(batch, heads, length).abs().cumsum(-1) / 50, learned(2, heads).abs()
    width = math.isqrt(length)
    squares = learned(heads, 13, 13)
    ids = (torch.rand(batch, length, generator=random) < 8 / length).cumsum(-1)
    prefixes = torch.tensor([length // (4 + each) for each in range(batch)])

    def causal(b, h, q, kv):
        return q >= kv

    def alibi(score, b, h, q, kv):
        return score + torch.exp2(-((h + 1) * 8.0 / heads)) * (kv - q)

    def bucketed(score, b, h, q, kv):
        distance = (kv - q).abs()
        far = 8 + (torch.log(distance.float().clamp(min=1) / 8) / math.log(16) * 8).long()
        bucket = torch.where(distance < 8, distance, far.clamp(max=15)) + (kv > q) * 16
        return score + buckets[bucket, h]

    def logarithmic(score, b, h, q, kv):
        return score - kerple[0, h] * torch.log1p(kerple[1, h] * (q - kv).abs())

    def neighbours(b, h, q, kv):
        return ((q // width - kv // width).abs() <= 6) & ((q % width - kv % width).abs() <= 6)

    def by_square(score, b, h, q, kv):
        down, across = (
            (q // width - kv // width).clamp(-6, 6),
            (q % width - kv % width).clamp(-6, 6),
        )
        return score + squares[h, down + 6, across + 6]

    return {
        "relative position": (lambda s, b, h, q, kv: s + (q - kv) / length, None, []),
        "ALiBi": (alibi, causal, []),
        "learned slopes": (lambda s, b, h, q, kv: s - slopes[h] * (q - kv).abs(), None, [slopes]),
        "a learned table": (
            lambda s, b, h, q, kv: s + table[h, q - kv + length - 1],
            causal,
            [table],
        ),
        "T5's buckets": (bucketed, None, [buckets]),
        "a learned logarithm": (logarithmic, causal, [kerple]),
        "forget gates": (
            lambda s, b, h, q, kv: s + gates[b, h, q] - gates[b, h, kv],
            causal,
            [gates],
        ),
        "softcap": (lambda s, b, h, q, kv: 20 * torch.tanh(s / 20), causal, []),
        "a prefix": (None, lambda b, h, q, kv: (q >= kv) | (kv < prefixes[b]), []),
        "documents": (None, lambda b, h, q, kv: (q >= kv) & (ids[b, q] == ids[b, kv]), []),
        "a window for each head": (
            None,
            lambda b, h, q, kv: (q >= kv) & (q - kv <= (h + 1) * length // (4 * heads)),
            [],
        ),
        "a 2-D neighbourhood": (None, neighbours, []),
        "a 2-D table": (by_square, neighbours, [squares]),
    }
