"""A look-alike's call: to the kernels, or else to a release of flash-attn, if one is installed."""

import importlib
import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from b200_attn._arguments import needs_gradient
from b200_attn.integrations import _flash

FLASH_2, FLASH_3, FLASH_4 = "flash_attn", "flash_attn_interface", "flash_attn.cute"


def find(module: str, name: str) -> Any:
    """A function of one release, or None."""
    if torch.compiler.is_dynamo_compiling():  # which cannot import
        return getattr(sys.modules.get(module), name, None)
    try:
        return getattr(importlib.import_module(module), name, None)
    except Exception:  # a build for another torch or CUTLASS can raise anything
        return None


def attend(
    call: _flash.FlashCall,
    with_lse: bool,
    with_probabilities: bool = False,
    releases: Sequence[str] = (FLASH_2, FLASH_3, FLASH_4),
) -> Sequence[Any]:
    """The output, the log-sum-exp or None, and the probabilities if a release gives them.

    A row with no keys has -inf. The first of `releases` is the one that the look-alike stands for.
    """
    results = _by_library(call, with_lse, releases) if _is_for_the_library(call, with_lse) else None
    if results is None:
        if (reason := call.unserved_option()) is not None:
            raise _flash.needs_flash_attn(reason)
        if with_probabilities and call.dropout_p != 0:
            raise _flash.needs_flash_attn("return_attn_probs is set together with dropout_p")
        results = call.compute(with_lse)
        assert results is not None
    return results


def _is_for_the_library(call: _flash.FlashCall, with_lse: bool) -> bool:
    if call.unserved_option() is not None or call.dropout_p != 0:
        return True
    if needs_gradient(call.q, call.k, call.v, None):
        return with_lse or bool(call.options.get("deterministic")) or not call.has_kernel()
    # It has more head sizes and GPUs than we have, but no other devices or dtypes.
    is_half = call.q.dtype in (torch.bfloat16, torch.float16)
    return call.q.is_cuda and is_half and not call.has_kernel()


def _by_library(
    call: _flash.FlashCall, with_lse: bool, releases: Sequence[str]
) -> Sequence[Any] | None:
    """None if no release takes every option that the call uses."""
    has_offsets = call.is_packed or call.cu_seq_k is not None
    is_varlen = has_offsets or any(
        name in ("seqused_q", "seqused_k", "page_table") for name in call.unserved_options()
    )
    for module in releases:
        function = find(module, "flash_attn_varlen_func" if is_varlen else "flash_attn_func")
        if function is None:
            continue
        needed = _needed_arguments(call, module, releases[0], is_varlen, with_lse)
        accepted = inspect.signature(function).parameters
        if all(name in accepted for name in needed):
            hints = [name for name in _flash.HINTS if name in call.options and name in accepted]
            results = function(**needed, **{name: call.options[name] for name in hints})
            if not with_lse:
                return [results if isinstance(results, Tensor) else results[0], None]
            out, lse, *rest = results
            return [out, lse.masked_fill(lse.isposinf(), -math.inf), *rest]
    return None


def _needed_arguments(
    call: _flash.FlashCall, module: str, original: str, is_varlen: bool, with_lse: bool
) -> dict[str, Any]:
    needed = {name: call.options[name] for name in call.unserved_options()}
    needed.update(q=call.q, k=call.k, v=call.v, softmax_scale=call.scale, causal=call.is_causal)
    if is_varlen:
        needed.update(cu_seqlens_q=call.cu_seq_q, cu_seqlens_k=call.cu_seq_k)
    if call.has_window():
        needed["window_size"] = tuple(_spelled(side, module, original) for side in call.window)
    if call.dropout_p != 0:
        needed["dropout_p"] = call.dropout_p
    if with_lse:
        needed["return_lse" if module == FLASH_4 else "return_attn_probs"] = True
    return needed


def _spelled(side: int | None, module: str, original: str) -> int | None:
    """A window's side that has no limit is None to FlashAttention 4, and negative to the others."""
    if module != FLASH_4:
        return -1 if side is None else side
    return None if side is not None and side < 0 and original != FLASH_4 else side
