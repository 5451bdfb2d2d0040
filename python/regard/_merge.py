"""Combining attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from regard import _arrays, _core
from regard._kinds import Array, Kind, are_tensors
from regard._scalars import refuse_type


def _named(name: str, parts: Any) -> dict[str, Any]:
    try:
        return {f"{name}[{index}]": part for index, part in enumerate(parts)}
    except TypeError:
        refuse_type("merge", name, parts, "a sequence of arrays")


def merge(outputs: Sequence[Array] | Array, lses: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Combines the results of attention over disjoint sets of keys into the result over them all.

    Args:
        outputs: The parts' outputs, each (..., Dv).
        lses: Their log-sum-exps, each (...); or their states from `return_state`, each (..., 2),
            which stay exact under a huge bias. A part whose log-sum-exp is infinite is empty.

    Returns:
        The output, and its log-sum-exp or state. Give `sinks` to one of the parts only.
    """
    named_outputs, named_lses = _named("outputs", outputs), _named("lses", lses)
    if not named_outputs or not named_lses:
        raise ValueError(
            f"merge: {'lses' if named_outputs else 'outputs'} has 0 parts, expected at least 1"
        )
    kind: Kind = _arrays
    if are_tensors("merge", named_outputs | named_lses):
        from regard import _tensors

        _tensors.refuse_gradients("merge", named_outputs | named_lses)
        kind = _tensors
    parts = [kind.describe("merge", name, part) for name, part in named_outputs.items()]
    sums = [kind.describe("merge", name, part) for name, part in named_lses.items()]
    out, lse = kind.empty(parts[0][2], parts[0][1]), kind.empty(sums[0][2], sums[0][1])
    _core.merge(
        parts,
        sums,
        kind.describe("merge", "out", out),
        kind.describe("merge", "lse", lse),
        kind.executor(),
    )
    return out, lse
