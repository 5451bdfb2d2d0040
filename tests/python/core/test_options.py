"""Every option, through every function that takes it and both ways into the library.

Run as a program, it checks the path that REGARD_ISA names.
"""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import regard
from regard import _core
from regard._options import OPTIONS

B, H, KEYS, D = 2, 4, 150, 16
RANDOM = np.random.default_rng(0)
SLOPES, SINKS = RANDOM.uniform(0.1, 0.5, H), RANDOM.uniform(4, 6, H)
TABLE = RANDOM.normal(size=(H, 41))


def examples(queries):
    """For each option: a call's options, and what they do to the scores s (B, H, Lq, Lk). p is the
    queries' positions and j the keys'. Columns past the keys count as keys whose value is 0."""
    random = np.random.default_rng(1)
    p, j = np.arange(queries)[:, None] + KEYS - queries, np.arange(KEYS)
    mask, bias = (
        random.random((B, H, queries, KEYS)) < 0.5,
        random.normal(size=(B, H, queries, KEYS)),
    )
    lengths = np.array([70, 9])

    def keep(visible):
        return lambda s: np.where(visible, s, -np.inf)

    def with_sinks(s):
        return np.concatenate([s, np.broadcast_to(SINKS[:, None, None], (*s.shape[:-1], 1))], -1)

    blocks = regard.BlockMask.from_predicate((queries, KEYS), lambda p, j: (p + j) % 3 == 0)
    return {
        "scale": ({"scale": 0.5}, lambda s: 2 * s),
        "causal": ({"causal": True}, keep(j <= p)),
        "window": ({"window": (20, 1)}, keep((p - 20 <= j) & (j <= p + 1))),
        "query_offset": ({"query_offset": 5, "causal": True}, keep(j <= p - p[0] + 5)),
        "key_lengths": ({"key_lengths": lengths}, keep(j < lengths[:, None, None, None])),
        "mask": ({"mask": mask}, keep(mask)),
        "bias": ({"bias": bias}, lambda s: s + bias),
        "blocks": ({"blocks": blocks}, keep((p + j) % 3 == 0)),
        "softcap": ({"softcap": 0.7}, lambda s: 0.7 * np.tanh(s / 0.7)),
        "alibi_slopes": (
            {"alibi_slopes": SLOPES},
            lambda s: s - SLOPES[:, None, None] * abs(p - j),
        ),
        "relative_bias": (
            {"relative_bias": TABLE},
            lambda s: s + TABLE[:, 20 + (j - p).clip(-20, 20)],
        ),
        "sinks": ({"sinks": SINKS}, with_sinks),
    }


# These have no formula, so each way is compared with the one for NumPy arrays.
OTHERS = {
    "dropout": {"dropout": 0.5, "seed": 1},
    "seed": {"dropout": 0.5, "seed": 2},
    "tolerance": {"tolerance": 0.9},
    "precision": {"precision": "int8"},
    "report": {"tolerance": 0.9, "report": regard.SkipReport()},
    "return_lse": {"return_lse": True},
    "return_state": {"return_state": True},
}
ROWS = [2, 100]  # For the decode kernels, and for strips.


def inputs(queries):
    random = np.random.default_rng(2)
    return [random.normal(size=(B, H, n, D)).astype(np.float32) for n in (queries, KEYS, KEYS)]


def weights_by_formula(q, k, change):
    scores = change(q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(D))
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True))[..., :KEYS]


def packed(q, k, v, **options):
    rows = [x.swapaxes(1, 2).reshape(-1, H, D) for x in (q, k, v)]
    offsets = [np.arange(B + 1) * x.shape[2] for x in (q, k)]
    return regard.attention_varlen(*rows, *offsets, **options).reshape(B, -1, H, D).swapaxes(1, 2)


def cached(q, k, v, **options):
    cache = regard.KVCache(1, H, D)
    ids = [cache.new_sequence() for _ in range(B)]
    for sequence in ids:
        cache.append(sequence, k[sequence], v[sequence])
    return cache.attend(ids, q, **options)


