"""Combining attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regard._kinds import Array
from regard._library import merge_into_new, named_parts
from regard._request import kind_of
from regard._scalars import refuse_type


def _listed(name: str, parts: Any) -> list[Any]:
    try:
        listed = list(parts)
    except TypeError:
        refuse_type("merge", name, parts, "a sequence of arrays")
    if not listed:
        raise ValueError(f"merge: {name} has 0 parts, expected at least 1")
    return listed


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
    kind = kind_of("merge", named_parts("outputs", parts) | named_parts("lses", sums))
    if isinstance(parts[0], np.ndarray):
        return merge_into_new(kind, parts, sums)
    from regard._torch import merge as on_tensors

    out, lse = on_tensors.run(parts, sums)
    return out, lse
