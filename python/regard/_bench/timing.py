"""Timing on a noisy machine: contestants take turns, and their best times are compared."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_IDLE_SECONDS = 0.02  # Longer than any contestant's threads spin after a call.
_TURN_SECONDS = 0.05
_FEWEST_TURNS = 3


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The best time."""
    spread: float
    """How far the median lies above the best, as a fraction of it."""


def race(
    contestants: Mapping[str, Callable[[], object]], seconds: float, idle: float = _IDLE_SECONDS
) -> dict[str, Timing]:
    """Alternates the contestants for about `seconds` in all."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    deadline = time.perf_counter() + seconds
    turns = 0
    while turns < _FEWEST_TURNS or time.perf_counter() < deadline:
        turns += 1
        for name, call in contestants.items():
            time.sleep(idle)
            turn_end = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < turn_end:
                call()
                times[name].append(time.perf_counter() - start)
    return {
        name: Timing(min(runs), statistics.median(runs) / min(runs) - 1)
        for name, runs in times.items()
    }
