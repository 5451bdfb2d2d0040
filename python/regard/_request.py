"""One call of attention, on its way from a public function or an adapter to the library."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from regard import _arrays
from regard._block_mask import BlockMask
from regard._kinds import Kind, is_tensor
from regard._library import Request, forward
from regard._options import OPTIONS
from regard._scalars import refuse_type

_tensor_kind: Kind | None = None
direct: Any = None
"""The module `regard._torch.direct`, once a call on tensors has made importing torch free."""


def _load_torch() -> Kind:
    import regard._torch.direct
    import regard._torch.tensors

    global _tensor_kind, direct
    if not sys.modules["torch"].compiler.is_compiling():
        _tensor_kind, direct = regard._torch.tensors, regard._torch.direct
    return regard._torch.tensors


def kind_of(function: str, arrays: dict[str, Any]) -> Kind:
    """These must be all torch tensors or all NumPy arrays."""
    first = next(iter(arrays))
    tensors = is_tensor(arrays[first])
    array_type = sys.modules["torch"].Tensor if tensors else np.ndarray
    for name, array in arrays.items():
        if not isinstance(array, array_type):
            kind = "a torch tensor" if tensors else "a NumPy array"
            expected = (
                "a NumPy array or a torch tensor" if name == first else f"{kind} like {first}"
            )
            refuse_type(function, name, array, expected)
    return (_tensor_kind or _load_torch()) if tensors else _arrays


def make_request(
    function: str, inputs: dict[str, Any], required: dict[str, Any], **options: Any
) -> Request:
    """Sorts arguments into scalars and arrays. `inputs` are arrays of one kind, and `required` and
    the options that are arrays are made that kind."""
    kind = kind_of(function, inputs)
    arrays, first = dict(inputs), next(iter(inputs.values()))
    scalars: dict[str, Any] = {}
    for name, value in required.items():
        if value is None:
            refuse_type(function, name, value, "an array")
        arrays[name] = kind.adopt(function, name, value, first)
    for name, value in options.items():
        option = OPTIONS[name]
        if value is None or value is option.default:
            continue
        checked = option.check(function, name, value)
        if isinstance(checked, BlockMask):
            arrays[name] = checked._words_like(tensor=kind is not _arrays)
        elif checked is not None:
            scalars[name] = checked
        else:
            arrays[name] = kind.adopt(function, name, value, first)
    wants = scalars.pop("return_lse", False), scalars.pop("return_state", False)
    report = scalars.pop("report", None)
    return Request(function, arrays, scalars, report=report, want_lse=wants[0], want_state=wants[1])


def results_asked_for(request: Request, out: Any, lse: Any, state: Any) -> Any:
    """The output alone, or a tuple of it and whichever of the others were asked for."""
    if request.want_lse:
        return (out, lse, state) if request.want_state else (out, lse)
    return (out, state) if request.want_state else out


def run(request: Request) -> Any:
    if isinstance(request.arrays["q"], np.ndarray):
        out, lse, state = forward(_arrays, request)
    else:
        import regard._torch.attention

        out, lse, state = regard._torch.attention.run(request)
    return results_asked_for(request, out, lse, state)
