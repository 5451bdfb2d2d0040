"""What a tolerance saved."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from regard import _core

_adding = threading.Lock()


@dataclass(kw_only=True)
class SkipReport:
    """Give one as `report=`. Each call with a tolerance adds to it."""

    tiles: int = 0
    skipped: int = 0
    bound: float = 0.0
    """No row lost more of its weight than this. It is at most the tolerance."""

    @property
    def share(self) -> float:
        """Of the tiles, those that were skipped."""
        return self.skipped / max(self.tiles, 1)


@contextlib.contextmanager
def reporting(scalars: dict[str, Any], report: SkipReport) -> Iterator[dict[str, Any]]:
    """Gives `scalars` with a report for one call, which joins `report` afterwards."""
    own = _core.SkipReport()
    yield scalars | {"report": own}
    with _adding:
        report.tiles += own.tiles
        report.skipped += own.skipped
        report.bound = max(report.bound, own.bound)
