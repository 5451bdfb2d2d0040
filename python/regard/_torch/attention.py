"""A call of attention on tensors, by the cheapest way that PyTorch can follow."""

from typing import Any

import torch
from torch import Tensor

from regard._kinds import Kind
from regard._library import Request
from regard._options import DIFFERENTIABLE
from regard._torch import gpu
from regard._torch import tensors as _tensors
from regard._torch.arguments import draw_seed, to_arguments, to_request
from regard._torch.calls import (
    is_functional,
    needs_operator,
    refuse_gradient,
    refuse_gradients,
    second_derivative_refusal,
)
from regard._torch.derivatives import Attention
from regard._torch.operators import backward_operator, operator, run_kernel

operator.register_autograd(Attention.backward, setup_context=Attention.setup_context)
backward_operator.register_autograd(
    second_derivative_refusal(
        "attention in a compiled graph or under vectorize=True: use torch.func"
    )
)


def _eager_function(want_lse: bool) -> Any:
    """The operator for when only autograd has to see the call. It has half the overhead."""

    class RegardAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
            results = run_kernel(to_request(arguments, want_lse, True))
            Attention.setup_context(ctx, arguments, results)
            return results

        backward = staticmethod(Attention.backward)

    return RegardAttention.apply


_EAGER = {want_lse: _eager_function(want_lse) for want_lse in (False, True)}


def prepare_constant_call(request: Request) -> Kind:
    """Autocast and PyTorch's random numbers, for a call that has no gradients. Gives its place."""
    refuse_gradients(request.function, request.arrays)
    request.arrays["q"] = _tensors.autocast(request.arrays["q"])
    if request.scalars.get("dropout") and "seed" not in request.scalars:
        request.arrays["seed"] = draw_seed(request.arrays["q"])
    return gpu.place(request)


def run(request: Request) -> tuple[Any, Any, Any]:
    """`_library.forward` for tensors, with autocast, autograd and PyTorch's random numbers."""
    arrays = request.arrays
    if torch.is_autocast_enabled("cuda" if arrays["q"].is_cuda else "cpu"):
        arrays.update({name: _tensors.autocast(arrays[name]) for name in "qkv"})
    for name in arrays:
        if name not in DIFFERENTIABLE:
            refuse_gradient(request.function, name, arrays[name])
    if "alibi_slopes" in arrays and gpu.holds(arrays["q"]):
        expected = "a constant on a GPU"
        refuse_gradient(request.function, "alibi_slopes", arrays["alibi_slopes"], expected)
    rounds = request.scalars.get("precision") == "int8"
    if rounds or request.scalars.get("tolerance"):
        cause = 'precision="int8"' if rounds else "a tolerance"
        expected = f"none with {cause}: call it under torch.no_grad()"
        for name, array in arrays.items():
            refuse_gradient(request.function, name, array, expected, ValueError)
    functional = is_functional()
    if not (
        functional
        or request.scalars.get("dropout")
        or needs_operator(request.function, arrays.values())
    ):
        return run_kernel(request)
    if not (functional or needs_operator(request.function, arrays.values(), for_gradients=False)):
        call = _EAGER[request.want_lse]
    elif request.report is not None and request.scalars.get("tolerance"):
        raise ValueError(f"{request.function}: a report cannot be traced or compiled")
    else:
        call = Attention.call if functional else operator
    out, lse, state = call(*to_arguments(request))
    return out, lse, state
