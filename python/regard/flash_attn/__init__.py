"""The functions of flash_attn 2.8. docs/flash-attn.md says what differs."""

import importlib.util
import sys

from regard.flash_attn import bert_padding, flash_attn_interface
from regard.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

__version__ = "2.8.3"
"""Of the interface that this follows. Code checks it before it uses a feature."""


def install() -> bool:
    """Makes `import flash_attn` give this module, unless the real package is there.

    Returns whether it now does.
    """
    this = sys.modules[__name__]
    if sys.modules.get("flash_attn") is None and importlib.util.find_spec("flash_attn") is None:
        sys.modules["flash_attn"] = this
        sys.modules["flash_attn.bert_padding"] = bert_padding
        sys.modules["flash_attn.flash_attn_interface"] = flash_attn_interface
    return sys.modules.get("flash_attn") is this
