"""The options of attention, each declared once. docs/attention.md defines what they mean.

The public functions get their signatures and their docs from here, and PyTorch's operator its
arguments. src/attention/options.h has the same names.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, TypeVar, get_args

import numpy as np

from regard._block_mask import BlockMask
from regard._kinds import ArrayLike
from regard._scalars import flag, integer, number, refuse_type, window_sides
from regard._skipping import SkipReport

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _array(function: str, name: str, value: object) -> None:
    if isinstance(value, BlockMask):
        refuse_type(function, name, value, "an array: give a BlockMask as blocks=")


def _integer_or_array(function: str, name: str, value: object) -> int | None:
    if isinstance(value, (int, np.integer)):
        return integer(function, name, value)
    _array(function, name, value)
    return None


def _seed(function: str, name: str, value: object) -> int:
    return integer(function, name, value, 0, 2**64 - 1)


def _window(function: str, _name: str, value: object) -> tuple[int | None, int | None]:
    return window_sides(function, value)


def _blocks(function: str, name: str, value: object) -> BlockMask:
    if type(value).__module__.startswith("torch.") and type(value).__name__ == "BlockMask":
        raise TypeError(
            f"{function}: {name} is PyTorch's BlockMask, expected a regard.BlockMask: "
            "make one from the same rule with regard.BlockMask.from_predicate"
        )
    if not isinstance(value, BlockMask):
        refuse_type(function, name, value, "a BlockMask")
    return value


def _report(function: str, name: str, value: object) -> SkipReport:
    if not isinstance(value, SkipReport):
        refuse_type(function, name, value, "a SkipReport")
    return value


def precision(function: str, name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse_type(function, name, value, '"exact" or "int8"')
    if value not in ("exact", "int8"):
        raise ValueError(f'{function}: {name} is {value!r}, expected "exact" or "int8"')
    return str(value)


@dataclass(frozen=True)
class Option:
    doc: str
    check: Callable[[str, str, Any], Any] = _array
    """Gives the value as the library takes it, or None if it is to be read as an array."""
    default: Any = None
    differentiable: bool = False


class _Scale(TypedDict, total=False):
    scale: Annotated[float | None, Option("Multiplies q·k. The default is 1/√D.", number)]


class _Positions(TypedDict, total=False):
    causal: Annotated[bool, Option("A query sees no key after its own position.", flag, False)]
    window: Annotated[
        tuple[int | None, int | None] | None,
        Option(
            "(left, right): position p sees keys p - left to p + right. None leaves a side open.",
            _window,
        ),
    ]
    query_offset: Annotated[
        "int | ArrayLike | None",
        Option(
            "Query i stands at position i + query_offset. An integer or (B,). The default is "
            "Lk - Lq, as decoding needs; PyTorch's alignment is 0.",
            _integer_or_array,
        ),
    ]


class _Dense(TypedDict, total=False):
    key_lengths: Annotated["ArrayLike | None", Option("(B,). The keys from there on are hidden.")]
    mask: Annotated[
        "ArrayLike | None", Option("Boolean, broadcast to (..., H, Lq, Lk). True keeps a key.")
    ]
    bias: Annotated[
        "ArrayLike | None",
        Option(
            "Added to the scores, broadcast to (..., H, Lq, Lk). -inf hides a key.",
            differentiable=True,
        ),
    ]


class _Scores(TypedDict, total=False):
    softcap: Annotated[
        float | None,
        Option("Limits scores to softcap · tanh(s / softcap), before the bias.", number),
    ]
    alibi_slopes: Annotated[
        "ArrayLike | None",
        Option("(H,) or (B, H). Subtracts slope · |position - key index|.", differentiable=True),
    ]
    relative_bias: Annotated[
        "ArrayLike | None",
        Option(
            "(H, 2R + 1). Adds entry R + clamp(key index - position, -R, R) of the head's row.",
            differentiable=True,
        ),
    ]
    sinks: Annotated[
        "ArrayLike | None",
        Option(
            "(H,) or (B, H). A logit that joins the softmax denominator only.", differentiable=True
        ),
    ]


class _Dropout(TypedDict, total=False):
    dropout: Annotated[
        float,
        Option(
            "The probability that a weight is cleared. The others are divided by 1 - dropout.",
            number,
            0.0,
        ),
    ]
    seed: Annotated[
        int | None,
        Option(
            "Fixes which weights dropout clears. NumPy arrays need one; for tensors the default "
            "is drawn from PyTorch's generator.",
            _seed,
        ),
    ]


class _Blocks(TypedDict, total=False):
    blocks: Annotated[
        BlockMask | None, Option("A sparse pattern. The time follows its visible blocks.", _blocks)
    ]


class _Approximate(TypedDict, total=False):
    tolerance: Annotated[
        float,
        Option(
            "Lets the call leave out keys that have at most this much of a row's weight in all. "
            "The output moves by at most tolerance · max|v|. It has no gradient.",
            number,
            0.0,
        ),
    ]
    report: Annotated[SkipReport | None, Option("Is told how much the tolerance skipped.", _report)]
    precision: Annotated[
        Literal["exact", "int8"],
        Option(
            '"int8" lets the call round its operands to 8 bits, where that is faster. Outputs '
            "move by 1 or 2%, and by more where scores are large. It has no gradient.",
            precision,
            "exact",
        ),
    ]


class _Results(TypedDict, total=False):
    return_lse: Annotated[
        bool, Option("Also return each row's log-sum-exp, (..., H, Lq).", flag, False)
    ]
    return_state: Annotated[
        bool,
        Option(
            "Also return each row's largest score m and its sum of exp(s - m), (..., H, Lq, 2).",
            flag,
            False,
        ),
    ]


class DenseOptions(_Scale, _Positions, _Dense, _Scores, _Dropout, _Blocks, _Approximate, _Results):
    """Those of `attention`, which are all."""


class RaggedOptions(_Scale, _Positions, _Scores, _Dropout, _Approximate, _Results):
    """For packed and paged batches."""


class AdditiveOptions(_Positions, _Dense, _Scores, _Dropout, _Blocks, _Results):
    pass


class InspectionOptions(_Scale, _Positions, _Dense, _Scores, _Blocks):
    pass


OPTIONS: dict[str, Option] = {
    name: get_args(hint)[1] for name, hint in DenseOptions.__annotations__.items()
}
_RELEASED = (*"qkv", "bias", "sinks", "w")  # Saved programs have them in this order.
DIFFERENTIABLE = (
    *_RELEASED,
    *(name for name, option in OPTIONS.items() if option.differentiable and name not in _RELEASED),
)


def defaults_of(options: type) -> dict[str, Any]:
    return {name: OPTIONS[name].default for name in options.__annotations__}


def refuse_unknown(function: str, given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def spelled_out(options: type) -> Callable[[_Function], _Function]:
    """Shows a function's `**options` one by one, in its signature and where its docs name them."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        keywords = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=OPTIONS[name].default,
                annotation=get_args(hint)[0],
            )
            for name, hint in options.__annotations__.items()
        ]
        *fixed, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=fixed + keywords)
        docs = (
            textwrap.fill(f"{each.name}: {OPTIONS[each.name].doc}", 92, subsequent_indent=" " * 4)
            for each in keywords
        )
        listed = textwrap.indent("\n".join(docs), " " * 4)
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("    **options", listed)
        return function

    return decorate
