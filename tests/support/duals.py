"""Masked 8-bit calls whose kernel the GPU picks, and thresholds on either side of their masks."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.support.cases.case import BF16_128, TILE, cases
from tests.support.eight_bit_cases import CASES_BY_NAME, structured


def _long_rows(draw):
    """Each row of the index has three groups, and keeps tiles in all of them."""
    kept = torch.stack([draw.arange(70) % 23 == 0, draw.arange(70) % 32 == 5])
    return replace(structured(draw, 140, 70 * TILE), block_mask=kept)


DUALS = [
    *(
        CASES_BY_NAME[name]
        for name in (
            "padded_keys-bf16_d128",
            "blocks_64-fp16_d128",
            "blocks_256x128-bf16_d128",
            "blocks_grouped-fp16_d128",
            "blocks_and_keys-bf16_d128",
            "split_with_mask-fp16_d128",
        )
    ),
    *cases("long_rows", _long_rows, variants=[BF16_128]),
]


def kept_tiles(inputs, arch):
    """How many tiles each query tile takes, with a size of 1 wherever the masks broadcast."""
    q_len, kv_len = inputs.query.size(2), inputs.key.size(2)
    masks = [] if inputs.attn_mask is None else [inputs.attn_mask]
    is_gathered = False
    if inputs.block_mask is not None:
        rows, keys = inputs.block_size
        entries = inputs.block_mask.repeat_interleave(rows, -2).repeat_interleave(keys, -1)
        masks.append(entries[..., :q_len, :kv_len])
        is_gathered = rows % (TILE if arch == 90 else 2 * TILE) or keys % TILE

    def kept(*size):
        in_4d = (each[(None,) * (4 - each.dim())].float() for each in masks)
        return math.prod(F.max_pool2d(each, size, ceil_mode=True) for each in in_4d).sum(-1)

    if not is_gathered:
        return kept(TILE, TILE)
    # Hopper takes as long as the longer list of its two halves, and Blackwell as their union.
    blocks = F.max_pool1d(kept(64, 64), 2, ceil_mode=True) if arch == 90 else kept(TILE, 64)
    return (blocks / 2).ceil()


def thresholds(inputs, arch):
    """By precision, a least density that gives it. The two are one tile apart."""
    kept = kept_tiles(inputs, arch)
    count, tiles = kept.sum().item(), kept.numel() * math.ceil(inputs.key.size(2) / TILE)
    return {"8bit": count / tiles, "exact": (count + 1) / tiles}
