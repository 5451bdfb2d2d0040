"""A linear layer in int8, from floats to floats, beside its instruction's peak."""

import functools
from collections.abc import Iterator

import numpy as np

from regard import _arrays, _core
from regard._bench.quantised.rows import Contest, Row
from regard._bench.timing import race
from regard._kinds import DTYPE_NUMBERS

_SHAPES = ((1024, 384, 1536), (512, 2048, 2048), (512, 2048, 8192), (509, 3000, 3000))
"""Rows, inputs and outputs."""


def measure_product(contest: Contest, seconds: float) -> Iterator[Row]:
    generator = np.random.default_rng(0)
    peak = functools.partial(_core.exercise, DTYPE_NUMBERS["int8"], 2_000_000, _arrays.executor())
    for rows, inputs, outputs in _SHAPES:
        weight, x = (generator.standard_normal((n, inputs), np.float32) for n in (outputs, rows))
        layer = _core.Int8Linear(_arrays.views(weight=weight))
        y = np.empty((rows, outputs), np.float32)
        arrays = _arrays.views(x=x, y=y)
        timings = race({"own": functools.partial(layer.forward, arrays), "peak": peak}, seconds)
        exact = x @ weight.T
        if not np.linalg.norm(y - exact) < 0.02 * np.linalg.norm(exact):
            raise ValueError(f"{contest.name} gives a wrong product")
        yield Row(
            contest.group,
            contest.weights,
            f"{rows} × {inputs} × {outputs}",
            "GOP/s",
            2 * rows * inputs * outputs / timings["own"].seconds / 1e9,
            {"peak": peak() / timings["peak"].seconds / 1e9},
            timings["own"].spread,
        )
