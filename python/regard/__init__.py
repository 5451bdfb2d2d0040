"""Exact attention for CPUs. Importing this imports neither torch nor transformers."""

from regard._attention import attention, attention_varlen
from regard._core import version as __version__
from regard._cpu import CpuInfo, cpu_info, set_num_threads
from regard._merge import merge

__all__ = [
    "CpuInfo",
    "__version__",
    "attention",
    "attention_varlen",
    "cpu_info",
    "merge",
    "set_num_threads",
]
