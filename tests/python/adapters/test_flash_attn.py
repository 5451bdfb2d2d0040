import pytest
import torch

import regard
from helpers import normal, plain_attention, script
from regard import flash_attn as flash
from regard.flash_attn import bert_padding


def leaf(*shape, seed):
    return normal(*shape, dtype=torch.float64, seed=seed).requires_grad_()


def plain(q, k, v, **options):
    """On (B, L, H, D)."""
    out, lse = plain_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    return out.transpose(1, 2), lse.masked_fill(lse == -torch.inf, torch.inf)


def assert_same_with_gradients(actual, expected, leaves):
    d_out = normal(*expected.shape, dtype=torch.float64)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, leaves, d_out)) for out in (actual, expected))
    )


SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.2}, {"causal": True, "scale": 0.2}),
    ({"window_size": (3, -1), "softcap": 2.0}, {"window": (3, None), "softcap": 2.0}),
    ({"window_size": (2, 4), "causal": True}, {"window": (2, 0)}),
    ({"window_size": (-1, 20)}, {}),  # As long as the keys, and so open.
    ({"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES}),
]


@pytest.mark.parametrize("queries", [5, 50])
@pytest.mark.parametrize(("theirs", "meaning"), OPTIONS)
def test_dense_functions(calls, queries, theirs, meaning):
    q, kv = leaf(2, queries, 4, 8, seed=0), leaf(2, 20, 2, 2, 8, seed=1)
    expected, expected_lse = plain(q, *kv.unbind(2), **meaning)
    out, lse, probabilities = flash.flash_attn_kvpacked_func(
        q, kv, return_attn_probs=True, **theirs
    )
    assert out.is_contiguous()
    assert not lse.requires_grad
    assert probabilities.numel() == 0
    torch.testing.assert_close(lse, expected_lse)
    assert_same_with_gradients(out, expected, [q, kv])
    assert calls() == {"regard": 1}


def test_packed_functions_through_the_padding_helpers():
    qkv = leaf(3, 9, 3, 4, 8, seed=0)
    kept = torch.arange(9) < torch.tensor([[9], [0], [4]])
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(qkv, kept.int())
    assert (offsets.tolist(), longest, lengths.tolist()) == ([0, 9, 9, 13], 9, [9, 0, 4])
    assert offsets.dtype == lengths.dtype == torch.int32
    out, lse, _ = flash.flash_attn_varlen_qkvpacked_func(
        tokens, offsets, longest, causal=True, return_attn_probs=True
    )
    again = flash.flash_attn_varlen_kvpacked_func(
        tokens[:, 0], tokens[:, 1:], offsets, offsets, 9, 9, causal=True
    )
    assert torch.equal(out, again)
    torch.testing.assert_close(lse, plain(*qkv.unbind(2), causal=True)[1].transpose(0, 1)[:, kept])
    expected = flash.flash_attn_qkvpacked_func(qkv, causal=True) * kept[..., None, None]
    assert_same_with_gradients(bert_padding.pad_input(out, indices, 3, 9), expected, [qkv])


def test_unpadding_with_unused_slots_and_concatenated_sequences():
    x = torch.arange(8).view(2, 4)
    used, unused = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]]), torch.tensor([[0, 0, 1, 0], [0] * 4])
    tokens, _, offsets, longest, lengths = bert_padding.unpad_input(x, used, unused)
    assert (tokens.tolist(), offsets.tolist(), longest, lengths.tolist()) == (
        [0, 1, 2, 4],
        [0, 3, 4],
        3,
        [2, 1],
    )
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (tokens.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dropout_follows_the_seed_in_16_bits(dtype):
    x = normal(1, 9, 2, 8, dtype=dtype)
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(flash.flash_attn_func(x, x, x, 0.5))
    assert outputs[0].dtype == dtype
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


LENGTHS = torch.tensor([13, 4], dtype=torch.int32)
TABLE = torch.tensor([[2, 5, 0], [4, 1, 3]], dtype=torch.int32)
LAYOUTS = {
    "rows": {},
    "left padding": {"cache_leftpad": torch.tensor([5, 0], dtype=torch.int32)},
    "chosen rows": {
        "cache_batch_idx": torch.tensor([2, 0], dtype=torch.int32),
        "cache_leftpad": torch.tensor([1, 2], dtype=torch.int32),
    },
    "pages": {"block_table": TABLE},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_with_kvcache(layout, causal, interleaved):
    options = LAYOUTS[layout]
    q, (k, v) = normal(2, 4, 4, 32), normal(2, 2, 4, 2, 32)
    caches = normal(2, 6, 8, 2, 32) if layout == "pages" else normal(2, 3, 24, 2, 32)
    rows = options.get("cache_batch_idx", torch.arange(2))

    def by_sequence():
        return caches[:, TABLE].flatten(2, 3) if layout == "pages" else caches[:, rows]

    expected_caches = by_sequence()
    angles, slopes = normal(24, 8), normal(2, 4).abs()
    out, lse = flash.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        angles.cos(),
        angles.sin(),
        LENGTHS,
        causal=causal,
        rotary_interleaved=interleaved,
        alibi_slopes=slopes,
        return_softmax_lse=True,
        **options,
    )
    assert LENGTHS.tolist() == [13, 4]

    def turned(x, positions):
        return regard.rope(
            x, positions[:, None], cos=angles.cos(), sin=angles.sin(), interleaved=interleaved
        )

    for index, length in enumerate(LENGTHS.tolist()):
        positions = length + torch.arange(4)
        expected_caches[:, index, positions] = torch.stack([turned(k[index], positions), v[index]])
        first = options.get("cache_leftpad", [0, 0])[index]
        query = turned(q[index], positions if causal else positions[:1])
        expected = plain(
            query[None],
            *expected_caches[:, index, None, first : length + 4],
            causal=causal,
            alibi_slopes=slopes[index],
        )
        torch.testing.assert_close((out[index, None], lse[index, None]), expected)
    assert torch.equal(by_sequence(), expected_caches)


def test_reading_a_cache_whole_and_packed_queries_over_pages():
    q, (k, v) = normal(2, 3, 4, 16), normal(2, 6, 8, 2, 16)
    rows = [x[TABLE].flatten(1, 2) for x in (k, v)]
    whole = flash.flash_attn_with_kvcache(q, k, v, block_table=TABLE)
    assert torch.equal(whole, flash.flash_attn_func(q, *rows))
    packed = flash.flash_attn_varlen_func(
        q.flatten(0, 1),
        k,
        v,
        torch.tensor([0, 3, 6]),
        torch.tensor([0, 7, 14]),
        3,
        7,
        causal=True,
        block_table=TABLE,
    )
    assert torch.equal(
        packed.view_as(q), flash.flash_attn_with_kvcache(q, *rows, cache_seqlens=7, causal=True)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 23}, r"cache_seqlens is \[23, 23\], expected 0 to 22"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"block_table": TABLE + 1}, r"table\[0, 1\] is 6"),
        ({"block_table": -TABLE}, r"table\[0, 0\] is -2"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"v": torch.ones(2, 2, 1, 16)}, "v is torch.float32"),
        ({"cache_leftpad": LENGTHS}, "expected it alone"),
        ({"v_cache": torch.zeros(1, 8, 2, 16), "block_table": None}, "v_cache has shape"),
        ({"v": torch.ones(2, 2, 2, 16, device="meta")}, "v is on the device meta"),
    ],
)
def test_a_refused_call_writes_nothing(changes, message):
    caches, new = torch.zeros(2, 6, 8, 2, 16), torch.ones(2, 2, 2, 16)
    call = {"k": new, "v": new, "cache_seqlens": LENGTHS, "block_table": TABLE} | changes
    with pytest.raises(ValueError, match=message):
        flash.flash_attn_with_kvcache(new, caches[0], **{"v_cache": caches[1]} | call)
    assert not caches.any()


@pytest.mark.slow
def test_install_stands_in_only_for_a_missing_package(tmp_path):
    code = """
    import regard.flash_attn
    installed = regard.flash_attn.install()
    import flash_attn
    if installed:
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import flash_attn_varlen_func
        from transformers.utils import is_flash_attn_2_available
        assert not is_flash_attn_2_available()
    print(installed, flash_attn.__name__)
    """
    assert script(code) == "True regard.flash_attn"
    (tmp_path / "flash_attn.py").touch()
    assert script(code, PYTHONPATH=str(tmp_path)) == "False flash_attn"
