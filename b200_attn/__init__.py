"""Exact attention for NVIDIA Blackwell and Hopper GPUs, in place of PyTorch's SDPA."""

from b200_attn import _compat, masks  # noqa: F401  (stored files need _compat's names)
from b200_attn._arguments import InvalidArgument
from b200_attn._functional import (
    Explanation,
    attention,
    attention_varlen,
    attention_with_lse,
    explain,
    sdpa,
)
from b200_attn._patch.claims import Patch, patch, unpatch
from b200_attn._scope import keep_in_export
from b200_attn._stats import Row, Stats, stats
from b200_attn._strict import UnsupportedAttention, strict

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "InvalidArgument",
    "Patch",
    "Row",
    "Stats",
    "UnsupportedAttention",
    "__version__",
    "attention",
    "attention_varlen",
    "attention_with_lse",
    "explain",
    "keep_in_export",
    "masks",
    "patch",
    "sdpa",
    "stats",
    "strict",
    "unpatch",
]
