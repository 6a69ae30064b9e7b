"""Packed sequences in plain torch, one at a time. Unlike the kernels it reads the offsets."""

from itertools import pairwise

import torch
from torch import Tensor

from b200_attn import _arguments, _blockwise, _pattern


def _require_order(name: str, offsets: Tensor, tensor_name: str, total: int) -> None:
    """The rule of csrc/helpers/list_sequences.cu: the first offset that falls begins the tail."""
    previous = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    has_fallen = (offsets < previous).cummax(0).values
    _arguments.require_values(
        torch.where(has_fallen, (offsets == 0) | (offsets == -1), offsets <= total).all(),
        f"{name} must be in order and within the {total} rows of {tensor_name}, but for a tail of "
        "0 or -1",
    )


def assert_offsets(pattern: _pattern.Pattern, query: Tensor, key: Tensor) -> None:
    """It checks them where they lie, if there are any."""
    if pattern.cu_seq_q is not None and pattern.cu_seq_k is not None:
        _require_order("cu_seq_q", pattern.cu_seq_q, "query", query.size(2))
        _require_order("cu_seq_k", pattern.cu_seq_k, "key", key.size(2))


def bounds(
    cu_seq_q: Tensor, cu_seq_k: Tensor, total_q: int, total_k: int
) -> tuple[list[int], list[int]]:
    """The offsets, checked on the host, with an unused tail made to repeat the last one."""
    cu_seq_q, cu_seq_k = cu_seq_q.cpu(), cu_seq_k.cpu()
    _require_order("cu_seq_q", cu_seq_q, "query", total_q)
    _require_order("cu_seq_k", cu_seq_k, "key", total_k)
    q_bounds, kv_bounds = (each.clamp(min=0).cummax(0).values for each in (cu_seq_q, cu_seq_k))
    return q_bounds.tolist(), kv_bounds.tolist()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """`_blockwise.attention` for each sequence of these [1, H, total, D] tensors."""
    _pattern.check_offsets(cu_seq_q, cu_seq_k, query.device)
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "b200_attn: no kernel serves this call of attention_varlen, and its fallback reads the "
            "offsets on the host, which a CUDA graph cannot capture. stats() gives the reason."
        )
    q_bounds, kv_bounds = bounds(cu_seq_q, cu_seq_k, query.size(2), key.size(2))
    queries = _cut(query, q_bounds)
    keys, values = _cut(key, kv_bounds), _cut(value, kv_bounds)
    for pieces in (keys, values):  # the rows before the first offset and after the last have none
        pieces[0] = pieces[-1] = pieces[0][:, :, :0]

    outs, lses = [], []
    for rows, its_keys, its_values in zip(queries, keys, values, strict=True):
        diagonal = its_keys.size(2) - rows.size(2) if is_causal else None
        out, lse = _blockwise.attention(
            rows, its_keys, its_values, None, 0.0, diagonal, scale, True, is_one_of_many=True
        )
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs, dim=2).contiguous(), torch.cat(lses, dim=2).contiguous()


def _cut(tensor: Tensor, offsets: list[int]) -> list[Tensor]:
    """The rows before the first offset, between each two, and after the last."""
    spans = pairwise([0, *offsets, tensor.size(2)])
    # The gradient of every slice would be as large as the tensor.
    return list(tensor.split([end - begin for begin, end in spans], dim=2))
