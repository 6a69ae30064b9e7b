"""Masks: the patterns that models pass, each element type, and awkward shapes and strides."""

import math
from itertools import pairwise

import torch

from tests.support.cases.case import BF16, TILE, TWO, Case, Tag, cases
from tests.support.oracle import Inputs

# How a pattern of bools is given: as it is, or added in q's dtype or in fp32.
FORMS = ("bool", "additive", "fp32")


def encode(keep, form, dtype, fill=-math.inf):
    """`fill` is a number, or "lowest" for the lowest finite value of the mask's own type."""
    if form == "bool":
        return keep
    dtype = torch.float32 if form == "fp32" else dtype
    fill = torch.finfo(dtype).min if fill == "lowest" else fill
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, fill)


def masked(draw, pattern, q_len, kv_len, batch=1, heads=1, form="bool", fill=-math.inf, **options):
    """`pattern(draw, rows, keys)` gets indices [Lq, 1] and [Lk], and says which keys are kept."""
    keep = pattern(draw, draw.arange(q_len).unsqueeze(-1), draw.arange(kv_len))
    mask = encode(keep, form, draw.dtype, fill)
    return Inputs(*draw.qkv(q_len, kv_len, batch, heads), mask, **options)


def key_prefixes(*lengths):
    """[B, 1, 1, Lk], with one length for each sample."""
    return lambda draw, rows, keys: torch.stack([keys < n for n in lengths])[:, None, None]


def key_holes(*spans):
    """[B, 1, 1, Lk], with one half-open span masked in each sample."""

    def pattern(draw, rows, keys):
        return torch.stack([(keys < first) | (keys >= end) for first, end in spans])[:, None, None]

    return pattern


def corners(*lengths):
    """[B, 1, Lq, Lk]: the outer product of a prefix with itself, so padded rows have no keys."""
    return lambda draw, rows, keys: torch.stack([(rows < n) & (keys < n) for n in lengths])[:, None]


def coins(*shape, heads=0.5):
    return lambda draw, rows, keys: draw.coin(*shape, heads=heads)


