"""`regard::attention` and its backward: dense, packed and additive attention alike."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from regard import _library
from regard._kinds import Kind
from regard._library import Request, allocate
from regard._options import DIFFERENTIABLE, OPTIONS
from regard._scalars import flag, integer, number
from regard._torch import gpu
from regard._torch import tensors as _tensors
from regard._torch.calls import (
    call_counts,
    needs_operator,
    refuse_gradient,
    refuse_gradients,
    refuse_second_derivative,
)

# An operator takes a Request as these arguments. Exported programs hold their order, so an option
# that is not among the first ones follows them all, with a default. The seed is a tensor, so that a
# compiled graph draws a new one on each run.
_FIRST = {
    **dict.fromkeys(("q", "k", "v", "bias", "sinks", "w", "q_offsets", "k_offsets"), "Tensor?"),
    **dict.fromkeys(("query_offset", "key_lengths", "mask", "blocks", "alibi_slopes"), "Tensor?"),
    "seed": "Tensor?",
    **{f"scalar_{name}": "float?" for name in ("scale", "softcap", "dropout", "tolerance")},
    "scalar_causal": "bool?",
    **{f"scalar_{name}": "SymInt?" for name in ("left", "right", "query_offset")},
    "function": "str",
    "heads_inner": "bool",
}
_NO_ARGUMENTS = ("window", "report", "return_lse", "return_state")
_SCALAR_TYPES: dict[Any, str] = {number: "float?", flag: "bool?", integer: "SymInt?"}
_LATER = {
    f"scalar_{name}" if option.check in _SCALAR_TYPES else name: _SCALAR_TYPES.get(
        option.check, "Tensor?"
    )
    for name, option in OPTIONS.items()
    if name not in (*_FIRST, *_NO_ARGUMENTS) and f"scalar_{name}" not in _FIRST
}
_SCHEMA = ", ".join(
    [
        *(f"{kind} {name}" for name, kind in _FIRST.items()),
        *(f"{kind} {name}=None" for name, kind in _LATER.items()),
    ]
)
_NAMES = (*_FIRST, *_LATER)
_PLACE = {name: place for place, name in enumerate(_NAMES)}
_ARRAYS = {name: _PLACE[name] for name, kind in (_FIRST | _LATER).items() if kind == "Tensor?"}
_SCALARS = {name.removeprefix("scalar_"): _PLACE[name] for name in _NAMES if "scalar_" in name}


def _draw_seed(q: Tensor) -> Tensor:
    return torch.randint(-(2**62), 2**62, (), device=q.device if q.is_cuda else "cpu")


def to_arguments(request: Request) -> list[Any]:
    arguments: list[Any] = [None] * len(_NAMES)
    for name, array in request.arrays.items():
        arguments[_ARRAYS[name]] = array
    for name, value in request.scalars.items():
        if name == "window":
            arguments[_SCALARS["left"]], arguments[_SCALARS["right"]] = value
        elif name == "seed":
            arguments[_ARRAYS[name]] = torch.tensor(value - gpu.SEED_BIAS, device="cpu")
        else:
            arguments[_SCALARS[name]] = value
    if request.scalars.get("dropout") and "seed" not in request.scalars:
        arguments[_ARRAYS["seed"]] = _draw_seed(request.arrays["q"])
    arguments[_PLACE["function"]] = request.function
    arguments[_PLACE["heads_inner"]] = request.heads_inner
    return arguments


def _to_request(
    arguments: Sequence[Any], want_lse: bool = False, want_state: bool = False
) -> Request:
    given: tuple[Any, ...] = (
        *arguments,
        *[None] * len(_LATER),
    )  # The dispatcher leaves out trailing defaults.
    arrays = {name: given[at] for name, at in _ARRAYS.items() if given[at] is not None}
    scalars = {name: given[at] for name, at in _SCALARS.items() if given[at] is not None}
    scalars["window"] = scalars.pop("left", None), scalars.pop("right", None)
    function, heads_inner = given[_PLACE["function"]], given[_PLACE["heads_inner"]]
    return Request(function, arrays, scalars, heads_inner, None, want_lse, want_state)


def _run_kernel(request: Request) -> tuple[Any, Any, Any]:
    results = _library.forward(gpu.place(request), request)
    call_counts["regard"] += 1
    return results


@torch.library.custom_op(
    "regard::attention", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def operator(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _run_kernel(_to_request(arguments, True, True))


def _run_backward(
    out: Tensor,
    state: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    if gpu.holds(d_out) and d_out.stride(-1) != 1:  # As the gradient of a sum has.
        d_out = d_out.contiguous()
    inputs = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    names = list(itertools.compress(DIFFERENTIABLE, wanted))
    request = _to_request(arguments)
    gradients = _library.backward(gpu.place(request), request, inputs, names)
    return tuple(
        gradients[name] if name in gradients else out.new_empty(0) for name in DIFFERENTIABLE
    )


backward_operator = torch.library.custom_op(
    "regard::attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor out, Tensor state, Tensor d_out, Tensor? d_lse, bool[] wanted, {_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * len(DIFFERENTIABLE))})",
)


def _fake(like: Tensor, shape: Sequence[int], dtype: torch.dtype, heads_inner: bool = False) -> Any:
    return allocate(lambda size, kind: like.new_empty(size, dtype=kind), shape, dtype, heads_inner)


def _broadcast_shape(x: Tensor, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The shape of q, k or v with its leading axes broadcast."""
    inputs = arguments[:3]
    if arguments[_ARRAYS["q_offsets"]] is not None or all(y.dim() == 2 for y in inputs):
        return tuple(x.shape)
    batch = torch.broadcast_shapes(*(y.shape[:-3] for y in inputs))  # type: ignore[no-untyped-call]
    return (*batch, x.shape[-3] if x.dim() > 2 else 1, *x.shape[-2:])


