"""Finite padding, whose tiles are left out only where that cannot change the result."""

import math
from dataclasses import replace

import torch

from tests.support.cases.case import BF16, OTHER_TWO, TILE, TWO, Case, cases
from tests.support.cases.masks import corners, key_holes, key_prefixes, lower_triangle, masked


def padded(draw, pattern=None, fill=-10_000.0, form="additive", q_len=140, kv_len=500, **options):
    pattern = pattern or key_prefixes(51)
    return masked(draw, pattern, q_len, kv_len, form=form, fill=fill, **options)


def padding_outweighed(draw, tensor, row):
    """One padded key scores 16,384 above the others for one query, and so takes all its weight.

    Only that `row` of `tensor` has a large norm, in the last head of the last sample.
    """
    inputs = padded(draw, key_prefixes(51, 130), batch=2, heads=2, scale=1.0)
    query, key = inputs.query.div_(8), inputs.key.div_(8)
    query[..., -1] = key[..., -1] = 0
    rows = {"query": 7, "key": 300, tensor: row}
    query[-1, -1, rows["query"], -1] = 4096 if tensor == "query" else 4
    key[-1, -1, rows["key"], -1] = 4096 if tensor == "key" else 4
    return inputs


def nan_in_padded_key(draw):
    inputs = padded(draw, heads=2)
    inputs.key[0, 1, 400, 3] = math.nan
    return inputs


def kept_keys_far_down(draw):
    """The keys that are not padding are only 2 above it, so the padding has weight."""
    inputs = padded(draw, form="fp32", fill=-8192.0)
    inputs.attn_mask[..., :51] = -8190
    return inputs


def hidden_by(draw, **options):
    """The first rows see nothing but padding, since something else hides the other keys."""
    return replace(padded(draw, key_holes((0, 2 * TILE)), "lowest", "fp32", 400, 400), **options)


def hidden_by_blocks(draw):
    kept = torch.ones(4, 4, dtype=torch.bool, device=draw.device)
    kept[0, 2:] = False
    return hidden_by(draw, block_mask=kept)


def padded_rows_at(index):
    """Every row but one keeps 51 keys."""
    return lambda draw, rows, keys: (keys < 51) & (rows != index)


# Each of these has padded tiles to leave out.
LEFT_OUT: list[Case] = [
    *cases("padding_keys", padded, pattern=key_prefixes(51, 300), batch=2, heads=2),
    *cases("padding_keys_left", padded, variants=TWO, pattern=key_holes((0, 450))),
    *cases("padding_keys_lowest", padded, variants=OTHER_TWO, fill="lowest"),
    *cases("padding_keys_fp32", padded, variants=TWO, form="fp32", fill=-1e9),
    *cases("padding_dense", padded, variants=OTHER_TWO, pattern=padded_rows_at(-1), kv_len=512),
    *cases("padding_triangle", padded, variants=TWO, pattern=lower_triangle, q_len=500),
]

_ALL_LOWEST = {"variants": BF16, "fill": "lowest"}
# In these, some queries have nothing but padding, and only the others' tiles may go.
PARTLY_LEFT_OUT: list[Case] = [
    *cases("padding_whole_sample", padded, pattern=key_prefixes(51, 0), batch=2, **_ALL_LOWEST),
    *cases("padding_first_row", padded, pattern=padded_rows_at(0), **_ALL_LOWEST),
    *cases("padding_one_row", padded, pattern=padded_rows_at(TILE - 1), **_ALL_LOWEST),
]

CASES: list[Case] = [
    *LEFT_OUT,
    *PARTLY_LEFT_OUT,
    *cases("padding_whole_rows", padded, pattern=corners(100), **_ALL_LOWEST),
    *cases("padding_outweighed_q", padding_outweighed, variants=TWO, tensor="query", row=139),
    *cases("padding_outweighed_k", padding_outweighed, variants=OTHER_TWO, tensor="key", row=499),
    *cases("padding_nan_key", nan_in_padded_key, variants=TWO),
    *cases("padding_no_anchor", kept_keys_far_down, variants=BF16),
    *cases("padding_causal", hidden_by, variants=TWO, is_causal=True),
    *cases("padding_blocks", hidden_by_blocks, variants=OTHER_TWO),
]
