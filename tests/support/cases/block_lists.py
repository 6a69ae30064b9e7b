"""Blocks of 64 keys, which the sparse kernels gather from a list for each 128 rows.

On Hopper their two halves share their common blocks, and take the rest in private steps.
"""

import math
from dataclasses import replace

import torch

from tests.support.cases import masks, ranges, shapes
from tests.support.cases.block_masks import listed, masked, scattered, with_blocks
from tests.support.cases.case import BF16_128, OTHER_TWO, TWO, Case, Tag, cases

BLOCK = 64


def by_counts(*counts):
    """Each query tile has so many common blocks, then blocks of its first half, and of its second.

    They are dealt in turn from a shuffled row, so that no kind lies together.
    """

    def pattern(draw, rows, keys):
        kept = []
        for common, first, second in counts:
            rank = draw.normal(len(keys), dtype=torch.float32).argsort()
            in_second = (rank >= common + first) & (rank < common + first + second)
            kept += [rank < common + first, (rank < common) | in_second]
        return torch.stack(kept)[: len(rows)]

    return pattern


def neighbourly(heads, share, agreement):
    """Rows of very unequal density, some empty. Each agrees with its neighbour that often."""

    def pattern(draw, rows, keys):
        shape = heads, len(rows), len(keys)
        kept = draw.coin(*shape, heads=share) | draw.coin(*shape[:2], 1, heads=0.1)
        kept = kept[:, rows[:, 0] // 2 * 2].where(draw.coin(*shape, heads=agreement), kept)
        return kept & draw.coin(*shape[:2], 1, heads=0.85)

    return pattern


def ragged_cubes(draw, rows, keys):
    """A mask of keys that leaves the first 0, 16, 32, 48 or all of each block, as VSA's does."""
    return (keys % BLOCK < keys // BLOCK * 7 % 8 * 16).view(1, -1)


def nan_in_dropped_blocks(draw, **parameters):
    """Each such block shares a tile of 128 keys with one that is kept."""
    pattern = listed([0, 3, 4], [0, 4, 7], [3], [], [0, 3, 4, 7])
    inputs = with_blocks(draw, pattern, BLOCK, q_len=300, kv_len=7 * BLOCK + 20, **parameters)
    for tensor in (inputs.key, inputs.value):
        for block in (1, 2, 5, 6):
            tensor[:, :, block * BLOCK : (block + 1) * BLOCK] = math.nan
    return inputs


def counting(draw, pattern, **sizes):
    """Every key weighs the same, and its value names its block.

    So the output shows which blocks a row has met, and how often.
    """
    inputs = with_blocks(draw, pattern, BLOCK, **sizes)
    names = draw.arange(inputs.key.size(2)) // BLOCK % draw.head_dim
    value = torch.nn.functional.one_hot(names, draw.head_dim).to(draw.dtype)
    return replace(inputs, query=torch.zeros_like(inputs.query), value=value.expand_as(inputs.key))


# Every parity of each count, and a tile with no common block, with one empty half, or with nothing.
COUNTS = [
    *((common, first, second) for common in (2, 3) for first in (2, 3) for second in (2, 3, 6)),
    *((0, 4, 4), (0, 3, 3), (1, 1, 1), (1, 5, 7), (0, 5, 0), (0, 0, 1), (0, 0, 0), (13, 0, 0)),
]
EACH_COUNT = {"pattern": by_counts(*COUNTS), "q_len": 128 * len(COUNTS), "kv_len": 13 * BLOCK - 9}
# More tiles than Hopper has full barriers, and more blocks than a warp lists at once.
LONG = {"pattern": by_counts((21, 40, 45), (60, 9, 4)), "q_len": 250, "kv_len": 150 * BLOCK}
_KEYS = {"inner": masked, "q_len": 300, "kv_len": 900, "heads": 2}


def _cases(name, pattern, variants=TWO, **parameters):
    options = {"variants": variants, "pattern": pattern, "size": BLOCK, **parameters}
    return cases(f"lists_{name}", with_blocks, **options)


CASES: list[Case] = [
    *_cases("each_count", **EACH_COUNT),
    *cases("lists_counted", counting, variants=[BF16_128], **EACH_COUNT),
    *_cases("long", variants=OTHER_TWO, **LONG),
    *_cases("uneven", neighbourly(2, 0.3, 0.7), heads=2, q_len=700, kv_len=1500),
    *_cases("ragged_cubes", scattered(2), entries=ragged_cubes, **_KEYS),
    *_cases("keys_of_each_head", scattered(), OTHER_TWO, entries=masks.coins(2, 1, 900), **_KEYS),
    *_cases("causal_keys", scattered(share=0.8), entries=ragged_cubes, is_causal=True, **_KEYS),
    *_cases("key_bias", scattered(), entries=ragged_cubes, form="fp32", **_KEYS),
    *_cases("gqa", scattered(4), inner=shapes.grouped, q_heads=4, k_heads=2, v_heads=1, kv_len=400),
    *_cases("climb", scattered(share=0.7), inner=ranges.climb, step=60),
    *_cases(
        "overflow",
        listed([0, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        [BF16_128],
        inner=ranges.overflow,
        keys=slice(BLOCK + 3, BLOCK + 9),
        q_len=128,
        kv_len=6 * BLOCK,
        tags=Tag.REDO,
    ),
    *cases("lists_nan_dropped", nan_in_dropped_blocks),
    *cases("lists_nan_dropped_causal", nan_in_dropped_blocks, variants=TWO, is_causal=True),
    *cases(
        "lists_nan_dropped_bias",
        nan_in_dropped_blocks,
        variants=OTHER_TWO,
        inner=masked,
        entries=masks.coins(300, 7 * BLOCK + 20, heads=0.8),
        form="additive",
    ),
]
