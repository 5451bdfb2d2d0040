"""Drop-in replacements for PyTorch's attention."""

# A saved program needs the operators that these register.
from regard._torch import attention as _attention  # noqa: F401
from regard._torch import calls as _calls
from regard._torch import delta_rule as _delta_rule  # noqa: F401
from regard._torch import merge as _merge  # noqa: F401
from regard._torch import rope as _rope  # noqa: F401
from regard.torch._flex import create_block_mask, flex_attention
from regard.torch._multihead import MultiheadAttention
from regard.torch._patch import patch
from regard.torch._sdpa import scaled_dot_product_attention

__all__ = [
    "MultiheadAttention",
    "call_counts",
    "create_block_mask",
    "flex_attention",
    "patch",
    "scaled_dot_product_attention",
]


def call_counts() -> dict[str, int]:
    """How many forward calls on torch tensors this process has made, by where they ran.

    The key "regard" counts those that ran on Regard's kernel, and is always there. Every other key
    starts with "pytorch: " and says why the calls were handed on.
    """
    return {"regard": 0, **_calls.call_counts}
