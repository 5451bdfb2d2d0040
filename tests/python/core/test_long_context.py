"""Block masks, the tolerance and endless streams, from Python."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import regard
import regard.transformers
from helpers import TINY, command, normal, refusal
from regard import BlockMask, _core
from tiny_models import save_tiny

P, J = np.ogrid[:200, :200]
IDS = np.arange(200) // 70
BLOCKS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 1]]], bool)
MASKS = {
    "window": (lambda: BlockMask.window(200, (5, None), 2), (P - J <= 5) | (P < 2) | (J < 2)),
    "offset": (lambda: BlockMask.window((30, 200), (None, 0)), (J <= P)[170:]),
    "strided": (
        lambda: BlockMask.strided(200, 3) | BlockMask.prefix(200, 9),
        ((P - J) % 3 == 0) | (J <= P) | (J < 9),
    ),
    "documents": (
        lambda: BlockMask.documents(torch.tensor(IDS)) & BlockMask.prefix(200, 0),
        (IDS[P] == IDS[J]) & (J <= P),
    ),
    "blocks": (lambda: BlockMask.from_blocks(200, BLOCKS, 100), BLOCKS[:, P // 100, J // 100]),
    "predicate": (
        lambda: BlockMask.from_predicate((30, 200), lambda p, j: p % 7 > j % 5),
        (P % 7 > J % 5)[170:],
    ),
    "stack": (
        lambda: BlockMask.stack(BlockMask.strided(200, n) for n in (1, 2)),
        np.stack([P >= 0 * J, (P - J) % 2 == 0]),
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_block_mask_acts_as_its_dense_one(name):
    make, dense = MASKS[name]
    with torch.inference_mode():
        mask = make()
    assert np.array_equal(mask.to_dense().squeeze(), dense)
    q, k = normal(3, 2, dense.shape[-2], 8).requires_grad_(), normal(3, 2, 200, 8, seed=1)

    def results(**option):
        out = regard.attention(q, k, k, **option)
        weights = regard.attention_weights(q.detach().numpy(), k.numpy(), **option)
        return out, *torch.autograd.grad(out.square().sum(), q), torch.from_numpy(weights)

    assert all(map(torch.equal, results(blocks=mask), results(mask=dense)))


def test_blocks_and_a_tolerance_compile():
    mask, x = BlockMask.window(200, (9, 0)), normal(1, 2, 200, 8)

    def call(x):
        return regard.attention(x, x, x, blocks=mask, tolerance=0.1)

    assert torch.equal(torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: regard.attention(x, x, x, blocks=x), "expected a BlockMask"),
        (lambda x: regard.attention(x, x, x, mask=BlockMask.prefix(4, 2)), "as blocks="),
        (
            lambda x: regard.attention(x.requires_grad_(), x, x, tolerance=0.1),
            "q requires a gradient",
        ),
        (lambda x: regard.attention(x, x, x, tolerance=-1), "tolerance is -1"),
        (lambda x: BlockMask.window(-1, (1, 1)), "length is -1"),
        (lambda x: BlockMask.window(5, (1, 1), [5]), "global token is 5"),
        (lambda x: BlockMask.from_blocks(200, BLOCKS), r"expected \(2, 4, 4\)"),
        (lambda x: BlockMask.from_predicate(5, lambda p, j: p - j), "expected bool"),
        (lambda x: BlockMask.from_predicate(5, lambda p, j: (p > j)[None]), "BlockMask.stack"),
        (lambda x: BlockMask.documents([0.5]), "ids has type"),
    ],
)
def test_bad_calls_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(5, 3))


def test_the_cache_skips_within_the_tolerance_and_reports_it():
    q, k, v = normal(1, 2, 1, 8), normal(2, 4000, 8), normal(2, 4000, 8, seed=1)
    cache, report = regard.KVCache(1, 2, 8), regard.SkipReport()
    cache.append(cache.new_sequence(), k, v)
    exact = cache.attend([0], q, alibi_slopes=[0.01, 0.1])
    out = cache.attend([0], q, alibi_slopes=[0.01, 0.1], tolerance=0.01, report=report)
    assert 0 < (out - exact).abs().max() <= report.bound * v.abs().max() <= 0.01 * v.abs().max()
    assert report.share > 0.7


@torch.no_grad()
def test_the_back_end_takes_a_tolerance(tmp_path):
    save_tiny(tmp_path, "llama")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="regard")
    ids = torch.arange(160)[None]
    exact = model(ids).logits
    with regard.transformers.tolerance(1e-6) as report:
        assert torch.allclose(model(ids).logits, exact, atol=1e-4)
    tiles = report.tiles
    assert torch.equal(model(ids).logits, exact)
    assert report.tiles == tiles > 0


def test_a_window_gives_what_its_tokens_alone_would_and_stays_small():
    """With one layer, keys depend on nothing but their token and position."""
    model = regard.Model.load(TINY)
    ids = model.encode("The tide came in, and the tide went out again. " * 7)
    cache = regard.KVCache(1, 2, 2, page_size=4)
    cache.new_sequence()
    losses = _core.stream_losses(model._model, ids, cache._cache, 16, 0.0, _core.SkipReport())
    assert 14 < cache.length(0) <= 16
    seen = ids[:4] + ids[-1 - (cache.length(0) - 4) : -1]
    expected = -torch.tensor(model.logits(seen)[-1]).log_softmax(0)[ids[-1]]
    assert losses[-1] == pytest.approx(expected.item(), abs=1e-5)


def test_generate_goes_past_the_model_with_a_window(tmp_path):
    options = ["--max-tokens", "100", "--window", "32", "--tolerance", "0.01"]
    assert len(command("generate", TINY, "a" * 99, *options)) > 32
    assert "window is 33" in refusal("generate", TINY, "a", "--window", "33")
    save_tiny(tmp_path, "gpt2")
    assert "rotary" in refusal("generate", tmp_path, "a", "--window", "32")
