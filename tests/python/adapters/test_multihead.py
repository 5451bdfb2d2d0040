import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import regard.torch
from helpers import normal, script

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "ignore:Support for mismatched"
)


@st.composite
def modules_and_calls(draw):
    flags = {
        name: draw(st.booleans())
        for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    }
    heads, kdim, vdim = (
        draw(st.sampled_from([1, 2, 3])),
        *draw(st.sampled_from([(None, None), (5, 7)])),
    )
    arguments = {
        "embed_dim": 6,
        "num_heads": heads,
        "kdim": kdim,
        "vdim": vdim,
        "dtype": torch.float64,
        **flags,
    }
    batch, queries = draw(st.sampled_from([None, 1, 3])), draw(st.integers(1, 40))
    alone = kdim is None and draw(st.booleans())
    keys = queries if alone else draw(st.integers(1, 70))

    def tokens(length, width, seed):
        shape = (
            (length,)
            if batch is None
            else (batch, length)
            if flags["batch_first"]
            else (length, batch)
        )
        return normal(*shape, width or 6, dtype=torch.float64, seed=seed).requires_grad_()

    def mask(*shape):
        values = normal(*shape, dtype=torch.float64)
        return draw(
            st.sampled_from([None, values > 0.5, values.masked_fill(values > 1, -torch.inf)])
        )

    query = tokens(queries, 6, 0)
    inputs = [query] * 3 if alone else [query, tokens(keys, kdim, 1), tokens(keys, vdim, 2)]
    options = {
        "key_padding_mask": mask(keys) if batch is None else mask(batch, keys),
        "attn_mask": mask(*draw(st.sampled_from([(), ((batch or 1) * heads,)])), queries, keys),
        "need_weights": False,
    }
    if draw(st.integers(0, 4)) == 0:
        options |= {
            "attn_mask": torch.ones(queries, keys, dtype=torch.bool).triu(1),
            "is_causal": True,
        }
    return arguments, inputs, options


@settings(max_examples=200)
@given(modules_and_calls())
def test_the_module_agrees_with_pytorch(case):
    arguments, inputs, options = case
    stock, ours = nn.MultiheadAttention(**arguments), regard.torch.MultiheadAttention(**arguments)
    for seed, parameter in enumerate(stock.parameters()):
        parameter.data = normal(*parameter.shape, dtype=torch.float64, seed=seed) / 2
    ours.load_state_dict(stock.state_dict())

    def with_gradients(module):
        out, weights = module(*inputs, **options)
        trained = [*inputs, *module.parameters()]
        return out, weights, *torch.autograd.grad(out, trained, normal(*out.shape, dtype=out.dtype))

    before = regard.torch.call_counts()["regard"]
    torch.testing.assert_close(with_gradients(ours), with_gradients(stock), rtol=0, atol=1e-11)
    assert regard.torch.call_counts()["regard"] == before + 1


@pytest.mark.parametrize("average", [True, False])
def test_weights_and_their_gradients_come_from_the_kernels(average, calls):
    x, bias = (
        normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((70, 2, 8), (70, 70))
    )
    padding = torch.where(torch.arange(70) < torch.tensor([[70], [9]]), 0.0, -torch.inf).double()
    stock, ours = (
        kind(8, 2, add_bias_kv=True).double()
        for kind in (nn.MultiheadAttention, regard.torch.MultiheadAttention)
    )
    ours.load_state_dict(stock.state_dict())

    def results(module, orders):
        out, weights = module(x, x, x, padding, attn_mask=bias, average_attn_weights=average)
        loss = out.sin().sum() + weights.square().sum()
        for _ in range(orders - 1):
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return (
            out,
            weights,
            torch.autograd.grad(loss, [x, bias, *module.parameters()], materialize_grads=True),
        )

    torch.testing.assert_close(results(ours, 1), results(stock, 1))
    assert calls() == {"regard": 1}
    torch.testing.assert_close(results(ours, 3), results(stock, 3))
    assert set(calls()) == {"regard", "pytorch: a higher derivative with need_weights=True"}


