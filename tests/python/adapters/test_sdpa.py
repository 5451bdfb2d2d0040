import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as stock

import regard.torch
from helpers import normal
from regard.torch import scaled_dot_product_attention as ours


@st.composite
def arguments(draw):
    def some_broadcast(shape):
        return [draw(st.sampled_from([size, size, 1])) for size in shape]

    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    gqa = draw(st.booleans())
    heads = (
        [6, *(draw(st.sampled_from([1, 2, 3, 6])) for _ in "kv")]
        if gqa
        else some_broadcast([2] * 3)
    )
    query_len, key_len = draw(st.integers(1, 70)), draw(st.integers(1, 70))
    head_dim, value_dim = draw(st.integers(1, 20)), draw(st.integers(1, 20))
    leading = [[*some_broadcast(batch), count] for count in heads]
    if not gqa:
        leading = [shape[draw(st.sampled_from([0, 0, 1, 3])) :] for shape in leading]
    sizes = [(query_len, head_dim), (key_len, head_dim), (key_len, value_dim)]
    tensors = [
        normal(*lead, *size, dtype=torch.float64, seed=seed)
        for seed, (lead, size) in enumerate(zip(leading, sizes, strict=True))
    ]
    for index, x in enumerate(tensors):  # The same values, with two axes swapped in memory.
        axes = [draw(st.integers(0, x.dim() - 1)) for _ in "ab"]
        tensors[index] = x.transpose(*axes).contiguous().transpose(*axes)
    options = {"enable_gqa": gqa, "scale": draw(st.sampled_from([None, 0.3]))}
    masking = draw(st.sampled_from(["none", "causal", "bool", "float"]))
    if masking in ("bool", "float"):
        scores = [
            *(leading[0] if gqa else torch.broadcast_shapes(*leading[:2])),
            query_len,
            key_len,
        ]
        mask = normal(
            *some_broadcast(scores[draw(st.integers(0, len(scores) - 2)) :]), dtype=torch.float64
        )
        options["attn_mask"] = (
            mask > -0.5 if masking == "bool" else mask.masked_fill(mask > 1, -torch.inf)
        )
    return tensors, options | {"is_causal": masking == "causal"}


@settings(max_examples=300)
@given(arguments())
def test_agrees_with_pytorch(call):
    tensors, options = call
    before = regard.torch.call_counts()["regard"]
    trained = [
        x.requires_grad_()
        for x in (*tensors, options.get("attn_mask"))
        if x is not None and x.is_floating_point()
    ]

    def with_gradients(function):
        out = function(*tensors, **options)
        return out, *torch.autograd.grad(out, trained, normal(*out.shape, dtype=out.dtype))

    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(stock)
    torch.testing.assert_close(with_gradients(ours), expected, rtol=0, atol=1e-12)
    assert regard.torch.call_counts()["regard"] == before + 1


@settings(max_examples=100)
@given(arguments(), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.booleans())
def test_agrees_with_pytorch_in_every_type(call, dtype, wide_mask):
    tensors, options = [x.to(dtype) for x in call[0]], call[1]
    if "attn_mask" in options and options["attn_mask"].is_floating_point():
        options["attn_mask"] = options["attn_mask"].to(torch.float32 if wide_mask else dtype)
    with sdpa_kernel(SDPBackend.MATH):
        expected = stock(*tensors, **options)
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours(*tensors, **options), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_biases_need_no_mask(bias, calls):
    q, k = normal(2, 2, 3, 8), normal(2, 2, 7, 8)
    torch.testing.assert_close(ours(q, k, k, bias(3, 7)), stock(q, k, k, bias(3, 7)))
    assert calls() == {"regard": 1}


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 0, 8)])
def test_empty_inputs_and_scalars_as_tensors(shape):
    x = normal(*shape)
    q = normal(shape[0], 2, 4, 8)
    options = {"scale": torch.tensor(0.5), "dropout_p": 0}
    torch.testing.assert_close(ours(q, x, x, **options), stock(q, x, x, **options))


