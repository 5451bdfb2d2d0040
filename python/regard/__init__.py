"""Exact attention for CPUs. Importing this imports neither torch nor transformers."""

from regard._attention import additive_attention, attention, attention_varlen
from regard._backward import (
    Gradients,
    additive_attention_backward,
    attention_backward,
    attention_varlen_backward,
)
from regard._block_mask import BlockMask
from regard._cache import KVCache
from regard._core import CacheFullError
from regard._core import version as __version__
from regard._cpu import CpuInfo, cpu_info, set_num_threads
from regard._delta_rule import gated_delta_rule
from regard._inspection import AttentionStats, attention_stats, attention_weights
from regard._merge import merge
from regard._model.model import Model, ModelInfo
from regard._model.reply import Completion
from regard._positions import alibi_slopes, rope, sinusoidal
from regard._report.causes import (
    Activations,
    Attribution,
    ablate_heads,
    activations,
    attribute,
    patch_heads,
)
from regard._report.heads import HeadSummary
from regard._report.inspecting import inspect
from regard._report.report import HeadReport
from regard._skipping import SkipReport

__all__ = [
    "Activations",
    "AttentionStats",
    "Attribution",
    "BlockMask",
    "CacheFullError",
    "Completion",
    "CpuInfo",
    "Gradients",
    "HeadReport",
    "HeadSummary",
    "KVCache",
    "Model",
    "ModelInfo",
    "SkipReport",
    "__version__",
    "ablate_heads",
    "activations",
    "additive_attention",
    "additive_attention_backward",
    "alibi_slopes",
    "attention",
    "attention_backward",
    "attention_stats",
    "attention_varlen",
    "attention_varlen_backward",
    "attention_weights",
    "attribute",
    "cpu_info",
    "gated_delta_rule",
    "inspect",
    "merge",
    "patch_heads",
    "rope",
    "set_num_threads",
    "sinusoidal",
]
