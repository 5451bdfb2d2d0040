"""Combining attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regard import _core
from regard._kinds import Array, Kind, kind_of
from regard._scalars import refuse_type


def _listed(name: str, parts: Any) -> list[Any]:
    try:
        listed = list(parts)
    except TypeError:
        refuse_type("merge", name, parts, "a sequence of arrays")
    if not listed:
        raise ValueError(f"merge: {name} has 0 parts, expected at least 1")
    return listed


def _named(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": part for index, part in enumerate(parts)}


def describe_parts(kind: Kind, name: str, parts: Sequence[Any]) -> list[Any]:
    return [kind.describe("merge", each, part) for each, part in _named(name, parts).items()]


def merge_into_new(kind: Kind, outputs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    parts, sums = describe_parts(kind, "outputs", outputs), describe_parts(kind, "lses", lses)
    out, lse = kind.empty(parts[0][2], parts[0][1]), kind.empty(sums[0][2], sums[0][1])
    _core.merge([parts, sums, describe_parts(kind, "results", [out, lse])], kind.executor())
    return out, lse


def merge(outputs: Sequence[Array] | Array, lses: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Combines the results of attention over disjoint sets of keys into the result over them all.

    Args:
        outputs: The parts' outputs, each (..., Dv).
        lses: Their log-sum-exps, each (...); or their states from `return_state`, each (..., 2),
            which stay exact under a huge bias. A part whose log-sum-exp is infinite is empty.

    Returns:
        The output, and its log-sum-exp or state. Give `sinks` to one of the parts only.
    """
    parts, sums = _listed("outputs", outputs), _listed("lses", lses)
    kind = kind_of("merge", _named("outputs", parts) | _named("lses", sums))
    if isinstance(parts[0], np.ndarray):
        return merge_into_new(kind, parts, sums)
    from regard._ops import merge as on_tensors

    out, lse = on_tensors.run(parts, sums)
    return out, lse
