"""Sol-Attn in plain torch, a block of query rows at a time, in memory linear in the length."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from b200_attn import _arguments, _blockwise, _sol
from b200_attn._sol import BLOCK

_VARIANCE_FLOOR = 1e-6 * math.log(2) ** 2  # the published one is for scores in base-2 units


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    enable_gqa: bool,
    tau: float,
    sink_start: int,
    sink_stop: int,
    dense_rows: bool,
) -> tuple[Tensor, Tensor]:
    """The results of `_blockwise.attention`, for a call that `sparsity.add` has accepted."""
    length = key.size(-2)
    _, sink_start, sink_stop, _ = _sol.placed((tau, sink_start, sink_stop, dense_rows), length)
    if length == 0:
        return _blockwise.attention(query, key, value, mask, 0.0, None, scale, enable_gqa)
    if scale is None:
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    if enable_gqa:
        key, value = (_blockwise.repeat_heads(each, query.size(-3)) for each in (key, value))
    leading = _arguments.leading_shape(query.shape, key.shape, value.shape, False)
    live = torch.ones(1, length, dtype=torch.bool, device=key.device)
    if mask is not None:
        _arguments.check_mask_shape(mask.shape, [*leading, length, length])
        live = live & torch.atleast_2d(mask)[..., :1, :]

    # Each block's mean becomes one more key, which weighs as much as the keys that it stands for.
    given, exact = key.dtype, torch.promote_types(query.dtype, torch.float32)
    key, value = (each.to(exact).where(live.mT, 0) for each in (key, value))
    counts = _block_sums(live.mT.to(exact))
    key_means = (_block_sums(key) / counts.clamp(min=1)).to(given).to(exact)  # as NVIDIA rounds
    key = torch.cat([key, key_means], dim=-2)
    value = torch.cat([value, _block_sums(value) / counts.clamp(min=1)], dim=-2)
    key_bias, mean_bias = live.to(exact).log(), counts.mT.log()

    is_live = counts > 0
    live_blocks = is_live.sum(dim=-2, keepdim=True).clamp(min=1)
    centred = (key_means - key_means.sum(dim=-2, keepdim=True) / live_blocks).where(is_live, 0)
    variance = centred.square().sum(dim=-2, keepdim=True) / live_blocks
    blocks = torch.arange(counts.size(-2), device=key.device)
    sinks = range(sink_start // BLOCK, -(-sink_stop // BLOCK))
    is_sink = (blocks >= sinks.start) & (blocks < sinks.stop)

    results = []
    for index, rows in enumerate(query.split(BLOCK, dim=-2)):
        mean = scale * rows.to(exact).mean(dim=-2, keepdim=True)
        sigma = ((mean.square() * variance).sum(dim=-1, keepdim=True) + _VARIANCE_FLOOR).sqrt()
        kept = (mean * centred).sum(dim=-1).unsqueeze(-2) > tau * sigma
        kept = kept | ((blocks - index).abs() <= 1) | is_sink | (dense_rows and index in sinks)
        by_key = kept.repeat_interleave(BLOCK, dim=-1)[..., :length]
        biases = key_bias.where(by_key, -math.inf), mean_bias.where(~kept, -math.inf)
        results.append(_blockwise.attention(rows, key, value, torch.cat(biases, -1), scale=scale))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, dim=-2), torch.cat(lses, dim=-1)


def _block_sums(tensor: Tensor) -> Tensor:
    padded = F.pad(tensor, (0, 0, 0, -tensor.size(-2) % BLOCK))
    return padded.unflatten(-2, (-1, BLOCK)).sum(dim=-2)
