"""FlexAttention on Regard, against PyTorch's eager one.

Run as a program, it checks the path that REGARD_ISA names.
"""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn import functional
from torch.nn.attention import flex_attention as stock

import regard
import regard.torch
from flex_variants import variants
from helpers import normal, python
from regard._torch.flex.tracing import trace
from regard.torch import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::Warning:torch", "ignore:flex_attention called without"
)

B, H, L = 2, 4, 150
NAMES = list(variants(1, 1, 4, torch.float32))


def inputs(dtype=torch.float64, queries=L, keys=L, heads=H, kv_heads=H):
    shapes = (B, heads, queries, 8), (B, kv_heads, keys, 8), (B, kv_heads, keys, 5)
    return [
        normal(*shape, dtype=dtype, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)
    ]


def by_formula(q, k, v, score_mod=None, mask_mod=None):
    """PyTorch's own vmap over the function, and no compiler."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if score_mod is not None:
        with TransformGetItemToIndex():
            mapped = stock._vmap_for_bhqkv(score_mod, prefix=(0,))
            scores = mapped(scores, *map(torch.arange, scores.shape)).to(q.dtype)
    if mask_mod is not None:
        scores = scores.masked_fill(~stock.create_mask(mask_mod, *scores.shape, "cpu"), -math.inf)
    return torch._safe_softmax(scores, -1) @ v


def ours(q, k, v, score_mod=None, mask_mod=None):
    mask = mask_mod and create_block_mask(mask_mod, *q.shape[:3], k.shape[2])
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)


def with_gradients(out, leaves):
    upstream = normal(*out.shape, dtype=out.dtype)
    return out, *torch.autograd.grad(out, leaves, upstream, materialize_grads=True)


def assert_agrees(qkv, score_mod=None, mask_mod=None, tables=(), tolerance=None):
    leaves = [*qkv, *(x.requires_grad_() for x in tables)]
    actual, expected = (
        with_gradients(f(*qkv, score_mod, mask_mod), leaves) for f in (ours, by_formula)
    )
    for x, y in zip(actual, expected, strict=True):
        relative = tolerance or (1e-6 if x.dtype is torch.float64 else 1e-4)
        torch.testing.assert_close(x, y, rtol=0, atol=relative * max(y.abs().max().item(), 1))


@pytest.mark.parametrize("name", NAMES)
def test_variants_match_eager_flex_attention_in_float64_with_gradients(name, calls, monkeypatch):
    monkeypatch.setattr(
        stock, "_validate_device", lambda *_: None
    )  # It refuses gradients on a CPU.
    torch.compiler.reset()
    score_mod, mask_mod, tables = variants(B, H, L, torch.float64)[name]
    mask = mask_mod and stock.create_block_mask(mask_mod, B, H, L, L, "cpu")
    qkv = inputs()
    leaves = [*qkv, *(x.requires_grad_() for x in tables)]
    actual, expected = (
        with_gradients(f(*qkv, score_mod, mask), leaves)
        for f in (flex_attention, stock.flex_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    assert calls() == {"regard": 1}


def check_float32():
    for queries, heads, kv_heads in ((L, 4, 4), (L, 6, 2), (2, 4, 2), (1, 4, 4), (7, 20, 1)):
        for score_mod, mask_mod, tables in variants(B, heads, L, torch.float32).values():
            assert_agrees(
                inputs(torch.float32, queries, L, heads, kv_heads), score_mod, mask_mod, tables
            )


@pytest.mark.parametrize("isa", regard.cpu_info().available)
def test_variants_with_grouped_heads_and_few_queries_on_every_path(isa):
    result = python(__file__, REGARD_ISA=isa, PYTHONPATH=__file__.rpartition("/adapters")[0])
    assert result.returncode == 0, result.stderr


ON_FLOATS = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x * y)
        for name in [
            "exp",
            "exp2",
            "expm1",
            "tanh",
            "sin",
            "cos",
            "erf",
            "abs",
            "sign",
            "square",
            "sigmoid",
            "relu",
            "neg",
            "floor",
            "ceil",
            "trunc",
            "round",
        ]
    },
    **{
        name: lambda x, y, name=name: getattr(x.abs() + y * y + 0.1, name)()
        for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
    },
    **{
        name: lambda x, y, name=name: getattr(functional, name)(9 * x + y)
        for name in ("softplus", "logsigmoid", "silu")
    },
    "quotient": lambda x, y: x / (y * y + 1) + 2 / (x * x + 1),
    "power": lambda x, y: (x.abs() + 0.5) ** y + 2**x + y**3 / 9 + y**2 + (y * y + 1) ** 0.5,
    "remainder": lambda x, y: x % (y + 9) + torch.fmod(y, x + 9) + (5 * x).detach() // 0.7,
    "bounds": lambda x, y: (
        torch.maximum(x, y) - x.minimum(y) * x.clamp(-0.5, 1) + torch.clamp(x, max=y)
    ),
    "ties": lambda x, y: (
        torch.maximum(y, y * 1) * x + (y - y).abs() + (y - y.detach()).clamp(min=0)
    ),
    "choices": lambda x, y: (
        x.where(x > y, 2 * y).masked_fill(y > 1, -math.inf) + torch.where(x < 0, 1.0, y)
    ),
    "detached": lambda x, y: x.detach() * y - np.float64(2) * torch.add(x, y, alpha=0.5),
    "only the table": lambda x, y: y,
    "a constant": lambda x, y: torch.zeros_like(x) + x.new_ones(()),
    "nothing visible": lambda x, y: x - math.inf,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ON_FLOATS)
def test_each_operation_and_its_derivative(name, dtype):
    table = normal(30, 40, dtype=dtype)
    qkv = inputs(dtype, 30, 40, 2, 2)
    assert_agrees(
        qkv, lambda s, b, h, q, kv: ON_FLOATS[name](s, table[q, kv]) + 0 * s, None, [table]
    )


INTEGER_STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: 3 - x,
    lambda x, y: x * y,
    lambda x, y: x * 1009,
    lambda x, y: x // 7,
    lambda x, y: x % -5,
    lambda x, y: x % (y.abs() + 1),
    lambda x, y: torch.div(x, -3, rounding_mode="trunc") + torch.fmod(y, 4),
    lambda x, y: torch.minimum(x, y).abs(),
    lambda x, y: torch.where(x < y, x, ~y),
    lambda x, y: (x & y) + (x | 5) - (x ^ y),
    lambda x, y: (x >> 2) + (y << 1),
    lambda x, y: ((x >= y) & (x != 3) | ~(y > 9) ^ (x == y)).long(),
    lambda x, y: (x / 3).long(),
]


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(INTEGER_STEPS), st.integers(0, 9), st.integers(0, 9)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([16, 128, (24, 100)]),
)
def test_masks_from_integer_arithmetic_are_pytorchs(steps, block):
    def mask_mod(b, h, q, kv):
        values = [b, h, q, kv]
        for step, first, second in steps:
            values.append(step(values[-1 - first % len(values)], values[-1 - second % len(values)]))
        return (values[-1] + q - kv) % 11 < 6

    try:
        mask = create_block_mask(mask_mod, 2, 2, 70, 130, BLOCK_SIZE=block)
    except NotImplementedError as error:
        mask = str(error)
    if isinstance(mask, str):
        assert "2**52" in mask
        return
    zeros = torch.zeros(2, 2, 130, 1)
    weights = flex_attention(
        zeros[:, :, :70], zeros, torch.eye(130).expand(2, 2, -1, -1), block_mask=mask
    )
    assert torch.equal(weights > 0, stock.create_mask(mask_mod, 2, 2, 70, 130, "cpu"))


@pytest.mark.parametrize("options", [{}, {"BLOCK_SIZE": (32, 50)}, {"separate_full_blocks": False}])
def test_create_block_mask_gives_what_pytorchs_does(options):
    for _, mask_mod, _ in variants(B, H, 300, torch.float32).values():
        mask_mod = stock.and_masks(mask_mod or stock.noop_mask, stock.or_masks(stock.noop_mask))
        masks = (
            f(mask_mod, B, H, 290, 300, "cpu", **options)
            for f in (create_block_mask, stock.create_block_mask)
        )
        actual, expected = ([x for x in mask.as_tuple() if not callable(x)] for mask in masks)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@torch.no_grad()
def test_a_block_mask_hides_unlisted_blocks_and_asks_its_function_on_each_call():
    q, k, v = inputs(queries=128, keys=256)
    limit = torch.tensor(10)
    mask = stock.BlockMask.from_kv_blocks(
        torch.tensor([[[1]]]),
        torch.tensor([[[[1, 0]]]]),
        mask_mod=lambda b, h, q, kv: kv < limit + b + h,
    )
    assert not flex_attention(q, k, v, block_mask=mask).any()
    limit += 200
    expected = by_formula(q, k, v, None, lambda b, h, q, kv: (kv >= 128) & (kv < 210 + b + h))
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=mask), expected)


def test_tables_of_any_layout_and_type():
    wide, one, half = (
        normal(L, H, 3, dtype=torch.float64),
        normal(1, dtype=torch.float64),
        normal(L).bfloat16(),
    )
    places = torch.randint(
        0, 9, (L, 2), generator=torch.Generator().manual_seed(0), dtype=torch.int16
    )
    dense = (normal(L, L) > -1).expand(B, H, L, L)

    def score_mod(score, b, h, q, kv):
        x, y = places[kv]
        rows = wide.permute(1, 0, 2)[h]
        return (
            score * one[0]
            + rows[q][-1] * x
            + rows[..., 1][kv - L]
            + wide[:, h, 0][y.long()]
            + half[q] * score
        )

    def plainly(score, b, h, q, kv):
        looked_up = (
            wide[q, h, 2] * places[kv, 0] + wide[kv, h, 1] + wide[places[kv, 1].long(), h, 0]
        )
        return score * one[0] + looked_up + half[q] * score

    qkv = inputs()
    leaves = [*qkv, wide.requires_grad_(), one.requires_grad_()]
    actual, expected = (
        with_gradients(f(*qkv, each, lambda b, h, q, kv: dense[b, h, q, kv]), leaves)
        for f, each in ((ours, score_mod), (by_formula, plainly))
    )
    torch.testing.assert_close(actual, expected)


TIMES = 1_700_000_000 + torch.arange(L) * 3
TENS = 10.0 ** (torch.arange(L, dtype=torch.float64) % 9)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, q, kv: s - (TIMES[q] - TIMES[kv]).abs() / 9,
        lambda s, b, h, q, kv: s - ((TIMES[q] + 70).float() - TIMES[kv].float()).abs() / 99,
        lambda s, b, h, q, kv: s + torch.sin(q * 1000003 + kv * 7919),
        lambda s, b, h, q, kv: s + TENS[kv].log10().floor(),
        lambda s, b, h, q, kv: s + (1 / ((q - kv) * -1)).clamp(-2, 2),
    ],
)
def test_integers_stay_exact_in_float32_attention(score_mod):
    assert_agrees(inputs(torch.float32), score_mod)


def test_a_long_squared_distance_needs_no_float64():
    assert not trace(
        lambda s, b, h, q, kv: s + -((q - kv) ** 2) / 99, (1, 1, 10**5, 10**5), torch.float32
    ).wide


def test_an_embedding_and_an_exponent_that_starts_at_0():
    buckets, exponents = torch.nn.Embedding(9, H), torch.zeros(H)

    def score_mod(score, b, h, q, kv):
        distance = (q - kv).abs()
        return score + buckets(distance.clamp(max=8))[h] - distance ** exponents[h]

    def plainly(score, b, h, q, kv):
        distance = (q - kv).abs()
        return score + buckets.weight[distance.clamp(max=8), h] - distance ** exponents[h]

    qkv, leaves = inputs(torch.float32), [buckets.weight, exponents.requires_grad_()]
    actual, expected = (
        with_gradients(f(*qkv, each), leaves)
        for f, each in ((ours, score_mod), (by_formula, plainly))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_a_table_too_large_for_a_workers_sums_has_the_same_gradient_on_any_threads():
    q, k, v = (normal(1, 2, length, 4, seed=seed) for seed, length in enumerate((100, 3000, 3000)))
    table = normal(3000, 300).requires_grad_()
    before, gradients = torch.get_num_threads(), []
    for threads, function in ((1, ours), (3, ours), (before, by_formula)):
        torch.set_num_threads(threads)
        out = function(q, k, v, lambda s, b, h, q, kv: s + table[kv, 3 * q])
        gradients.append(with_gradients(out, [table])[1])
    assert torch.equal(gradients[0], gradients[1])
    torch.testing.assert_close(gradients[0], gradients[2])


def test_nan_at_hidden_keys_reaches_no_output_and_no_gradient():
    q, k, v = inputs(torch.float32)
    scale = torch.tensor(0.5, requires_grad=True)
    padded = [torch.cat([x, torch.full_like(x[:, :, :9], math.nan)], 2) for x in (k, v)]

    def score_mod(score, b, h, q, kv):
        return torch.tanh(score) + scale * torch.log(q - kv + 1)

    actual, clean = (
        with_gradients(ours(q, *kv, score_mod, lambda b, h, q, kv: q >= kv), [q, k, v, scale])
        for kv in (padded, (k, v))
    )
    torch.testing.assert_close(actual, clean)


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, kv: s * 2 + h])
def test_the_other_results_16_bit_inputs_and_shared_keys(score_mod):
    q, k, v = inputs(torch.bfloat16)
    request = stock.AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(q, k[:1], v[:1], score_mod, scale=0.25, return_aux=request)
    scores = q.float() @ k[:1].float().mT / 4
    scores = scores if score_mod is None else scores * 2 + torch.arange(H)[:, None, None]
    assert out.dtype is torch.bfloat16
    expected = scores.softmax(-1) @ v[:1].float(), scores.logsumexp(-1), scores.amax(-1)
    torch.testing.assert_close((out.float(), *aux), expected, rtol=0.02, atol=0.02)
    d_k = (with_gradients(lse, [k])[1] for lse in (aux.lse, expected[1]))
    torch.testing.assert_close(*d_k, rtol=0.05, atol=0.1)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_lengths(queries, keys):
    scale = torch.tensor(2.0, requires_grad=True)
    q, k, v = inputs(torch.float32, queries, keys)
    out, d_scale = with_gradients(flex_attention(q, k, v, lambda s, *_: s * scale), [scale])
    assert (out.shape, out.count_nonzero(), d_scale) == ((B, H, queries, 5), 0, 0)


TABLE = torch.zeros(L - 1, 2)


def test_a_loop_may_compute_on_captured_tensors_between_its_steps():
    slopes = normal(H).requires_grad_()

    def score_mod(score, b, h, q, kv):
        for _ in range(2):
            score = slopes.exp()[h] * torch.tanh(score)
        return score

    q, k, v = inputs()
    torch.testing.assert_close(ours(q, k, v, score_mod), by_formula(q, k, v, score_mod))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _context, x: x)
    backward = staticmethod(lambda _context, gradient: -gradient)


@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (lambda s, b, h, q, kv: torch.lgamma(s), NotImplementedError, "`lgamma`"),
        (lambda s, b, h, q, kv: s.atan(), NotImplementedError, "`atan`"),
        (lambda s, b, h, q, kv: s if q > kv else -s, NotImplementedError, "torch.where"),
        (lambda s, b, h, q, kv: s + math.log(q), NotImplementedError, "as a Python number"),
        (lambda s, b, h, q, kv: s + TABLE[q].sum(), NotImplementedError, "`sum`"),
        (lambda s, b, h, q, kv: s + TABLE[q], NotImplementedError, "a whole row"),
        (lambda s, b, h, q, kv: s + TABLE, NotImplementedError, r"shape \(149, 2\)"),
        (lambda s, b, h, q, kv: s + q // kv, NotImplementedError, "divisor may be 0"),
        (
            lambda s, b, h, q, kv: sum(s * n for n in range(600)),
            NotImplementedError,
            "512 operations",
        ),
        (lambda s, b, h, q, kv: s + TABLE[q, 0], IndexError, "out of range"),
        (lambda s, b, h, q, kv: s + TABLE[0, h], IndexError, "out of range"),
        (
            lambda s, b, h, q, kv: s * torch.no_grad()(torch.sigmoid)(s),
            NotImplementedError,
            "no_grad",
        ),
        (lambda s, b, h, q, kv: Reversed.apply(s), NotImplementedError, "autograd.Function"),
        (lambda s, b, h, q, kv: s + torch.as_tensor(q), NotImplementedError, "fails on stand-ins"),
        (lambda s, b, h, q, kv: None, TypeError, "returns NoneType"),
    ],
)
def test_what_cannot_run_is_named(score_mod, error, words):
    with pytest.raises(error, match=words):
        flex_attention(*inputs(), score_mod)


def test_wrong_calls_are_named():
    q, k, v = inputs(kv_heads=2)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"block_mask has shape \(1, 1, 9, 9\)"):
        flex_attention(q, q, q, block_mask=create_block_mask(stock.noop_mask, None, None, 9, 9))
    (d_q,) = torch.autograd.grad(
        flex_attention(q, q, q, lambda s, *_: s).sum(), q, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivatives of a score_mod"):
        d_q.sum().backward()


@torch.no_grad()
def test_patch_covers_it_and_leaves_to_pytorch_what_it_cannot_trace(calls):
    qkv, own = [x.detach() for x in inputs(torch.float32)], stock.flex_attention
    score_mod, mask_mod, _ = variants(B, H, L, torch.float32)["a learned table"]
    expected = by_formula(*qkv, score_mod, mask_mod)
    with regard.torch.patch():
        mask = stock.create_block_mask(mask_mod, None, None, L, L)
        for function in (
            stock.flex_attention,
            torch.compile(stock.flex_attention, backend="eager"),
        ):
            torch.testing.assert_close(function(*qkv, score_mod, mask), expected)
            assert calls() == {"regard": 1}
        torch.compiler.reset()
        whole = torch.compile(stock.flex_attention, backend="eager", fullgraph=True)
        torch.testing.assert_close(whole(*qkv, score_mod, mask), expected)
        assert calls() == {}
        stock.flex_attention(*qkv, lambda s, *_: s.atan())
        assert calls() == {"pytorch: a score_mod or mask_mod that Regard cannot trace": 1}
    assert stock.flex_attention is own


if __name__ == "__main__":
    check_float32()