def _sum_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


@operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, _, v = arguments[:3]
    rows = _broadcast_shape(q, arguments)[:-1]
    out = _fake(q, (*rows, v.shape[-1]), q.dtype, arguments[_PLACE["heads_inner"]])
    return out, _fake(q, rows, _sum_dtype(q)), _fake(q, (*rows, 2), _sum_dtype(q))


@backward_operator.register_fake
def _(
    out: Tensor,
    _state: Tensor,
    _d_out: Tensor,
    _d_lse: Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    def gradient(index: int, x: Tensor) -> Any:
        if index < 3:
            return _fake(
                out, _broadcast_shape(x, arguments), x.dtype, arguments[_PLACE["heads_inner"]]
            )
        return _fake(out, x.shape, _sum_dtype(out))

    return tuple(
        gradient(_ARRAYS[name], arguments[_ARRAYS[name]]) if want else out.new_empty(0)
        for name, want in itertools.zip_longest(DIFFERENTIABLE, wanted)
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], output[2], *[inputs[at] for at in _ARRAYS.values()])
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, d_state: Tensor | None
) -> tuple[Tensor | None, ...]:
    out, state, *arrays = ctx.saved_tensors
    arguments = list(ctx.others)
    for at, array in zip(_ARRAYS.values(), arrays, strict=True):
        arguments[at] = array
    if d_state is not None:
        # The state's maximum counts as a constant, so its sum changes as the log-sum-exp does.
        through_sum = d_state[..., 1] * state[..., 1]
        d_lse = through_sum if d_lse is None else d_lse + through_sum
    needs = (*ctx.needs_input_grad, *[False] * len(_LATER))
    wanted = [needs[_ARRAYS[name]] for name in DIFFERENTIABLE]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    given = [x for x in (d_out, d_lse) if x is not None]
    seen = needs_operator("attention", (out, *given)) or any(map(is_legacy_batchedtensor, given))
    call = backward_operator if seen else _run_backward
    gradients = call(out, state, d_out, d_lse, wanted, *arguments)
    fitted: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for name, gradient, want in zip(DIFFERENTIABLE, gradients, wanted, strict=True):
        if want:
            fitted[_ARRAYS[name]] = _tensors.fit(gradient, arguments[_ARRAYS[name]])
    return tuple(fitted)


operator.register_autograd(_differentiate, setup_context=_save)
backward_operator.register_autograd(refuse_second_derivative)


def _eager_function(want_lse: bool) -> Any:
    """The operator for when only autograd has to see the call. It has half the overhead."""

    class RegardAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
            results = _run_kernel(_to_request(arguments, want_lse, True))
            _save(ctx, arguments, results)
            return results

        backward = staticmethod(_differentiate)

    return RegardAttention.apply


_EAGER = {want_lse: _eager_function(want_lse) for want_lse in (False, True)}


def prepare_constant_call(request: Request) -> Kind:
    """Autocast and PyTorch's random numbers, for a call that has no gradients. Gives its place."""
    refuse_gradients(request.function, request.arrays)
    request.arrays["q"] = _tensors.autocast(request.arrays["q"])
    if request.scalars.get("dropout") and "seed" not in request.scalars:
        request.arrays["seed"] = _draw_seed(request.arrays["q"])
    return gpu.place(request)


def run(request: Request) -> tuple[Any, Any, Any]:
    """`_library.forward` for tensors, with autocast, autograd and PyTorch's random numbers."""
    arrays = request.arrays
    if torch.is_autocast_enabled("cuda" if arrays["q"].is_cuda else "cpu"):
        arrays.update({name: _tensors.autocast(arrays[name]) for name in "qkv"})
    for name in arrays:
        if name not in DIFFERENTIABLE:
            refuse_gradient(request.function, name, arrays[name])
    if request.scalars.get("tolerance"):
        expected = "none with a tolerance: call it under torch.no_grad()"
        for name, array in arrays.items():
            refuse_gradient(request.function, name, array, expected, ValueError)
    if not (request.scalars.get("dropout") or needs_operator(request.function, arrays.values())):
        return _run_kernel(request)
    if not needs_operator(request.function, arrays.values(), for_gradients=False):
        call = _EAGER[request.want_lse]
    elif request.report is not None and request.scalars.get("tolerance"):
        raise ValueError(f"{request.function}: a report cannot be traced or compiled")
    else:
        call = operator
    out, lse, state = call(*to_arguments(request))
    return out, lse, state
