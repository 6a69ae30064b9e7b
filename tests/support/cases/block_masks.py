"""Block masks: sizes, strides, counts of kept tiles, and the rare paths of the sparse kernels.

Blackwell takes a sparse kernel unless the blocks are multiples of 256 x 128. Its two stages then
take one query tile's key tiles alternately, from the last.
"""

import math
from dataclasses import replace

import torch

from tests.support.cases import masks, ranges, shapes
from tests.support.cases.case import BF16_128, OTHER_TWO, TILE, TWO, Case, Tag, cases


def with_blocks(draw, pattern, size=TILE, inner=shapes.plain, **parameters):
    """`pattern(draw, rows, keys)` gets indices of blocks, [m, 1] and [n], and says which stay."""
    inputs = inner(draw, **parameters)
    size = size if isinstance(size, tuple) else (size, size)
    lengths = inputs.query.size(2), inputs.key.size(2)
    rows, keys = (draw.arange(math.ceil(n / side)) for n, side in zip(lengths, size, strict=True))
    return replace(inputs, block_mask=pattern(draw, rows.unsqueeze(-1), keys), block_size=size)


def scattered(*leading, share=0.5):
    return lambda draw, rows, keys: draw.coin(*leading, len(rows), len(keys), heads=share)


def chessboard(draw, rows, keys):
    return (rows + keys) % 2 == 0


def everything(draw, rows, keys):
    return rows + keys >= 0


def nothing(draw, rows, keys):
    return rows + keys < 0


def staircase(draw, rows, keys):
    """Row r keeps r blocks, so counts are zero, odd and even."""
    return (keys + 3 * rows) % len(keys) < rows


def listed(*kept):
    """The blocks of keys that each row of blocks keeps."""

    def pattern(draw, rows, keys):
        return torch.stack([torch.isin(keys, keys.new_tensor(list(each))) for each in kept])

    return pattern


def unequal(draw, rows, keys):
    """Of three heads, the first keeps one block in a row. The others have a few full rows."""
    full_rows = torch.stack([rows < 0, rows == 1, rows >= len(rows) - 2])
    return full_rows | (keys == 5 * rows % len(keys))


def viewed(view):
    """A [2, 2, 3, 4] view of a buffer of noise."""
    return lambda draw, rows, keys: view(draw.coin(9, 9, 9, 9))


def masked(draw, entries, **parameters):
    """`masks.masked`, whose `pattern` needs another name here."""
    return masks.masked(draw, entries, **parameters)


def nan_in_dropped_blocks(draw, size):
    """A tile is poisoned that no row keeps, and one that only the first row of blocks does."""
    pattern = listed([1, 2, 4], [1], [], [3, 4])
    inputs = with_blocks(draw, pattern, (size, TILE), q_len=3 * size + 20, kv_len=5 * TILE + 20)
    for tensor in (inputs.key, inputs.value):
        for tile in (0, 2, 5):
            tensor[:, :, tile * TILE : (tile + 1) * TILE] = math.nan
    return inputs


_RAGGED = {"q_len": 400, "kv_len": 570}
_HEADS = {"q_len": 300, "kv_len": 400, "batch": 2, "heads": 2}
_SPLIT = {"q_len": 200, "kv_len": 4200, "tags": Tag.SPLIT}


def _cases(name, pattern, variants=TWO, **parameters):
    return cases(f"blocks_{name}", with_blocks, variants=variants, pattern=pattern, **parameters)


CASES: list[Case] = [
    *cases("blocks_128", with_blocks, pattern=scattered(2), heads=2, **_RAGGED),
    *cases("blocks_64", with_blocks, pattern=scattered(2), size=64, heads=2, **_RAGGED),
    *cases("blocks_256", with_blocks, pattern=chessboard, size=256, q_len=760, kv_len=700),
    *_cases("192", chessboard, OTHER_TWO, size=192, q_len=600, kv_len=700),
    *_cases("384", chessboard, OTHER_TWO, size=384, q_len=800, kv_len=800),
    *_cases("64x128", scattered(), OTHER_TWO, size=(64, 128), **_RAGGED),
    *_cases("128x64", scattered(), size=(128, 64), **_RAGGED),
    *_cases("256x64", scattered(), OTHER_TWO, size=(256, 64), **_RAGGED),
    *_cases("192x256", chessboard, size=(192, 256), **_RAGGED),
    *_cases("larger_than_the_call", scattered(2, 2), size=2**30, **_HEADS),
    *_cases("one_row", chessboard, size=64, q_len=1, kv_len=200),
    *_cases("all_true", everything, **_RAGGED),
    *_cases("all_false", nothing, OTHER_TWO, **_RAGGED),
    *cases("blocks_each_count", with_blocks, pattern=staircase, q_len=760, kv_len=630),
    *_cases("each_count_256", staircase, size=(256, 128), q_len=1000, kv_len=380),
    *_cases("empty_half_tiles", listed([], [0, 3], [2], [], []), size=64, q_len=300, kv_len=250),
    *_cases("gqa", scattered(4), inner=shapes.grouped, q_heads=4, k_heads=2, v_heads=1, kv_len=400),
    *_cases("offset_values", scattered(), OTHER_TWO, inner=shapes.peaked, **_RAGGED),
    *_cases("offset_values_64", scattered(), size=64, inner=shapes.peaked, **_RAGGED),
    *_cases("negative_scale", scattered(), size=64, scale=-0.3, **_RAGGED),
    # The index has a word for 32 tiles. These rows skip no word, the middle one, or all but one.
    *_cases(
        "long",
        listed([0, 31, 32, 63, 64, 69], [3, 66], [0], [40, 41, 42], [69], []),
        q_len=6 * TILE,
        kv_len=70 * TILE - 9,
    ),
    *_cases(
        "long_256",
        listed([1, 33, 130], [127, 128], [5]),
        OTHER_TWO,
        size=(256, 128),
        q_len=700,
        kv_len=131 * TILE,
    ),
    *_cases("split", scattered(), **_SPLIT),
    *_cases("split_256", scattered(), [BF16_128], size=256, **_SPLIT),
    *_cases("split_empty_shares", listed([0, 17, 32], []), **_SPLIT),
    *_cases("unequal", unequal, heads=3, q_len=640, kv_len=17 * TILE),
    *_cases("unequal_256", unequal, OTHER_TWO, size=(256, 128), heads=3, q_len=1024, kv_len=2100),
    *_cases(
        "unequal_causal", unequal, [BF16_128], heads=3, q_len=2100, kv_len=2100, is_causal=True
    ),
    *_cases("causal", scattered(2, share=0.7), heads=2, is_causal=True, **_RAGGED),
    *_cases("causal_64", scattered(share=0.7), OTHER_TWO, size=64, is_causal=True, **_RAGGED),
    *_cases(
        "lower_right", scattered(share=0.7), OTHER_TWO, is_causal=True, lower_right=True, **_RAGGED
    ),
    *_cases(
        "lower_right_tall",
        chessboard,
        size=(256, 64),
        q_len=700,
        kv_len=300,
        is_causal=True,
        lower_right=True,
    ),
    *cases("blocks_nan_dropped", nan_in_dropped_blocks, variants=TWO, size=128),
    *cases("blocks_nan_dropped_256", nan_in_dropped_blocks, variants=OTHER_TWO, size=256),
]


