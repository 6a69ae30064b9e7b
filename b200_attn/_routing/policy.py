"""Why the drop-in leaves to SDPA a call that the kernels could serve."""

import math
from collections.abc import Callable

import torch

from b200_attn import _export, _strict, _torch, _warnings
from b200_attn._kernels import self_check, table
from b200_attn._pattern import count_blocks
from b200_attn._routing.call import Call
from b200_attn._tracing import always, outside_graph


def reason(call: Call) -> str | None:
    # Some hosts wrap every call in sdpa_kernel, so only this one choice is taken as a refusal.
    if not (
        _torch.is_cudnn_sdpa_enabled()
        or _torch.is_flash_sdpa_enabled()
        or _torch.is_efficient_sdpa_enabled()
    ):
        return "sdpa_kernel allows only the math backend"
    if call.is_traced and outside_graph(_export.wants_sdpa):
        return "torch.export is recording"  # its program must load where this package is missing
    # A graph that may meet other sizes gets the kernels: speed is not worth a guard.
    holds = always if call.is_traced else bool
    if not _strict.active and is_slower_than_sdpa(call, holds):
        return "SDPA is faster at this shape"
    return None


def late_reason(call: Call) -> str | None:
    """Asked of a valid call that a kernel can serve, since it may run that kernel's self-check."""
    if _strict.active:
        return None
    holds = always if call.is_traced else bool
    kind = call.needs(), holds(call.is_causal), call.wish()
    return outside_graph(_reason_from_self_check, call.device, *kind)


def _reason_from_self_check(
    device: torch.device,
    needs: table.Needs,
    is_causal: bool,
    wish_fields: tuple[object, ...] | None,
) -> str | None:
    """It looks at no length, so that a graph needs no guard, and agrees with eager code."""
    tuning = self_check.clearance(device, needs)
    if isinstance(tuning, str):
        return tuning  # left to the gate, a second try might serve the call whoever won the race
    wish = self_check.allowed_wish(device, needs, wish_fields)
    if (variant := self_check.slower_variant(device, needs, tuning, is_causal, wish)) is None:
        return None
    _warnings.warn_once(
        "b200_attn: on this GPU a kernel was slower than PyTorch's SDPA, so its calls are left to "
        "SDPA. b200_attn.stats() shows which. `python -m b200_attn tune` may help."
    )
    return f"SDPA was faster than {table.name(variant)} on this GPU"


def is_slower_than_sdpa(call: Call, holds: Callable[[bool], bool] = bool) -> bool:
    """Set from `python -m benchmarks.sweep` on an H200, which gave the speeds quoted.

    Each is the worst of its kind. The values are not known here, and may be peaked or wide.
    """
    q_len, kv_len = call.query_shape[-2], call.key_shape[-2]
    heads, is_small_head = math.prod(call.query_shape[:-2]), call.head_dim == 64
    if holds(q_len <= 512) and holds(heads >= 128):
        # The kernels compute at least 128 rows, and here no idle SM makes up for that: 0.82x.
        if holds(q_len <= 64) and (is_small_head or holds(kv_len > 384)):
            return True
        # With one tile for each head both are bound by memory, and there is nothing to win: 0.98x.
        if all(holds(length > 64) and holds(length <= 128) for length in (q_len, kv_len)):
            return True
        # Many short sequences are mostly set-up, unless they just fill a tile of 192 rows: 0.84x.
        if is_small_head and call.mask is None and (holds(q_len <= 128) or holds(q_len > 192)):
            return holds(kv_len <= 384) or (holds(call.is_causal) and holds(q_len <= 384))
    return call.mask is not None and _mask_costs_too_much(call, call.mask, heads, holds)


def _mask_costs_too_much(
    call: Call, mask: torch.Tensor, heads: int, holds: Callable[[bool], bool]
) -> bool:
    q_len, kv_len, is_small_head = call.query_shape[-2], call.key_shape[-2], call.head_dim == 64
    # A lone tile of keys has nothing to hide the reading of its mask behind: 0.78x.
    if holds(kv_len <= 128):
        return True
    # Small heads and few rows leave a mask that varies by row as the main work: 0.53x.
    varies_by_row = mask.dim() >= 2 and holds(mask.size(-2) > 1)
    if is_small_head and varies_by_row and holds(q_len <= 512):
        return True
    # SDPA pays for converting a bool mask, but uses any other as it is.
    if mask.dtype == torch.bool:
        return False
    # Rows that are not aligned cannot be staged, and a small head cannot hide their reading: 0.96x.
    if is_small_head and varies_by_row and holds(kv_len % 8 != 0):
        return True
    # These rows leave much of a second tile empty, and a short walk cannot make up for it: 0.94x.
    if varies_by_row and holds(q_len > 128) and holds(q_len <= 192) and holds(kv_len <= 512):
        return True
    # The passes over the mask take several microseconds, which a short call cannot win back: 0.66x.
    tiles = heads * count_blocks(q_len, 128) * count_blocks(kv_len, 128)
    return holds(tiles <= 1280) or (is_small_head and holds(kv_len <= 256))