def test_derivatives_that_regard_lacks_go_to_pytorch(calls):
    x = normal(1, 2, 3, 8, dtype=torch.float64).requires_grad_()
    first, expected = (torch.func.grad(lambda y, f=f: f(y, y, y).sum())(x) for f in (ours, stock))
    torch.testing.assert_close(first, expected)
    assert calls() == {"regard": 1}
    third = torch.func.jacrev(torch.func.jacrev(torch.func.grad(lambda y: ours(y, y, y).sum())))
    assert third(x[0, 0, :, :2]).shape == (3, 2) * 3
    assert calls() == {"pytorch: torch.func or forward-mode derivatives": 1}
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda y: ours(y, y, y), x, fast_mode=True)
    assert set(calls()) == {"pytorch: sdpa_kernel allows no fused kernel"}


def test_the_output_is_laid_out_as_pytorch_lays_it_out():
    x = normal(2, 9, 4, 8)
    for query in (x, x.transpose(1, 2)):
        assert ours(query, query, query).stride() == stock(query, query, query).stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    q, k, v = normal(3, 2, 2, 9, 8)
    with torch.autocast("cpu", dtype=dtype):
        torch.testing.assert_close(
            ours(q, k.to(dtype), v), stock(q, k.to(dtype), v), rtol=0, atol=0.02
        )
        assert ours(q.double(), k.double(), v.double()).dtype == torch.float64


def test_another_device_goes_to_pytorch_and_is_counted(calls):
    x = torch.empty(2, 2, 9, 8, device="meta")
    assert ours(x, x, x).device.type == "meta"
    assert calls() == {"pytorch: device meta": 1}


X = torch.zeros(2, 4, 3, 8)


@pytest.mark.parametrize(
    "changes",
    [
        {"key": X[..., :4]},
        {"key": X.half(), "value": X.half()},
        {"key": X[:, :2], "value": X[:, :2]},
        {"key": X[:, :3], "value": X[:, :3], "enable_gqa": True},
        {"attn_mask": torch.ones(3, 3, dtype=torch.int64)},
        {"attn_mask": torch.ones(3, 5, dtype=torch.bool)},
        {"query": X[0, 0, 0]},
        {"dropout_p": 1.5},
        {"attn_mask": torch.ones(3, dtype=torch.bool)},
        {"query": X.int(), "key": X.int(), "value": X.int()},
        {"query": X.numpy()},
        {"is_causal": 1},
        {"scale": "1"},
        {"enable_gqa": None},
    ],
)
def test_refuses_what_pytorch_refuses(changes):
    call = {"query": X, "key": X, "value": X} | changes
    with pytest.raises((RuntimeError, IndexError, TypeError)) as theirs:
        stock(**call)
    with pytest.raises(theirs.type):
        ours(**call)


@pytest.mark.parametrize("batch", [(), (2,), (2, 1, 3)])
@pytest.mark.parametrize("mask", [torch.arange(5) != 1, torch.arange(5.0), torch.tensor(True)])
def test_a_mask_of_fewer_than_two_axes(batch, mask, calls):
    x = normal(*batch, 5, 8)
    torch.testing.assert_close(ours(x, x, x, mask), stock(x, x, x, mask))
    assert calls() == {"regard": 1}


def test_a_torch_function_mode_gets_the_call(calls):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            known = function is stock is torch.nn.functional.scaled_dot_product_attention
            return function(*args, **kwargs or {}) * 2 if known else function(*args, **kwargs or {})

    x = normal(1, 2, 5, 8)
    expected = stock(x, x, x) * 2
    with Doubling():
        assert torch.equal(ours(x, x, x), expected)
        with regard.torch.patch():
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), expected)
            assert torch.nn.functional.scaled_dot_product_attention is ours
    assert calls() == {"pytorch: a TorchFunctionMode": 2}
    with torch.device("cpu"):
        ours(x, x, x)
    assert calls() == {"regard": 1}


def test_a_tensor_with_its_own_torch_function_gets_the_call():
    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return (
                42
                if function is stock
                else super().__torch_function__(function, types, args, kwargs)
            )

    x = normal(1, 2, 5, 8)
    assert ours(x.as_subclass(Answering), x, x) == 42