def random_blocks(size):
    def pattern(draw, rows, keys):
        blocks = draw.coin(2, len(rows) // size + 1, len(keys) // size + 1, heads=0.4)
        return blocks[:, rows // size, keys // size]

    return pattern


def sliding_tiles(draw, rows, keys):
    return (rows // TILE - keys // TILE).abs() <= 1


def sliding_window(draw, rows, keys):
    return (rows - keys).abs() <= 40


def lower_triangle(draw, rows, keys):
    return keys <= rows


def upper_triangle(draw, rows, keys):
    """Keys are walked from the last, so here rows run out of keys, and above they start late."""
    return keys >= rows


def one_key_per_row(draw, rows, keys):
    return keys == (rows * 37) % len(keys)


def one_entry_per_tile(draw, rows, keys):
    """Tiles are full but for a single entry, at a corner or in the middle."""
    place = (rows // TILE + keys // TILE) % 3
    local_row = torch.where(place == 0, 0, torch.where(place == 1, TILE - 1, 77))
    local_key = torch.where(place == 0, TILE - 1, torch.where(place == 1, 0, 50))
    return (rows % TILE != local_row) | (keys % TILE != local_key)


def middle_rows_empty(draw, rows, keys):
    """A whole work item with no keys, between two that have some."""
    return ((rows < 250) | (rows >= 520)) & (keys >= 0)


def text_padding_bias(draw, padding):
    """[B, H, 1, Lk] in q's dtype, copied for each head: -0.0 on a prefix, then about -10,000."""
    keep = key_prefixes(300 - padding, 300 - padding // 2)(draw, None, draw.arange(300))
    mask = ((1 - keep.to(draw.dtype)) * -10_000).repeat(1, 2, 1, 1)
    return Inputs(*draw.qkv(70, 300, batch=2, heads=2), mask)


def log_weights(draw, mask_rows):
    """Real log weights on some keys, and the dtype's lowest value on the last ones."""
    mask = torch.zeros(2, 1, mask_rows, 400, dtype=draw.dtype, device=draw.device)
    mask[..., 100:200] = -draw.normal(2, 1, mask_rows, 100).abs()
    mask[0, ..., 230:] = mask[1, ..., 390:] = torch.finfo(draw.dtype).min
    return Inputs(*draw.qkv(130, 400, batch=2), mask)


def random_bias(draw, shape, q_len, kv_len, dtype=None, **options):
    bias = 2 * draw.normal(*shape, dtype=dtype)
    return Inputs(*draw.qkv(q_len, kv_len, batch=2, heads=2), bias, **options)


def strided(draw, view, form):
    """A [130, 260] view, with full, empty and mixed tiles, of a buffer that is otherwise noise."""
    keep = draw.coin(130, 260)
    keep[:TILE, :TILE], keep[TILE:, TILE : 2 * TILE] = True, False
    mask = view(encode(draw.coin(600, 601), form, draw.dtype))
    mask.copy_(encode(keep, form, draw.dtype))
    return Inputs(*draw.qkv(130, 260), mask)


def expanded_key_mask(draw):
    mask = draw.coin(2, 1, 1, 140).expand(2, 2, 70, 140)
    return Inputs(*draw.qkv(70, 140, batch=2, heads=2), mask)


def grouped_heads(draw):
    """The mask follows the query's head, not the key's."""
    query, key, value = draw.qkv(70, 140, heads=4)
    return Inputs(query, key[:, :2], value[:, :1], draw.coin(4, 70, 140), enable_gqa=True)


def mixed_fills(draw):
    """A finite fill, however low, beats -inf and any lower fill."""
    levels = [-math.inf, torch.finfo(torch.float32).min, torch.finfo(torch.bfloat16).min, -1e30, 0]
    mask = torch.empty(128, 384, device=draw.device)
    for index, (low, high) in enumerate(pairwise(levels)):
        mask[index::4] = low
        mask[index::4, 90 * index : 90 * index + 100] = high
    return Inputs(*draw.qkv(128, 384), mask)


_SQUARE = {"q_len": 300, "kv_len": 300}
_SMALL = {"q_len": 70, "kv_len": 140, "batch": 2, "heads": 2}
_SPLIT = {"q_len": 100, "kv_len": 2200, "tags": Tag.SPLIT}

CASES: list[Case] = [
    *cases(
        "mask_key_prefix", masked, pattern=key_prefixes(384, 250), q_len=130, kv_len=400, batch=2
    ),
    *cases("mask_padded_rows", masked, pattern=corners(333, 120), q_len=333, kv_len=333, batch=2),
    *cases("mask_text_padding_bias", text_padding_bias, padding=200),
    *cases("mask_negative_zeros", text_padding_bias, padding=0),
    *cases(
        "mask_key_hole",
        masked,
        pattern=key_holes((40, 128), (0, 10)),
        q_len=384,
        kv_len=384,
        batch=2,
        heads=2,
    ),
    *cases("mask_key_log_weights", log_weights, mask_rows=1),
    *cases("mask_dense_log_weights", log_weights, mask_rows=130),
    *cases("mask_mixed_fills", mixed_fills),
    *cases("mask_expanded", expanded_key_mask),
    *cases("mask_gqa", grouped_heads),
    *cases(
        "mask_fp32_triangle",
        masked,
        pattern=lower_triangle,
        form="fp32",
        q_len=33,
        kv_len=33,
        batch=2,
        heads=4,
    ),
    *cases("mask_blocks_128", masked, pattern=random_blocks(128), q_len=512, kv_len=640, heads=2),
    *cases("mask_blocks_100", masked, pattern=random_blocks(100), heads=2, **_SQUARE),
    *cases("mask_sliding_tiles", masked, pattern=sliding_tiles, q_len=640, kv_len=640),
    *cases("mask_empty_item", masked, pattern=middle_rows_empty, q_len=600, kv_len=140),
    *cases("mask_empty_sample", masked, pattern=key_prefixes(0, 140), **_SMALL),
    *cases("mask_all_false", masked, pattern=key_prefixes(0), **_SQUARE),
    *cases("mask_all_true", masked, pattern=key_prefixes(300), **_SQUARE),
    *cases("mask_first_tiles_walked", masked, pattern=key_prefixes(100), q_len=70, kv_len=600),
    *cases("mask_last_tiles_walked", masked, pattern=key_holes((0, 590)), q_len=70, kv_len=600),
    *cases("mask_split_hole", masked, pattern=key_holes((150, 2000)), **_SPLIT),
    *cases("mask_split_dense", masked, pattern=coins(100, 2200), **_SPLIT),
    *cases("mask_split_one_key", masked, pattern=one_key_per_row, **_SPLIT),
    *cases("mask_split_no_keys", masked, pattern=corners(50), **_SPLIT),
    *cases("mask_split_no_tiles", masked, pattern=key_prefixes(0), **_SPLIT),
    # Enough tiles in a row of the mask to need several words, or warps, to describe them.
    *cases(
        "mask_blocks_long", masked, pattern=random_blocks(300), q_len=520, kv_len=40_001, heads=2
    ),
    *cases("mask_key_bias", random_bias, shape=(2, 2, 1, 140), q_len=70, kv_len=140),
    *cases("mask_dense_bias", random_bias, shape=(2, 70, 200), q_len=70, kv_len=200),
    *cases(
        "mask_dense_bias_fp32",
        random_bias,
        shape=(2, 1, 70, 141),
        dtype=torch.float32,
        q_len=70,
        kv_len=141,
    ),
    *cases("mask_row_bias", random_bias, shape=(70, 1), q_len=70, kv_len=140),
]

for form in FORMS:
    CASES += cases(
        f"mask_no_keys_{form}", masked, pattern=corners(200), heads=2, **_SQUARE, form=form
    )
    CASES += cases(f"mask_random_{form}", masked, pattern=coins(300, 300), **_SQUARE, form=form)
    CASES += cases(
        f"mask_random_keys_{form}", masked, pattern=coins(2, 2, 1, 140), **_SMALL, form=form
    )
    CASES += cases(
        f"mask_one_entry_{form}", masked, pattern=one_entry_per_tile, **_SQUARE, form=form
    )

# Rows that TMA can address, with ragged ends. The last queries leave a warpgroup with no rows.
for form in ("bool", "additive"):
    for name, shape in (("per_head", (2, 2, 140, 272)), ("shared", (140, 272))):
        sizes = {"q_len": 140, "kv_len": 272, "batch": 2, "heads": 2}
        CASES += cases(
            f"mask_aligned_{name}_{form}", masked, pattern=coins(*shape), form=form, **sizes
        )
CASES += cases("mask_aligned_bias", random_bias, shape=(2, 1, 330, 648), q_len=330, kv_len=648)
CASES += cases(
    "mask_aligned_negative_scale", masked, pattern=coins(70, 144), scale=-0.3, q_len=70, kv_len=144
)
CASES += cases("mask_keys_scale_0", masked, pattern=coins(1, 140), scale=0.0, q_len=70, kv_len=140)

# A row of nothing but a finite fill gives the mean of v. fp16's lowest value is left out: it is
# small enough for fp32 to keep a few bits of the scores, so there is no one right answer.
_LOWEST = {"pattern": corners(200), "fill": "lowest", "heads": 2, **_SQUARE}
CASES += cases("mask_lowest_rows", masked, variants=BF16, form="additive", **_LOWEST)
CASES += cases("mask_lowest_rows_fp32", masked, form="fp32", **_LOWEST)
CASES += cases(
    "mask_split_lowest", masked, pattern=corners(50), form="fp32", fill="lowest", **_SPLIT
)

for pattern in (lower_triangle, upper_triangle, sliding_window, one_key_per_row):
    name = f"mask_{pattern.__name__}"
    CASES += cases(name, masked, pattern=pattern, **_SQUARE)

for name, pattern in (("keys", key_holes((0, 140))), ("dense", coins(300, 300))):
    CASES += cases(f"mask_causal_{name}", masked, pattern=pattern, is_causal=True, **_SQUARE)

CASES += cases(
    "mask_lower_right",
    masked,
    variants=TWO,
    pattern=coins(200, 450),
    q_len=200,
    kv_len=450,
    is_causal=True,
    lower_right=True,
)

_TALL = {"q_len": 8500, "kv_len": 200, "is_causal": True}  # enough for pairs of CTAs on Hopper
CASES += cases("mask_causal_pairs", masked, pattern=key_holes((0, 140)), **_TALL)

for scale in (0.0, -0.3):
    name, shape = f"mask_scale_{scale:g}", (70, 140)
    CASES += cases(name, masked, pattern=coins(*shape), scale=scale, q_len=70, kv_len=140)
    CASES += cases(f"{name}_bias", random_bias, shape=shape, scale=scale, q_len=70, kv_len=140)

_BROADCASTS = [(2, 2, 70, 140), (2, 70, 140), (1, 140), (2, 1, 70, 1), (2, 2, 1, 1), (1, 1)]
for shape in _BROADCASTS:
    name = f"mask_shape_{'x'.join(map(str, shape))}"
    CASES += cases(name, masked, pattern=coins(*shape, heads=0.7), **_SMALL)

_VIEWS = {
    "odd_pitch": lambda buffer: buffer[:130, :260],
    "odd_start": lambda buffer: buffer.view(-1)[1 : 1 + 130 * 320].view(130, 320)[:, :260],
    "transposed": lambda buffer: buffer[:260, :130].mT,
    "every_other_key": lambda buffer: buffer[:130, :520:2],
}
for name, view in _VIEWS.items():
    for form in FORMS:
        CASES += cases(f"mask_{name}_{form}", strided, view=view, form=form)
