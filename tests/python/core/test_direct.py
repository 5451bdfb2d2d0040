"""Plain calls on tensors take a shorter way to the kernel, which must change nothing."""

import pytest
import torch

import regard
import regard.torch
from helpers import normal
from regard import _request
from regard._torch import direct


@pytest.mark.parametrize("causal", [False, True])
def test_it_is_taken_and_gives_the_general_ways_bits(monkeypatch, calls, causal):
    q, k, v = normal(2, 3, 4, 16).transpose(1, 2), normal(1, 2, 9, 16), normal(2, 2, 9, 5)
    general, _ = regard.attention(q, k, v, causal=causal, scale=0.3, return_lse=True)
    top_left = regard.attention(q[:, :, :1], k, v, causal=causal, query_offset=0)
    monkeypatch.delattr(_request, "forward")
    out = regard.attention(q, k, v, causal=causal, scale=0.3)
    assert torch.equal(out, general)
    assert out.is_contiguous()
    sdpa = regard.torch.scaled_dot_product_attention
    assert torch.equal(sdpa(q[:, :, :1], k, v, is_causal=causal, enable_gqa=True), top_left)
    assert calls() == {"regard": 4}


def test_unusual_tensors_go_the_general_way():
    x = normal(1, 2, 3, 4)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    for unusual in (
        negated,
        x.to("meta"),
        x.to_sparse(),
        x.to(torch.float8_e5m2),
        x.int(),
        x.clone().requires_grad_(),
    ):
        assert direct.attend(x, x, unusual, {}) is None
        assert direct.attend(x, x, x, {"bias": unusual}) is None
    assert torch.equal(regard.attention(x, x, negated), regard.attention(x, x, -x))


def test_the_cache_has_one_too(monkeypatch):
    cache = regard.KVCache(2, 2, 16, value_dim=5)
    ids = [cache.new_sequence(), cache.new_sequence()]
    for sequence in ids:
        cache.append(sequence, normal(2, 9 + sequence, 16), normal(2, 9 + sequence, 5), layer=1)
    q = normal(2, 4, 3, 16)
    general, _ = cache.attend(ids, q, 1, causal=True, scale=0.3, return_lse=True)
    with pytest.raises(NotImplementedError, match="no gradients"):
        cache.attend(ids, q.clone().requires_grad_(), 1)
    with pytest.raises(TypeError, match="an entry of sequences"):
        cache.attend([0, True], q, 1)
    monkeypatch.delattr("regard._cache.make_request")
    assert torch.equal(cache.attend(ids, q, 1, causal=True, scale=0.3), general)
    with pytest.raises(ValueError, match="sequence is 7, which is unknown"):
        cache.attend([0, 7], q, 1)
