"""Attention and its log-sum-exp in plain torch, a block of query rows at a time.

Memory is linear in the length. It is the fallback where SDPA is none, and in float64 the oracle
that the kernels are checked against.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from b200_attn import _arguments, _pattern, _torch

_SCORES_PER_BLOCK = 2**24


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    diagonal: int | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_mask: Tensor | None = None,
    block_rows: int = 128,
    block_keys: int = 128,
    *,
    is_one_of_many: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output in the query's dtype, and the log-sum-exp in float32 or float64.

    With `diagonal`, query i sees keys 0 to i + diagonal. A row with no keys gives zeros and -inf.
    With `is_one_of_many`, even a lone block's scores are not kept for the backward pass.
    """
    leading = _arguments.leading_shape(query.shape, key.shape, value.shape, enable_gqa)
    q_len, kv_len = query.size(-2), key.size(-2)
    exact = torch.promote_types(query.dtype, torch.float32)
    key, value = key.to(exact), value.to(exact)
    if enable_gqa:
        key, value = (repeat_heads(tensor, query.size(-3)) for tensor in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    if mask is not None:
        _arguments.check_mask_shape(mask.shape, [*leading, q_len, kv_len])
        mask = torch.atleast_2d(mask)
    if block_mask is not None:
        scores = [*leading, q_len, kv_len]
        _pattern.check_block_mask(block_mask, block_rows, block_keys, scores, query.device)
        counts = _pattern.count_blocks(q_len, block_rows), _pattern.count_blocks(kv_len, block_keys)
        block_mask = block_mask.expand(*block_mask.shape[:-2], *counts) if q_len else None

    rows = max(1, _SCORES_PER_BLOCK // max(1, math.prod(leading) * kv_len))
    spans = _spans(q_len, rows, q_len if block_mask is None else block_rows)
    attend: Callable[..., tuple[Tensor, Tensor]] = _attend_block
    if (
        (len(spans) > 1 or is_one_of_many)
        and _arguments.needs_gradient(query, key, value, mask)
        and not _torch.is_func_transform_active()
    ):  # recompute the scores in the backward pass, or all the blocks' would be kept
        attend = _attend_checkpointed

    outs, lses = [], []
    for start, end in spans:
        block = query[..., start:end, :].to(exact) * scale
        out, lse = attend(
            block.expand(*leading, -1, -1),
            key,
            value,
            mask if mask is None or mask.size(-2) == 1 else mask[..., start:end, :],
            dropout_p,
            None if diagonal is None else diagonal + start,
            None if block_mask is None else block_mask[..., start // block_rows, :],
            block_keys,
        )
        outs.append(out.to(query.dtype))
        lses.append(lse)
    return torch.cat(outs, dim=-2).contiguous(), torch.cat(lses, dim=-1).contiguous()


def _spans(length: int, rows: int, period: int) -> list[tuple[int, int]]:
    """At least one range, each of at most `rows`. None crosses a multiple of `period`."""
    if length == 0:
        return [(0, 0)]
    spans = []
    for first in range(0, length, period):
        last = min(first + period, length)
        spans += [(start, min(start + rows, last)) for start in range(first, last, rows)]
    return spans


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.size(-3) in (1, heads):
        return tensor
    return tensor.repeat_interleave(heads // tensor.size(-3), dim=-3)


def _attend_checkpointed(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The two results leave the checkpoint as one tensor, so a backward pass goes through both.

    Otherwise what it recomputes for a result that has no gradient would never be freed.
    """

    def joined(*arguments: Any) -> Tensor:
        out, lse = _attend_block(*arguments)
        return torch.cat([out, lse.unsqueeze(-1)], dim=-1)

    both = checkpoint(joined, *arguments, use_reentrant=False)
    return both[..., :-1], both[..., -1]


def _attend_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    diagonal: int | None,
    kept_blocks: Tensor | None,  # the one row of the block mask that all these queries share
    block_keys: int,
) -> tuple[Tensor, Tensor]:
    # Autocast knows nothing of the meta device.
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
        scores = query @ key.mT
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if kept_blocks is not None:
            keys = torch.arange(scores.size(-1), device=scores.device)
            kept = kept_blocks.index_select(-1, keys // block_keys)
            scores = scores.where(kept.unsqueeze(-2), -math.inf)
            # The kernels never read a dropped block, whereas a weight of 0 would pass a NaN on.
            value = value.where(kept.unsqueeze(-1), 0)
        if diagonal is not None:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores = scores.where(visible.tril(diagonal), -math.inf)
        # A row with no keys is given finite scores, to keep NaN out of it and of its gradient.
        no_keys = scores.isneginf().all(dim=-1, keepdim=True)
        scores = scores.masked_fill(no_keys, 0)
        lse = scores.logsumexp(dim=-1, keepdim=True).masked_fill(no_keys, -math.inf)
        weights = torch.nn.functional.dropout(scores.softmax(dim=-1), dropout_p)
        return (weights @ value).masked_fill(no_keys, 0), lse.squeeze(-1)
