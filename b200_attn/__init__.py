"""Exact attention for NVIDIA Blackwell and Hopper GPUs, in place of PyTorch's SDPA.

    import b200_attn

    b200_attn.patch(pipe)  # a diffusers pipeline or a module; patch() is for the whole process
    video = pipe("A fox trots through fresh snow").frames[0]
    print(b200_attn.stats())  # which calls the kernels served, and why not the others

    out = b200_attn.attention(q, k, v)  # or call by call, with SDPA's arguments

Both take `precision="8bit"` and `sparse`, which are faster and less accurate; see `patch`.
`b200_attn.integrations` has adapters for other libraries, and `python -m b200_attn check` tests the
kernels on your GPU.
"""

from b200_attn import _compat, integrations, masks  # noqa: F401  (stored files need _compat's names)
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
from b200_attn._sol import Sol
from b200_attn._stats import Row, Stats, stats
from b200_attn._strict import UnsupportedAttention, strict

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "InvalidArgument",
    "Patch",
    "Row",
    "Sol",
    "Stats",
    "UnsupportedAttention",
    "__version__",
    "attention",
    "attention_varlen",
    "attention_with_lse",
    "explain",
    "integrations",
    "keep_in_export",
    "masks",
    "patch",
    "sdpa",
    "stats",
    "strict",
    "unpatch",
]
