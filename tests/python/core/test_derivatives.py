"""Second derivatives, forward mode and torch.func."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

import regard
import regard.torch
from helpers import normal, plain_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch"
)


def leaf(*shape, seed=None, dtype=torch.float64):
    return normal(*shape, dtype=dtype, seed=seed).requires_grad_()


def case(name, queries, keys, dtype=torch.float64):
    """The inputs that have derivatives by name, and the other options."""
    shapes = {"q": (2, 4, queries, 3), "k": (2, 2, keys, 3), "v": (2, 2, keys, 2)}
    learned, options = {
        "plain": ({}, {}),
        "causal": ({}, {"causal": True}),
        "masked": (
            {},
            {"mask": (normal(queries, keys) > 0) & (torch.arange(queries) > 0)[:, None]},
        ),
        "biased": ({"bias": (4, queries, keys)}, {"window": (70, 3)}),
        "biased by row": ({"bias": (queries, 1), "sinks": (4,)}, {}),
        "everything": (
            {"bias": (keys,), "sinks": (4,), "alibi_slopes": (4,), "relative_bias": (4, 7)},
            {"softcap": 1.5, "causal": True},
        ),
    }[name]
    inputs = {
        name: leaf(*shape, seed=seed, dtype=dtype)
        for seed, (name, shape) in enumerate((shapes | learned).items())
    }
    if "alibi_slopes" in inputs:
        inputs["alibi_slopes"].data /= keys
    return inputs, options


def ours(*arguments, **options):
    out, lse = regard.attention(*arguments, return_lse=True, **options)
    return out, lse.clamp(min=-1e3)


def plain(*arguments, **options):
    out, lse = plain_attention(*arguments, **options)
    return out, lse.clamp(min=-1e3)


def bound(attend, inputs, options):
    return lambda *values: attend(**dict(zip(inputs, values, strict=True)), **options)


CASES = ["plain", "causal", "masked", "biased", "biased by row", "everything"]


@pytest.mark.parametrize("name", [*CASES, "dropout"])
def test_gradcheck_and_gradgradcheck_in_both_modes(name):
    inputs, options = case("plain" if name == "dropout" else name, 5, 6)
    attend = bound(
        ours, inputs, options | ({"dropout": 0.3, "seed": 1} if name == "dropout" else {})
    )
    values = tuple(inputs.values())
    assert gradcheck(attend, values, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(
        attend, values, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("name", CASES)
def test_tangents_and_hessian_products_match_the_formula_across_tiles(name, queries, dtype):
    inputs, options = case(name, queries, 200, dtype)

    def derivatives(attend, dtype):
        point = tuple(x.detach().to(dtype) for x in inputs.values())
        direction = tuple(x.flip(-1).roll(1) for x in point)
        function = bound(attend, inputs, options)

        def loss(*values):
            out, lse = function(*values)
            return out.sin().sum() + lse.sum()

        def slope(*values):
            return func.jvp(loss, values, direction)[1]

        each = tuple(range(len(point)))
        return (
            *func.jvp(function, point, direction)[1],
            *func.jvp(func.grad(loss, each), point, direction)[1],
            *func.vjp(func.grad(loss, each), *point)[1](direction),
            *func.grad(slope, each)(*point),
        )

    tolerance = {torch.float64: 1e-11, torch.float32: 1e-4, torch.bfloat16: 0.1}[dtype]
    for actual, expected in zip(
        derivatives(ours, dtype), derivatives(plain, torch.float64), strict=True
    ):
        assert (actual - expected).abs().max() <= tolerance * max(expected.abs().max(), 1)


def test_packed_sequences():
    offsets = [0, 3, 3, 7]

    def attend(q, k, v):
        return regard.attention_varlen(q, k, v, offsets, offsets, causal=True)

    values = tuple(leaf(8, 2, 3, seed=seed) for seed in range(3))
    assert gradcheck(attend, values, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(attend, values, fast_mode=True)


def test_hidden_nan_reaches_no_tangent_and_no_second_derivative():
    q, k, v = normal(3, 1, 2, 70, 4)
    hidden = torch.arange(70) % 9 == 0

    def product(fill):
        point = q, k.masked_fill(hidden[:, None], fill), v.masked_fill(hidden[:, None], fill)
        loss = func.grad(
            lambda *qkv: regard.attention(*qkv, mask=~hidden).square().sum(), (0, 1, 2)
        )
        return func.jvp(loss, point, point)[1]

    torch.testing.assert_close(product(torch.nan), product(0.0), rtol=0, atol=0)


@pytest.mark.parametrize(
    "hessian",
    [
        lambda f, x: func.hessian(f)(x),
        lambda f, x: func.jacrev(func.jacrev(f))(x),
        lambda f, x: func.jacrev(func.jacfwd(f))(x),
        lambda f, x: functional.hessian(f, x, vectorize=True),
        lambda f, x: functional.hvp(f, x, x.cos())[1],
        lambda f, x: functional.jvp(f, x, x.cos())[1],
    ],
)
def test_each_way_to_a_hessian(hessian):
    def loss(attend):
        def of(x):
            q = regard.rope(x, [0, 1, 2])
            return attend(q, x.sin(), x, causal=True)[0].square().sum()

        return of

    x = normal(1, 1, 3, 2, dtype=torch.float64)
    torch.testing.assert_close(hessian(loss(ours), x), hessian(loss(plain), x))


@pytest.mark.parametrize("examples", [0, 3])
def test_per_example_gradients_of_a_shared_bias(examples, calls):
    x, bias = normal(examples, 1, 2, 9, 4), normal(2, 9, 9)
    masks = normal(examples, 9) > -1

    def gradients(attend):
        def loss(bias, x, mask):
            return attend(x, x, x, bias=bias, mask=mask)[0].square().sum()

        return func.vmap(func.grad(loss), (None, 0, 0))(bias, x, masks)

    torch.testing.assert_close(
        gradients(ours), gradients(plain) if examples else torch.zeros(0, 2, 9, 9)
    )
    assert set(calls()) == {"regard"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("attend", [regard.attention, regard.torch.scaled_dot_product_attention])
def test_tracers_and_the_compiler_keep_tangents(attend):
    q, k, v = normal(3, 1, 2, 4, 8)

    def function(x):
        return attend(regard.rope(x, torch.arange(4)), k, v)

    def by_transform(x):
        return func.jvp(function, (x,), (v,))[1]

    def by_duals(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, v))).tangent

    expected = by_transform(q)
    torch.testing.assert_close(func.linearize(function, q)[1](v), expected)
    for tangent in (by_transform, by_duals):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(q), expected)
    gradient = func.grad(lambda x: function(x).sum())
    torch.testing.assert_close(
        torch.compile(gradient, backend="aot_eager", dynamic=True)(q), gradient(q)
    )
    torch.compiler.reset()


def test_dropout_under_vmap_follows_its_randomness():
    x = normal(1, 9, 4).expand(2, -1, -1, -1)
    for randomness in ("same", "different"):
        out = func.vmap(lambda y: regard.attention(y, y, y, dropout=0.5), randomness=randomness)(x)
        assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_numpy_gives_the_slopes_gradient_when_asked():
    inputs, _ = case("everything", 70, 90)
    q, k, v, slopes = (inputs[name] for name in ("q", "k", "v", "alibi_slopes"))
    arrays = [x.detach().numpy() for x in (q, k, v)]
    options = {"alibi_slopes": slopes.detach().numpy()}
    out, state = regard.attention(*arrays, return_state=True, **options)
    found = regard.attention_backward(*arrays, out, state, out, wrt=["alibi_slopes"], **options)
    (expected,) = torch.autograd.grad(
        plain(q, k, v, alibi_slopes=slopes)[0].square().sum() / 2, slopes
    )
    torch.testing.assert_close(torch.from_numpy(found.alibi_slopes), expected)


def test_derivatives_that_are_missing_are_errors():
    x = leaf(3, 2)

    def loss(y):
        return regard.attention(y, y, y).sum()

    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    for beyond in (
        lambda: second.sum().backward(),
        lambda: func.jacfwd(func.jacfwd(loss))(x),
        lambda: func.jacfwd(func.hessian(loss))(x),
        lambda: func.jacrev(func.hessian(loss))(x),
    ):
        with pytest.raises(NotImplementedError, match="no third derivatives"):
            beyond()
    jacobian = functional.jacobian(
        lambda y: y * y + regard.attention(y, y, y), x, True, vectorize=True
    )
    with pytest.raises(NotImplementedError, match="under vectorize=True"):
        jacobian.sum().backward()
    with pytest.raises(NotImplementedError, match="additive scores"):
        func.jacfwd(lambda y: regard.additive_attention(y, y, y, y[0]))(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        regard.merge([forward_ad.make_dual(x, x)], [x[:, 0]])
