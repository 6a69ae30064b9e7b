"""The one call of the C++ op. Only the gate and the self-check's probes come here."""

import torch
from torch import Tensor

from b200_attn import _arguments
from b200_attn._kernels import table  # it loads the extension, which defines the op
from b200_attn._pattern import Pattern

# The stable ABI does not carry an exception's type, so it is told from how the message begins.
_OUT_OF_MEMORY = "CUDA out of memory"
_ARGUMENTS = ("query", "key", "value", "attn_mask", "scale", "block_", "cu_seq_")

_forward = torch.ops.b200_attn._forward.default
_NO_PATTERN = tuple(Pattern())


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    with_lse: bool,
    pattern: Pattern | None = None,
    tuning: int = table.DEFAULT,
    prefers_eight_bits: bool = False,
    pinned: bool = False,
    least_density: float | None = None,
    tally: int | None = None,
) -> tuple[Tensor, Tensor | None, int, int]:
    """The output, the log-sum-exp if asked for, the inputs copied, and the kernel's index.

    A `pinned` call gets the variant that it prefers, even where another would be faster. With
    `least_density` it is a fork all the same, if it is masked and gets 8 bits. A fork gives the
    index of its 8-bit kernel, and counts which one ran in the tally at the place `tally`.
    """
    try:
        # Each argument costs time.
        if pattern is None and not (tuning or prefers_eight_bits or pinned):
            return _forward(query, key, value, mask, causal, scale, with_lse)
        for_forks = (least_density, tally) if prefers_eight_bits else ()
        rest = *(pattern or _NO_PATTERN), tuning, int(prefers_eight_bits), pinned, *for_forks
        return _forward(query, key, value, mask, causal, scale, with_lse, *rest)
    except (RuntimeError, ValueError) as error:
        if str(error).startswith(_OUT_OF_MEMORY):
            raise torch.OutOfMemoryError(str(error)) from None
        if str(error).startswith(_ARGUMENTS):
            raise _arguments.InvalidArgument(str(error)) from None
        raise