def check_on_arrays(name, queries):
    q, k, v = inputs(queries)
    options, change = examples(queries)[name]
    weights = weights_by_formula(q, k, change)
    assert abs(weights - weights_by_formula(q, k, lambda s: s)).max() > 1e-3
    out, state = regard.attention(q, k, v, return_state=True, **options)
    np.testing.assert_allclose(out, weights @ v, atol=1e-5)
    np.testing.assert_allclose(regard.attention_weights(q, k, **options), weights, atol=1e-5)
    for way, function in ((packed, regard.attention_varlen), (cached, regard.KVCache.attend)):
        if name in inspect.signature(function).parameters:
            np.testing.assert_allclose(way(q, k, v, **options), weights @ v, atol=1e-5)
        else:
            with pytest.raises(TypeError, match=name):
                way(q, k, v, **options)

    gradients = regard.attention_backward(q, k, v, out, state, q, **options)
    step = 1e-5 * np.random.default_rng(3).normal(size=k.shape)
    up, down = (weights_by_formula(q, k + sign * step, change) @ v for sign in (1, -1))
    assert (gradients.k * step).sum() == pytest.approx(((up - down) * q).sum() / 2, rel=1e-3)


def test_the_lists_agree():
    assert set(OPTIONS) == {*_core.option_names, "return_lse", "return_state"}
    assert set(OPTIONS) == {*examples(2), *OTHERS}
    for name, option in OPTIONS.items():
        assert f"{name}: {option.doc[:20]}" in regard.attention.__doc__
    page = (Path(__file__).parents[3] / "docs/attention.md").read_text("utf-8")
    assert [name for name in _core.option_names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("isa", regard.cpu_info().available)
def test_each_follows_its_formula_on_every_path(isa):
    subprocess.run([sys.executable, __file__], env=os.environ | {"REGARD_ISA": isa}, check=True)


@pytest.mark.parametrize("queries", ROWS)
@pytest.mark.parametrize("name", OPTIONS)
def test_tensors_get_the_same_bits_directly_with_autograd_and_as_an_operator(name, queries):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
            return function(*arguments, **(keywords or {}))

    options = OTHERS[name] if name in OTHERS else examples(queries)[name][0]
    expected = regard.attention(*inputs(queries), **options)
    given = {n: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    q, k, v = map(torch.from_numpy, inputs(queries))
    results = [
        regard.attention(q, k, v, **given) for _ in range(2)
    ]  # The first loads torch's side.
    if not given.keys() & {"tolerance", "precision"}:
        results.append(regard.attention(q.clone().requires_grad_(), k, v, **given))
    if "report" not in given:
        with Watching():
            results.append(regard.attention(q, k, v, **given))
    for result in results:
        torch.testing.assert_close(
            result, torch.utils._pytree.tree_map(torch.from_numpy, expected), rtol=0, atol=0
        )
    if name in inspect.signature(regard.KVCache.attend).parameters:
        on_arrays = torch.utils._pytree.tree_map(
            torch.from_numpy, cached(*inputs(queries), **options)
        )
        torch.testing.assert_close(cached(q, k, v, **given), on_arrays, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
def test_int8_precision_is_near_the_exact_result_and_refuses_gradients():
    import torch

    q, k, v = torch.randn(3, 1, 2, 400, 64, generator=torch.Generator().manual_seed(0))
    exact, rounded = (regard.attention(q, k, v, precision=each) for each in ("exact", "int8"))
    error = float((rounded - exact).norm() / exact.norm())
    assert error < 0.025
    assert (error > 0) == (regard.cpu_info().isa not in ("scalar", "avx512", "neon"))
    compiled = torch.compile(
        lambda: regard.attention(q, k, v, precision="int8"), backend="aot_eager", fullgraph=True
    )
    assert torch.equal(compiled(), rounded)
    with pytest.raises(
        ValueError, match='q requires a gradient, expected none with precision="int8"'
    ):
        regard.attention(q.clone().requires_grad_(), k, v, precision="int8")
    with pytest.raises(ValueError, match="rounding has no gradients"):
        torch.func.jvp(lambda x: regard.attention(x, k, v, precision="int8"), (q,), (q,))
    with pytest.raises(ValueError, match="precision is 'int4', expected"):
        regard.attention(q, k, v, precision="int4")


def test_the_library_refuses_a_name_that_it_does_not_know():
    views = regard._arrays.views(**dict(zip("qkv", inputs(2), strict=True)))
    with pytest.raises(ValueError, match="there is no option casual"):
        _core.Call("attention", views, {"casual": True})


def test_the_operator_keeps_the_arguments_that_exported_programs_have():
    import torch

    import regard._torch.attention  # noqa: F401

    assert " ".join(
        each.name for each in torch.ops.regard.attention.default._schema.arguments[:24]
    ) == (
        "q k v bias sinks w q_offsets k_offsets query_offset key_lengths mask blocks alibi_slopes "
        "seed scalar_scale scalar_softcap scalar_dropout scalar_tolerance scalar_causal "
        "scalar_left scalar_right scalar_query_offset function heads_inner"
    )


if __name__ == "__main__":
    for rows in ROWS:
        for each in examples(rows):
            check_on_arrays(each, rows)
