"""Autograd, the compiler, and the backward functions for NumPy."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint

import regard
import regard.torch
from helpers import assert_within_bound, normal, plain_attention
from regard._request import make_request
from regard._torch import merge as merge_op
from regard._torch import operators as attention_op
from regard._torch import rope as rope_op
from regard._torch.arguments import to_arguments


def leaf(*shape, seed=None, dtype=torch.float64):
    return normal(*shape, dtype=dtype, seed=seed).requires_grad_()


def inputs(query_len=4, key_len=6, dtype=torch.float64):
    return (
        leaf(2, 4, query_len, 3, dtype=dtype, seed=1),
        leaf(2, 2, key_len, 3, dtype=dtype, seed=2),
        leaf(2, 2, key_len, 2, dtype=dtype, seed=3),
    )


def all_options(query_len=4, key_len=6):
    return {
        "scale": {"scale": -0.7},
        "causal": {"causal": True},
        "window": {"window": (2, 1)},
        "query_offset": {"causal": True, "query_offset": torch.tensor([-2, 1])},
        "key_lengths": {"key_lengths": torch.tensor([0, key_len - 1]), "query_offset": 1},
        "mask": {"mask": normal(2, 1, query_len, key_len) > -0.5},
        "bias": {"bias": leaf(2, 4, query_len, key_len)},
        "bias per head": {"bias": leaf(4, query_len, key_len)},
        "bias per key": {"bias": leaf(2, 1, 1, key_len)},
        "softcap": {"softcap": 0.8},
        "alibi_slopes": {"alibi_slopes": regard.alibi_slopes(4)},
        "sinks": {"sinks": leaf(4)},
        "dropout": {"dropout": 0.3, "seed": 2**64 - 1},
    }


def check_gradients(function, tensors, options, **how):
    """Through the output and the log-sum-exp, to the tensors and the options that want one."""
    trained = [name for name, value in options.items() if getattr(value, "requires_grad", False)]

    def call(*values):
        given = options | dict(zip(trained, values[len(tensors) :], strict=True))
        out, lse = function(*values[: len(tensors)], return_lse=True, **given)
        return out, lse.clamp(min=-100)

    assert gradcheck(call, (*tensors, *(options[name] for name in trained)), **how)


@pytest.mark.parametrize("name", all_options())
def test_gradcheck_of_each_option(name):
    check_gradients(regard.attention, inputs(), all_options()[name])


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from(list(all_options())), max_size=6),
    st.integers(1, 140),
    st.integers(1, 140),
    st.booleans(),
)
def test_gradcheck_of_random_combinations(names, query_len, key_len, additive):
    choices = all_options(query_len, key_len)
    options = {key: value for name in names for key, value in choices[name].items()}
    function, tensors = regard.attention, inputs(query_len, key_len)
    if additive:
        options.pop("scale", None)
        function, tensors = regard.additive_attention, (*tensors, leaf(4, 3))
    check_gradients(function, tensors, options, fast_mode=True, atol=1e-7, rtol=1e-6)


def test_gradcheck_of_additive_attention():
    check_gradients(regard.additive_attention, (*inputs(), leaf(3)), {"causal": True})


def test_gradcheck_of_packed_sequences():
    def packed(q, k, v, **options):
        return regard.attention_varlen(q, k, v, [0, 3, 3, 6], [0, 2, 4, 8], **options)

    options = {"causal": True, "sinks": leaf(2), "softcap": 2.0, "dropout": 0.2, "seed": 1}
    check_gradients(packed, (leaf(7, 2, 3), leaf(9, 1, 3), leaf(9, 1, 2)), options)


def test_gradcheck_of_inputs_that_broadcast():
    check_gradients(regard.attention, (leaf(2, 1, 2, 3, 4), leaf(3, 1, 5, 4), leaf(5, 2)), {})


@pytest.mark.parametrize("result", ["return_lse", "return_state"])
def test_gradcheck_through_merges(result):
    def in_parts(q, k, v):
        parts = [
            regard.attention(
                q,
                k[:, :, start : start + 2],
                v[:, :, start : start + 2],
                causal=True,
                query_offset=-start,
                **{result: True},
            )
            for start in (0, 2, 4)
        ]
        out, sums = regard.merge(
            *zip(regard.merge(*zip(*parts[:2], strict=True)), parts[2], strict=True)
        )
        return out, (sums if result == "return_lse" else sums[..., 0].detach() + sums[..., 1].log())

    q, k, v = inputs()
    weights = normal(2, 4, 4, 2, dtype=torch.float64), normal(2, 4, 4, dtype=torch.float64)
    whole = regard.attention(q, k, v, causal=True, query_offset=0, return_lse=True)
    torch.testing.assert_close(
        torch.autograd.grad(in_parts(q, k, v), (q, k, v), weights),
        torch.autograd.grad(whole, (q, k, v), weights),
    )
    assert gradcheck(lambda *tensors: in_parts(*tensors)[0], (q, k, v))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (40, 0), "softcap": 3.0}], ids=str
)
def test_gradients_meet_the_bound_against_pytorch(dtype, options):
    tensors = [
        leaf(8, heads, 150, 64, seed=seed, dtype=dtype) for seed, heads in enumerate((4, 2, 2))
    ]
    # Many sinks: over a few, the plain formula's largest error is a matter of luck.
    tensors += [leaf(4, 150, 150, dtype=dtype), leaf(8, 4, dtype=dtype)]
    d_out = normal(8, 4, 150, 64, dtype=dtype)

    def gradients(function, q, k, v, bias, sinks):
        out = function(q, k, v, bias=bias, sinks=sinks, **options)
        return torch.autograd.grad(
            out[0] if isinstance(out, tuple) else out, (q, k, v, bias, sinks), d_out.to(q.dtype)
        )

    exact = gradients(plain_attention, *(x.double() for x in tensors))
    for each in zip(
        gradients(regard.attention, *tensors),
        exact,
        gradients(plain_attention, *tensors),
        strict=True,
    ):
        assert_within_bound(*each)


def test_additive_attention_is_the_broadcast_formula():
    q, k, v, w = normal(2, 1, 30, 16), normal(2, 1, 70, 16), normal(2, 1, 70, 5), normal(16)

    def formula(q, k, v, w):
        return (torch.tanh(q[..., None, :] + k[..., None, :, :]) @ w).softmax(-1) @ v

    exact = formula(*(x.double() for x in (q, k, v, w)))
    assert_within_bound(regard.additive_attention(q, k, v, w), exact, formula(q, k, v, w))


@pytest.mark.parametrize("form", ["attention", "attention_varlen", "additive_attention"])
def test_the_numpy_backward_functions_give_what_autograd_does(form):
    options = {"sinks": leaf(4), "causal": True, "dropout": 0.2, "seed": 5}
    q, k, v = inputs()
    tensors, constants = {"q": q, "k": k[:1], "v": v[0]}, []
    if form == "attention_varlen":
        tensors, constants = (
            {name: x[0].transpose(0, 1) for name, x in zip("qkv", (q, k, v), strict=True)},
            [[0, 1, 4], [0, 3, 6]],
        )
    else:
        options["bias"] = leaf(4, 6)
    if form == "additive_attention":
        tensors["w"] = leaf(3)
    trained = tensors | {name: options[name] for name in ("sinks", "bias") if name in options}
    results = getattr(regard, form)(*tensors.values(), *constants, return_lse=True, **options)
    upstream = [normal(*x.shape, dtype=torch.float64) for x in results]
    expected = torch.autograd.grad(results, list(trained.values()), upstream)

    arrays = {name: x.detach().numpy() for name, x in trained.items()}
    arguments = [*(arrays[name] for name in tensors), *constants]
    options |= {name: arrays[name] for name in arrays if name in options}
    saved = getattr(regard, form)(*arguments, return_state=True, **options)
    backward = getattr(regard, f"{form}_backward")
    gradients = backward(
        *arguments, *saved, upstream[0].numpy(), d_lse=upstream[1].numpy(), **options
    )
    torch.testing.assert_close(
        [torch.from_numpy(getattr(gradients, name)) for name in trained], list(expected)
    )

    only = backward(*arguments, *saved, upstream[0].numpy(), wrt=["v"], **options)
    assert (only.q, only.k, only.sinks) == (None, None, None)
    assert (only.v == gradients.v).all()
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        backward(*arguments, *saved, upstream[0].numpy(), casual=True)
    with pytest.raises(ValueError, match="wrt has 'mask'"):
        backward(*arguments, *saved, upstream[0].numpy(), wrt=["mask"])


def test_dropout_follows_the_torch_seed():
    q, k, v = inputs(20, 20)
    torch.manual_seed(3)
    first, second = (regard.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(
        regard.torch.scaled_dot_product_attention(q, k, v, dropout_p=0.5, enable_gqa=True), first
    )
    assert not torch.equal(first, second)
    with pytest.raises(ValueError, match="seed is missing"):
        regard.attention(*(x.detach().numpy() for x in (q, k, v)), dropout=0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant, calls):
    def gradients(wrap):
        torch.manual_seed(0)
        tensors = inputs(20, 20)
        wrap(lambda *x: regard.attention(*x, dropout=0.5).square(), *tensors).sum().backward()
        return [x.grad for x in tensors]

    expected = gradients(lambda function, *x: function(*x))
    torch.testing.assert_close(
        gradients(lambda *x: checkpoint(*x, use_reentrant=reentrant)), expected, rtol=0, atol=0
    )
    assert calls() == {"regard": 3}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_trains_float32_inputs(dtype):
    tensors = inputs(dtype=torch.float32)
    with torch.autocast("cpu", dtype=dtype):
        out = regard.attention(*tensors)
    assert out.dtype == dtype
    expected = torch.autograd.grad(regard.attention(*(x.to(dtype) for x in tensors)).sum(), tensors)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors), expected, rtol=0, atol=0)


def model_step(q, k, v, bias, w):
    q = regard.rope(q, torch.arange(q.shape[2]), dims=2)
    first = regard.attention(
        q, k, v, bias=bias, window=(3, None), dropout=0.2, seed=1, return_lse=True
    )
    second = regard.additive_attention(q, k, v, w, key_lengths=[2, 3], return_lse=True)
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    offsets = [torch.tensor([0, 2, x.shape[0]]) for x in packed[:2]]
    return (
        regard.merge([first[0], second[0]], [first[1], second[1]])[0]
        + regard.attention_varlen(*packed, *offsets, causal=True).transpose(0, 1)
        + regard.torch.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [pytest.param("inductor", False, marks=pytest.mark.slow), ("aot_eager", True)],
)
def test_compiles_to_one_graph(backend, dynamic, calls):
    torch.compiler.reset()
    compiled = torch.compile(model_step, fullgraph=True, backend=backend, dynamic=dynamic)
    for lengths in [(5, 6), (9, 7)][: 1 + dynamic]:
        tensors = (*inputs(*lengths), leaf(*lengths), leaf(3))
        results = [
            (out := step(*tensors), *torch.autograd.grad(out.sum(), tensors))
            for step in (compiled, model_step)
        ]
        torch.testing.assert_close(*results)
        assert calls() == {"regard": 8}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_graph_draws_a_new_mask_each_time():
    compiled = torch.compile(lambda x: regard.attention(x, x, x, dropout=0.5), fullgraph=True)
    x = normal(20, 4)
    torch.manual_seed(0)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(0)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)


def operator_calls():
    q, k, v = inputs(dtype=torch.float32)
    qkv = {"q": q, "k": k, "v": v}
    packed = {
        name: x[0].transpose(0, 1).detach().bfloat16().requires_grad_() for name, x in qkv.items()
    }
    requests = [
        make_request(
            "attention", qkv, {}, causal=True, bias=leaf(4, 6), sinks=leaf(4), dropout=0.1, seed=1
        ),
        make_request(
            "attention",
            qkv | {"k": leaf(6, 3, dtype=torch.float32), "v": leaf(6, 2, dtype=torch.float32)},
            {"w": leaf(3)},
            window=(1, 1),
        ),
        make_request("attention", packed, {"q_offsets": [0, 1, 4], "k_offsets": [0, 3, 6]}),
    ]
    requests[0].heads_inner = True
    for request in requests:
        arguments = to_arguments(request)
        yield attention_op.operator, arguments
        plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        out, lse, state = attention_op.operator(*plain)
        yield (
            attention_op.backward_operator,
            [out, state, out + 1, lse, [x is not None for x in plain[:6]], *plain],
        )
    yield merge_op.operator, [[leaf(3, 2), leaf(3, 2, seed=1)], [leaf(3), leaf(3, seed=1)]]
    yield merge_op.backward_operator, [[normal(3, 2)], [normal(3)], normal(3, 2), normal(3)]
    yield rope_op.operator, [leaf(2, 3, 4), torch.arange(3), None, None, 100.0, True, 2, False]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute")
def test_the_operators_pass_opcheck():
    for operator, arguments in operator_calls():
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_a_relative_bias_is_trained_in_eager_and_compiled_code():
    q, k, v = normal(3, 2, 2, 9, 4, dtype=torch.float64)
    table = normal(2, 5, dtype=torch.float64).requires_grad_()

    def attend(table):
        return regard.attention(q, k, v, relative_bias=table, causal=True)

    assert torch.autograd.gradcheck(attend, table)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert torch.equal(*(torch.autograd.grad(f(table), table, q)[0] for f in (attend, compiled)))
