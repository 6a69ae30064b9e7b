"""The gate that every launch passes, and the ops that graphs hold.

`b200_attn::attention` is for ordinary calls, and csrc/bindings/ops.cpp defines its schema.
`b200_attn::_patterned` also takes a `Pattern`, and `b200_attn::_eight_bit` is the same for the
calls that ask for 8 bits. For speed, eager calls go straight to the gate.
"""

import functools
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from b200_attn import _arguments, _packed, _pattern, _precision, _stats
from b200_attn._backends import blockwise, fallback, sdpa, strides
from b200_attn._kernels import launch, self_check, tallies
from b200_attn._pattern import Pattern

_WITH_PATTERN = (
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, "
    "bool with_lse, bool lower_right, Tensor? block_mask, int block_rows, int block_keys, "
    "Tensor? cu_seq_q, Tensor? cu_seq_k) -> (Tensor, Tensor)"
)
torch.library.define("b200_attn::_patterned", _WITH_PATTERN)
torch.library.define("b200_attn::_eight_bit", _WITH_PATTERN)


class Withheld(Exception):
    """The gate is shut, for the reason that is the message."""


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    with_lse: bool,
    pattern: Pattern | None,
    signature: _stats.Signature,
    precision: str,
    earlier_copies: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """The gate: launches and counts a call, if its kernel has passed the self-check."""
    query_shape, _, dtype, _, masked, _ = signature
    block_rows = 0 if pattern is None else _pattern.rows_of_blocks(pattern)
    needs = dtype, query_shape[-1], masked, block_rows
    tuning = self_check.clearance(query.device, needs)
    if isinstance(tuning, str):
        raise Withheld(tuning)
    prefers_eight_bits = precision != _precision.EXACT and self_check.allows_eight_bits(
        query.device, needs
    )
    tally = place = None
    if prefers_eight_bits and (masked or block_rows):
        tally = tallies.find(query.device, needs, signature)
        place = tally.place
    arguments = query, key, value, mask, causal, scale, with_lse, pattern
    out, lse, copies, kernel_index = launch.launch(
        *arguments, tuning, prefers_eight_bits, tally=place
    )
    if tally is not None and kernel_index == tally.eight_bit_kernel:
        _stats.count_fork(signature, tally, earlier_copies + copies)
    else:
        _stats.count(signature, kernel_index, earlier_copies + copies)
    return out, lse


def _attention(
    precision: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    *pattern_fields: Any,
) -> tuple[Tensor, Tensor]:
    if _arguments.needs_gradient(query, key, value, attn_mask):
        raise ValueError(
            "query, key, value or attn_mask requires a gradient, and this op has no backward pass. "
            "b200_attn.attention sends such calls to SDPA."
        )
    _check_rank(query)
    pattern = Pattern(*pattern_fields) if pattern_fields else None
    words = "" if pattern is None else _pattern.in_words(pattern)
    signature = query.shape, key.shape, query.dtype, is_causal, attn_mask is not None, words
    arguments = query, key, value, attn_mask, is_causal, scale, with_lse, pattern
    try:
        out, lse = run(*arguments, signature, precision)
    except Withheld as withheld:
        fallback.report(signature, str(withheld), warn=query.is_cuda)
        out, lse = _without_kernels(*arguments)
    return out, query.new_empty(0, dtype=torch.float32) if lse is None else lse


def _without_kernels(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    pattern: Pattern | None,
) -> tuple[Tensor, Tensor | None]:
    """The op's results, with the dtypes and strides that its fake has promised the graph."""
    _arguments.check_types(query, key, value, mask)
    _arguments.check_shapes(query.shape, key.shape, value.shape, enable_gqa=True)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    is_grouped = key.size(1) != query.size(1) or value.size(1) != query.size(1)
    arguments = query, key, value, mask, 0.0, is_causal, scale, is_grouped
    with torch.autocast(query.device.type, enabled=False):
        if with_lse or pattern is not None:
            out, lse = blockwise.attend(*arguments, pattern, may_use_op=False)
        else:
            out, lse = sdpa.attend(*arguments), None
    return strides.empty_output(query).copy_(out), lse if with_lse else None


def _fake_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    *pattern_fields: Any,
) -> tuple[Tensor, Tensor]:
    # One meta tensor among real ones leads here too, and must not get an unwritten result.
    _arguments.check_types(query, key, value, attn_mask)
    for name, field in zip(Pattern._fields, pattern_fields, strict=False):
        if isinstance(field, Tensor) and field.device != query.device:
            raise _arguments.InvalidArgument(f"{name} must be on the device of query")
    _check_rank(query)
    lse = query.new_empty(query.shape[:3] if with_lse else 0, dtype=torch.float32)
    return strides.empty_output(query), lse


def _check_rank(query: Tensor) -> None:
    if query.dim() != 4:
        raise _arguments.InvalidArgument(f"query must have 4 dimensions, not {query.dim()}")


def _flops(query: Tensor, key: Tensor, *others: Any, **kwargs: object) -> int:
    """Two matrix products, whatever is masked, as PyTorch counts SDPA's."""
    total_q, total_k = query.size(2), key.size(2)
    *_, cu_seq_q, cu_seq_k = Pattern(*others[5:])
    if cu_seq_q is None or cu_seq_k is None:
        scores = total_q * total_k
    elif type(cu_seq_q) is not Tensor or cu_seq_q.is_meta:  # no values: take equal lengths
        scores = total_q * total_k // torch.sym_max(cu_seq_q.size(0) - 1, 1)
    else:
        q_lens, kv_lens = (
            [max(end - begin, 0) for begin, end in pairwise(offsets)]
            for offsets in _packed.bounds(cu_seq_q, cu_seq_k, total_q, total_k)
        )
        scores = sum(q_len * kv_len for q_len, kv_len in zip(q_lens, kv_lens, strict=True))
    return 4 * math.prod(query.shape[:2]) * scores * query.size(3)


for _name, _wish in (
    ("attention", _precision.EXACT),
    ("_patterned", _precision.EXACT),
    ("_eight_bit", _precision.EIGHT_BIT),
):
    _implementation = functools.partial(_attention, _wish)
    torch.library.impl(f"b200_attn::{_name}", "CompositeExplicitAutograd", _implementation)
    torch.library.register_fake(f"b200_attn::{_name}", _fake_attention)
    register_flop_formula(getattr(torch.ops.b200_attn, _name), get_raw=True)(_flops)