_MASKED = {"inner": masked, "batch": 2, "heads": 2, "q_len": 300, "kv_len": 400}
CASES += [
    # Each mask varies along dimensions in which the other does not.
    *_cases("key_mask", scattered(2), entries=masks.key_prefixes(400, 150), **_MASKED),
    *_cases("dense_mask", scattered(2, 1), size=64, entries=masks.coins(300, 400), **_MASKED),
    *_cases(
        "dense_mask_256",
        chessboard,
        OTHER_TWO,
        size=256,
        entries=masks.sliding_window,
        form="additive",
        **_MASKED,
    ),
    *_cases(
        "mask_lower_right",
        scattered(share=0.7),
        OTHER_TWO,
        entries=masks.coins(2, 300, 400),
        form="fp32",
        is_causal=True,
        lower_right=True,
        **_MASKED,
    ),
]

_VIEWS = {
    "sliced": lambda buffer: buffer[1:3, 3:5, 2:5, 1:5],
    "reversed_dimensions": lambda buffer: buffer.permute(3, 2, 1, 0)[:2, :2, :3, :4],
    "every_other": lambda buffer: buffer[:4:2, :4:2, :6:2, :8:2],
    "expanded": lambda buffer: buffer[:2, :1, :1, :4].expand(2, 2, 3, 4),
}
for name, view in _VIEWS.items():
    CASES += _cases(name, viewed(view), [BF16_128], **_HEADS)

for shape in [(2, 1, 3, 4), (2, 1, 4), (2, 2, 3, 1), (2, 2, 1, 1), (4,)]:
    name = f"shape_{'x'.join(map(str, shape))}"
    CASES += _cases(name, masks.coins(*shape, heads=0.6), OTHER_TWO[:1], **_HEADS)

# Tiles 6, 3 and 1 go to the first stage, and 5, 2 and 0 to the second.
_SIX = {"pattern": listed([0, 1, 2, 3, 5, 6]), "inner": ranges.jump, "kv_len": 7 * TILE}
for stage, tile in enumerate((1, 2)):
    keys = slice(tile * TILE + 3, tile * TILE + 9)
    CASES += _cases(f"jump_stage_{stage}", height=200, keys=keys, tags=Tag.SECOND_TRY, **_SIX)
    overflowing = {**_SIX, "inner": ranges.overflow, "keys": keys, "tags": Tag.REDO}
    CASES += _cases(f"overflow_stage_{stage}", variants=[BF16_128], **overflowing)
# In a stage's first tile a jump is in no way special, and the two references end far apart.
for stage, tile in enumerate((6, 5)):
    keys = slice(tile * TILE + 3, tile * TILE + 9)
    CASES += _cases(f"far_above_stage_{stage}", variants=OTHER_TWO, height=200, keys=keys, **_SIX)

_EARLY = {"inner": ranges.overflow, "keys": slice(3, 9)}
CASES += [
    *_cases("overflow_dropped", listed([1, 2, 3]), **_EARLY),
    *_cases("overflow_odd_count", listed([0, 2, 3]), OTHER_TWO, tags=Tag.REDO, **_EARLY),
    *_cases("overflow_256", everything, size=256, q_len=300, tags=Tag.REDO, **_EARLY),
    *_cases("overflow_split", everything, kv_len=2200, tags=Tag.SPLIT | Tag.REDO, **_EARLY),
    *_cases(
        "overflow_one_item_of_many",
        staircase,
        [BF16_128],
        rows=slice(520, 530),
        q_len=760,
        kv_len=630,
        heads=2,
        tags=Tag.REDO,
        **_EARLY,
    ),
    *cases("blocks_climb", with_blocks, pattern=everything, inner=ranges.climb, step=-60),
    *_cases("scores_1e10", everything, inner=ranges.magnified, qk_size=1000, scale=1000.0),
    *_cases("values_near_the_limit", everything, inner=ranges.values_near_the_limit),
    *_cases("nan_key", chessboard, OTHER_TWO, inner=ranges.planted, tensor="key", row=150),
]
