"""The C++ layers, forward and backward, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from helpers import normal, plain_attention
from regard import _arrays, _core
from regard._kinds import DTYPE_NUMBERS

ACTIVATIONS = [
    functional.gelu,
    lambda x: functional.gelu(x, approximate="tanh"),
    functional.silu,
    functional.relu,
]


def part(weights, prefix):
    return {
        k.removeprefix(f"{prefix}."): w for k, w in weights.items() if k.startswith(f"{prefix}.")
    }


def linear(weights, x, **_):
    return functional.linear(x, weights["weight"], weights.get("bias"))


def angles(length, width, base=10000.0):
    frequencies = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.arange(length)[:, None] * frequencies


def embedding(weights, x, width, positions=0, scale=1, **_):
    y = weights["weight"][x] * scale
    if positions == 2:
        turns = angles(x.shape[-1], width)
        return y + torch.stack([turns.sin(), turns.cos()], -1).flatten(1)
    return y + weights["positions"][: x.shape[-1]] if positions else y


def norm(weights, x, **_):
    if "bias" in weights:
        return functional.layer_norm(x, x.shape[-1:], weights["weight"], weights["bias"], 1e-5)
    return functional.rms_norm(x, x.shape[-1:], weights["weight"], 1e-5)


def feed_forward(weights, x, activation=0, gated=False, **_):
    up = linear(part(weights, "up"), x)
    function = ACTIVATIONS[activation]
    hidden = function(linear(part(weights, "gate"), x)) * up if gated else function(up)
    return linear(part(weights, "down"), hidden)


def multi_head(weights, x, heads, source=None, causal=False, left=None, rotary=None, **options):
    source = x if source is None else source
    q, k, v = (
        linear(part(weights, name), rows)
        for name, rows in [("query", x), ("key", source), ("value", source)]
    )
    size = q.shape[-1] // heads
    q, k, v = (each.unflatten(-1, (-1, size)).transpose(1, 2) for each in (q, k, v))
    if rotary:
        turns = angles(x.shape[1], size, rotary)
        turned = (torch.complex(*each.chunk(2, -1)) * (1j * turns).exp() for each in (q, k))
        q, k = (torch.cat([each.real, each.imag], -1) for each in turned)
    out, _ = plain_attention(
        q, k, v, causal=causal, window=(left, None), scale=options.get("scale")
    )
    return linear(part(weights, "output"), out.transpose(1, 2).flatten(2))


def residual_block(weights, x, pre_norm=True, **options):
    for name, function in [("attention", multi_head), ("feed_forward", feed_forward)]:
        own, own_norm = part(weights, name), part(weights, f"{name}_norm")
        if pre_norm:
            x = x + function(own, norm(own_norm, x), **options)
        else:
            x = norm(own_norm, x + function(own, x, **options))
    return x


REFERENCES = {
    "Linear": linear,
    "Embedding": embedding,
    "Norm": norm,
    "FeedForward": feed_forward,
    "MultiHeadAttention": multi_head,
    "ResidualBlock": residual_block,
}
BLOCK = {"width": 48, "heads": 4, "hidden": 70}
LAYERS = [
    ("Linear", {"inputs": 1, "outputs": 1}),
    ("Linear", {"inputs": 37, "outputs": 131}),
    ("Linear", {"inputs": 1100, "outputs": 300, "bias": False}),
    ("Embedding", {"vocabulary": 23, "width": 19}),
    ("Embedding", {"vocabulary": 99, "width": 20, "positions": 1, "max_length": 200, "scale": 3}),
    ("Embedding", {"vocabulary": 23, "width": 18, "positions": 2}),
    ("Norm", {"width": 77}),
    ("Norm", {"width": 64, "norm": 1}),
    *(
        ("FeedForward", {"width": 21, "hidden": 67, "activation": activation, "gated": gated})
        for activation in range(4)
        for gated in (False, True)
    ),
    ("MultiHeadAttention", {"width": 40, "heads": 5}),
    ("MultiHeadAttention", {"width": 30, "heads": 6, "kv_heads": 2, "head_dim": 8, "scale": 0.7}),
    ("MultiHeadAttention", {"width": 48, "heads": 4, "causal": True, "left": 9, "rotary": 500.0}),
    ("MultiHeadAttention", {"width": 32, "heads": 4, "kv_heads": 1, "source_width": 19}),
    ("ResidualBlock", BLOCK | {"causal": True, "activation": 1}),
    ("ResidualBlock", BLOCK | {"pre_norm": False}),
    ("ResidualBlock", BLOCK | {"norm": 1, "gated": True, "activation": 2, "rotary": 1e4}),
]


def views(**tensors):
    return _arrays.views(**{name: each.detach().numpy() for name, each in tensors.items()})


def fetched(read, shape):
    out = np.empty(shape, np.float32)
    read(_arrays.describe("test", "out", out))
    return torch.from_numpy(out)


def with_random_weights(kind, options, dtype="float32"):
    layer = _core.make_layer(kind, options, DTYPE_NUMBERS[dtype])
    weights = {}
    for seed, parameter in enumerate(layer.parameters()):
        shape = parameter.shape()
        values = normal(*shape, seed=seed) / (shape[1] ** 0.5 if len(shape) == 2 else 1)
        parameter.assign(_arrays.describe("test", "values", values.numpy()))
        weights[parameter.name()] = fetched(parameter.read, shape).double().requires_grad_()
    return layer, weights


def inputs_of(kind, options, batch, length):
    if kind == "Embedding":
        ids = torch.arange(batch * length) ** 2 % options["vocabulary"]
        return {"x": ids.reshape(batch, length)}
    inputs = {"x": normal(batch, length, options.get("inputs") or options["width"])}
    if "source_width" in options:
        inputs["source"] = normal(batch, length + 6, options["source_width"])
    return inputs


def assert_close(actual, exact, size=0.0):
    assert (actual - exact).abs().max() <= 1e-5 * max(exact.abs().max(), size)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 5), (4, 150)])
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_outputs_and_gradients_match_pytorch(kind, options, batch, length):
    layer, weights = with_random_weights(kind, options)
    inputs = inputs_of(kind, options, batch, length)
    floats = {k: v.double().requires_grad_() for k, v in inputs.items() if v.is_floating_point()}
    exact = REFERENCES[kind](weights, **inputs | floats, **options)
    d_y = normal(*exact.shape, seed=99)
    exact.backward(d_y.double())

    y, tape = torch.empty(exact.shape), _core.Tape()
    gradients = {f"d_{name}": torch.empty(each.shape) for name, each in floats.items()}
    layer.forward(views(**inputs, y=y), tape)
    layer.backward(views(d_y=d_y, **gradients), tape)
    assert_close(y, exact)
    for name, each in floats.items():
        assert_close(gradients[f"d_{name}"], each.grad)
    largest = max(each.grad.abs().max() for each in weights.values())
    for parameter in layer.parameters():  # Some, such as that of the keys' bias, are exactly 0.
        gradient = fetched(parameter.read_gradient, parameter.shape())
        assert_close(gradient, weights[parameter.name()].grad, largest / 10)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("length", [1, 7, 100])
@pytest.mark.parametrize(("kind", "options"), [LAYERS[2], LAYERS[4], LAYERS[-1]], ids=str)
def test_sixteen_bit_weights_lose_nothing_in_the_arithmetic(kind, options, length, dtype):
    layer, weights = with_random_weights(kind, options, dtype)
    x = inputs_of(kind, options, 1, length)["x"]
    exact = REFERENCES[kind](weights, x.double() if x.is_floating_point() else x, **options)
    y = torch.empty(exact.shape)
    layer.forward(views(x=x, y=y), None)
    assert_close(y, exact)


@pytest.mark.parametrize("classes", [2, 37, 5000])
def test_cross_entropy_matches_pytorch(classes):
    logits = 10 * normal(3, 50, classes)
    targets = (torch.arange(150).reshape(3, 50) * 7 % (classes + 1)) - 1
    exact = logits.double().requires_grad_()
    loss = functional.cross_entropy(exact.flatten(0, 1), targets.flatten(), ignore_index=-1)
    loss.backward()
    d_logits = torch.empty_like(logits)
    found = _core.cross_entropy(views(logits=logits, targets=targets, d_logits=d_logits))
    assert found == pytest.approx(loss.item(), rel=1e-6)
    assert_close(d_logits, exact.grad)
