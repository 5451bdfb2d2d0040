"""The process's memory, as Linux counts it."""

import re
from pathlib import Path


def megabytes(field: str = "VmHWM") -> float:
    """The peak, or with "VmRSS" what is resident now. getrusage's peak may be the parent's."""
    found = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e6


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
