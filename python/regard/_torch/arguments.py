"""A Request as the flat arguments of an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._library import Request
from regard._options import DIFFERENTIABLE, OPTIONS, precision
from regard._scalars import flag, integer, number
from regard._torch import gpu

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
_SCALAR_TYPES: dict[Any, str] = {
    number: "float?",
    flag: "bool?",
    integer: "SymInt?",
    precision: "str?",
}
_LATER = {
    f"scalar_{name}" if option.check in _SCALAR_TYPES else name: _SCALAR_TYPES.get(
        option.check, "Tensor?"
    )
    for name, option in OPTIONS.items()
    if name not in (*_FIRST, *_NO_ARGUMENTS) and f"scalar_{name}" not in _FIRST
}
SCHEMA = ", ".join(
    [
        *(f"{kind} {name}" for name, kind in _FIRST.items()),
        *(f"{kind} {name}=None" for name, kind in _LATER.items()),
    ]
)
_NAMES = (*_FIRST, *_LATER)
PLACE = {name: place for place, name in enumerate(_NAMES)}
ARRAYS = {name: PLACE[name] for name, kind in (_FIRST | _LATER).items() if kind == "Tensor?"}
_SCALARS = {name.removeprefix("scalar_"): PLACE[name] for name in _NAMES if "scalar_" in name}
VARIABLES = [ARRAYS[name] for name in DIFFERENTIABLE]
"""The places of the arguments that have derivatives."""


def draw_seed(q: Tensor) -> Tensor:
    return torch.randint(-(2**62), 2**62, (), device=q.device if q.is_cuda else "cpu")


def to_arguments(request: Request) -> list[Any]:
    arguments: list[Any] = [None] * len(_NAMES)
    for name, array in request.arrays.items():
        arguments[ARRAYS[name]] = array
    for name, value in request.scalars.items():
        if name == "window":
            arguments[_SCALARS["left"]], arguments[_SCALARS["right"]] = value
        elif name == "seed":
            arguments[ARRAYS[name]] = torch.tensor(value - gpu.SEED_BIAS, device="cpu")
        else:
            arguments[_SCALARS[name]] = value
    if request.scalars.get("dropout") and "seed" not in request.scalars:
        arguments[ARRAYS["seed"]] = draw_seed(request.arrays["q"])
    arguments[PLACE["function"]] = request.function
    arguments[PLACE["heads_inner"]] = request.heads_inner
    return arguments


def to_request(
    arguments: Sequence[Any], want_lse: bool = False, want_state: bool = False
) -> Request:
    # The dispatcher leaves out trailing defaults.
    given: tuple[Any, ...] = (*arguments, *[None] * len(_LATER))
    arrays = {name: given[at] for name, at in ARRAYS.items() if given[at] is not None}
    scalars = {name: given[at] for name, at in _SCALARS.items() if given[at] is not None}
    scalars["window"] = scalars.pop("left", None), scalars.pop("right", None)
    function, heads_inner = given[PLACE["function"]], given[PLACE["heads_inner"]]
    return Request(function, arrays, scalars, heads_inner, None, want_lse, want_state)