def test_weights_have_vectorised_jacobians_and_may_be_constant():
    x = normal(3, 1, 4)
    stock, ours = nn.MultiheadAttention(4, 2), regard.torch.MultiheadAttention(4, 2)
    ours.load_state_dict(stock.state_dict())

    def results(module):
        jacobian = torch.autograd.functional.jacobian(
            lambda y: module(y, y, y)[1], x, vectorize=True
        )
        value = x.clone().requires_grad_()
        out, weights = module.requires_grad_(False)(x, x, value)
        assert not weights.requires_grad
        return jacobian, torch.autograd.grad(
            out.square().sum() + weights.sum(), value, create_graph=True
        )

    torch.testing.assert_close(results(ours), results(stock))


def test_weights_under_dropout_come_from_pytorch_and_that_is_counted(calls):
    x = normal(5, 2, 8)
    _, weights = regard.torch.MultiheadAttention(8, 2, 0.5)(x, x, x, average_attn_weights=False)
    assert (weights == 0).any()
    assert calls() == {"pytorch: need_weights=True": 1}


def test_dropout_acts_only_in_training():
    x = normal(5, 2, 8)
    module = regard.torch.MultiheadAttention(8, 2, dropout=0.5)
    for training in (True, False):
        first, second = (module.train(training)(x, x, x, need_weights=False)[0] for _ in "ab")
        assert torch.equal(first, second) != training


@pytest.mark.parametrize(
    "changes",
    [
        {"query": torch.zeros(5, 2, 7)},
        {"value": torch.zeros(4, 2, 8)},
        {"attn_mask": torch.zeros(5, 4)},
        {"attn_mask": torch.zeros(5, 5, dtype=torch.int64)},
        {"key_padding_mask": torch.zeros(5, 2)},
        {"is_causal": True},
    ],
)
def test_errors_are_pytorchs(changes):
    call = dict.fromkeys(("query", "key", "value"), torch.zeros(5, 2, 8)) | changes
    errors = []
    for kind in (nn.MultiheadAttention, regard.torch.MultiheadAttention):
        with pytest.raises((AssertionError, RuntimeError)) as error:
            kind(8, 2)(**call, need_weights=False)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def encoder(norm_first):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval()


MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [2], [4]])},
    "causal": {"mask": nn.Transformer.generate_square_subsequent_mask(6)},
}


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_the_encoders_fast_path_is_reached_by_patch_and_by_the_module(calls, norm_first, masks):
    model, x = encoder(norm_first), normal(3, 6, 8)
    expected = model(x, **MASKS[masks])
    assert calls() == {}
    with regard.torch.patch():
        torch.testing.assert_close(model(x, **MASKS[masks]), expected)
    assert calls() == {"regard": 2}
    for layer in model.layers:
        own = regard.torch.MultiheadAttention(8, 2, batch_first=True).eval()
        own.load_state_dict(layer.self_attn.state_dict())
        layer.self_attn = copy.deepcopy(own)
    torch.testing.assert_close(model(x, **MASKS[masks]), expected)
    assert calls() == {"regard": 2}


def test_patch_nests_and_is_undone_after_an_error(calls):
    def places():
        return (
            nn.functional.scaled_dot_product_attention,
            nn.MultiheadAttention.forward,
            nn.TransformerEncoderLayer.forward,
        )

    before, x = places(), normal(5, 2, 8)
    with regard.torch.patch():
        with pytest.raises(KeyError), regard.torch.patch():
            raise KeyError
        nn.Transformer(8, 2, 1, 1, 16, batch_first=True)(x, x).sum().backward()
    assert places() == before
    assert calls() == {"regard": 3}


def test_patch_breaks_no_code_that_holds_pytorchs_function():
    class Attention(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    held = nn.functional.scaled_dot_product_attention
    q, k = normal(2, 4, 3, 8), normal(2, 4, 5, 8)
    expected = held(q, k, k, causal_lower_right(3, 5))
    with regard.torch.patch():
        torch.testing.assert_close(held(q, k, k, causal_lower_right(3, 5)), expected)
        traced = torch.fx.symbolic_trace(Attention())
    torch.testing.assert_close(traced(q), held(q, q, q))


@pytest.mark.slow
def test_patch_lasts_without_a_with_block_and_compiles():
    code = """
    import gc, torch, regard.torch
    regard.torch.patch()
    gc.collect()
    x = torch.ones(1, 2, 3, 8)
    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
    function(x)
    torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    module = torch.nn.MultiheadAttention(8, 2)
    torch.compile(module, fullgraph=True, backend="aot_eager")(*[x[0]] * 3, need_weights=False)
    print(regard.torch.call_counts())
    """
    assert script(code) == "{'regard': 3}"
