"""The delta rule from Python. tests/recurrent has its accuracy on every path."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import regard
from helpers import normal
from regard._torch import delta_rule


def inputs(length, batch=2, dtype=torch.float64):
    shapes = [(2, 6), (2, 6), (4, 5), (4,), (4,)]
    q, k, v, g, beta = (
        normal(batch, length, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)
    )
    return [x.detach().requires_grad_() for x in (q, k, v, -g.abs() / 8, beta.sigmoid())]


def recurrence(q, k, v, g, beta, state):
    q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    outputs = []
    for at in range(q.shape[1]):
        state = state * g[:, at, :, None, None].exp()
        update = beta[:, at, :, None, None] * (v[:, at, :, None] - k[:, at, :, None] @ state)
        state = state + k[:, at, :, :, None] * update
        outputs.append((q[:, at, :, None] @ state)[:, :, 0] / 6**0.5)
    return torch.stack(outputs, 1), state


def test_results_and_gradients_follow_the_recurrence(calls):
    leaves = [*inputs(100), normal(2, 4, 6, 5, dtype=torch.float64).requires_grad_()]

    def with_gradients(results):
        return results, torch.autograd.grad(results, leaves, [x.cos() for x in results])

    actual = regard.gated_delta_rule(*leaves[:5], initial_state=leaves[5], normalize=True)
    torch.testing.assert_close(
        with_gradients(actual), with_gradients(recurrence(*leaves)), rtol=0, atol=1e-11
    )
    assert calls() == {"regard": 1}


def test_packed_gradients_pass_gradcheck():
    def rule(*arrays):
        return regard.gated_delta_rule(*arrays, offsets=[0, 3, 3, 38], scale=0.5, normalize=True)

    assert gradcheck(rule, inputs(40, batch=1), fast_mode=True)


def test_vectorised_jacobians():
    q, *others = inputs(2, batch=1)
    jacobians = (
        torch.autograd.functional.jacobian(
            lambda x: regard.gated_delta_rule(x, *others)[0], q, vectorize=each
        )
        for each in (True, False)
    )
    torch.testing.assert_close(*jacobians)


def test_numpy_arrays_carry_their_state_from_a_prompt_through_steps():
    arrays = [x.detach().numpy() for x in inputs(50, dtype=torch.float32)]
    whole, last = regard.gated_delta_rule(*arrays, normalize=True)
    state = None
    for begin, end in ((0, 0), (0, 48), (48, 49), (49, 50)):
        out, state = regard.gated_delta_rule(
            *(x[:, begin:end] for x in arrays), initial_state=state, normalize=True
        )
        np.testing.assert_allclose(out, whole[:, begin:end], atol=1e-6)
    np.testing.assert_allclose(state, last, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # From opcheck itself.
def test_it_compiles_and_follows_autocast():
    leaves = inputs(9, dtype=torch.float32)
    checks = torch.library.opcheck(delta_rule.operator, (*leaves, None, None, None, True))
    assert set(checks.values()) == {"SUCCESS"}
    compiled = torch.compile(regard.gated_delta_rule, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*leaves), regard.gated_delta_rule(*leaves))
    with torch.autocast("cpu"):
        assert [x.dtype for x in regard.gated_delta_rule(*leaves)] == [
            torch.bfloat16,
            torch.float32,
        ]


def test_wrong_calls_are_named():
    q, k, v, g, beta = inputs(4)
    with pytest.raises(ValueError, match=r"g has shape \(2, 4, 2\), expected \(2, 4, 4\)"):
        regard.gated_delta_rule(q, k, v, g[..., :2], beta)
    with pytest.raises(TypeError, match="beta is None"):
        regard.gated_delta_rule(q, k, v, g, None)
    (d_q,) = torch.autograd.grad(
        regard.gated_delta_rule(q, k, v, g, beta)[0].sum(), q, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivatives of gated_delta_rule"):
        d_q.sum().backward()
