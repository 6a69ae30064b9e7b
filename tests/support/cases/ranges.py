"""Values that strain the softmax: steep, huge or tiny ones, infinities and NaN.

Key tiles are walked from the last to the first. A row takes its reference from the first tile
walked, and a later tile is tried again if a score passes that by 96 bits in bf16, or 15 in fp16.
Work whose O overflows is redone. Normal inputs reach none of these branches.
"""

import math
from dataclasses import replace

import torch

from tests.support.cases.case import BF16, TILE, TWO, Case, Tag, cases
from tests.support.cases.masks import encode
from tests.support.oracle import Inputs

# Their product is beyond a float's range.
OVERFLOW_HEIGHT = 84  # bits
OVERFLOW_V_SIZE = 2.0**56


def steered(draw, q_len, kv_len, heads=1, **options):
    """Mild scores in log2 units, to which feature 0 adds query[..., 0] * key[..., 0].

    That feature is left zero for the caller to fill.
    """
    query, key, value = draw.qkv(q_len, kv_len, heads=heads)
    query /= 8
    query[..., 0] = key[..., 0] = 0
    return Inputs(query, key, value, scale=math.log(2), **options)


def climb(draw, step, q_len=128, kv_len=1152, heads=1, **options):
    """In every third row the scores climb by `step` from each tile of keys to the next."""
    inputs = steered(draw, q_len, kv_len, heads, **options)
    inputs.query[..., ::3, 0] = step
    inputs.key[..., 0] = draw.arange(kv_len) // TILE
    return inputs


def jump(draw, height, keys, rows=slice(None), q_len=100, kv_len=500, heads=1, v_size=1, **options):
    """Some keys score `height` above the rest, in some rows of the last head."""
    inputs = steered(draw, q_len, kv_len, heads, **options)
    inputs.query[:, -1, rows, 0] = height
    inputs.key[:, :, keys, 0] = 1
    inputs.value.mul_(v_size)
    return inputs


def one_key_in_each_row(draw, q_len=100):
    """Returns a call, and its output to the bit: each row is the value of one key of two.

    They lie in the last two tiles walked, and low enough to leave the reference where it is.
    """
    inputs = steered(draw, q_len, 6 * TILE)
    inputs.key[..., 5, 0], inputs.key[..., TILE + 6, 0] = 1, -1
    is_first = draw.coin(q_len)
    inputs.query[..., 0] = torch.where(is_first, 40, -40)
    inputs.value.add_(inputs.value.sign())  # none is so small that the other keys show in it
    return inputs, inputs.value[:, :, torch.where(is_first, 5, TILE + 6)]


def overflow(draw, keys, **parameters):
    """A jump that stays in bf16's range of P, over values so large that O overflows in its rows.

    The other rows' outputs are too small to raise a false alarm. In fp16 it is an ordinary jump.
    """
    v_size = OVERFLOW_V_SIZE if draw.dtype == torch.bfloat16 else 1
    return jump(draw, OVERFLOW_HEIGHT, keys, v_size=v_size, **parameters)


def jump_to_extremes(draw):
    """A second try sets a reference so large that it must be subtracted before anything else.

    The heights differ, so that some of the references are rounded.
    """
    heights = (2.0**14 + 160 * draw.arange(100)).to(draw.dtype)
    inputs = jump(draw, heights, keys=5, q_len=len(heights), kv_len=2 * TILE)
    inputs.key[..., 0] *= 2.0**15
    return inputs


def one_jump_per_head(draw, positions):
    """Some columns use a polynomial exp2, whose exponent could wrap around at this height."""
    inputs = steered(draw, 8, 2 * TILE, heads=len(positions))
    inputs.query[..., 0] = 516
    for head, position in enumerate(positions):
        inputs.key[:, head, position, 0] = 1
    return inputs


def overflow_in_late_waves(draw, waves):
    """Each head is one item, with more than 64 for each SM. One overflows in each of `waves`.

    Whatever notes the items to redo must not run out at 32 or 64 of them.
    """
    shared = overflow(draw, keys=_EARLY, q_len=1, kv_len=TILE + 8)
    query = draw.normal(1, (max(waves) + 2) * draw.sm_count, 8, draw.head_dim) / 8
    query[..., 0] = 0
    query[:, [wave * draw.sm_count for wave in waves], :, 0] = OVERFLOW_HEIGHT
    return replace(shared, query=query, enable_gqa=True)


def with_random_mask(draw, inner, **parameters):
    inputs = inner(draw, **parameters)
    keep = draw.coin(inputs.query.size(2), inputs.key.size(2), heads=0.7)
    return replace(inputs, attn_mask=keep)


def with_key_hole(draw, inner, **parameters):
    """Most tiles are full, one is empty and one is mixed."""
    inputs = inner(draw, **parameters)
    keys = draw.arange(inputs.key.size(2)).unsqueeze(0)
    return replace(inputs, attn_mask=(keys < 2 * TILE) | (keys >= 3 * TILE + 20))


def masked_jump(draw):
    """The huge scores are all masked, and so must not become the reference."""
    inputs = jump(draw, 300, keys=slice(None, None, 5))
    return replace(inputs, attn_mask=(draw.arange(500) % 5 != 0).unsqueeze(0))


def jump_in_bias(draw):
    bias = torch.zeros(100, 500, dtype=draw.dtype, device=draw.device)
    bias[::7, 130:140] = 200
    return Inputs(*draw.qkv(100, 500), bias)


def all_very_low(draw):
    """A finite stand-in for -inf in the ragged tail would beat these scores."""
    query, key, value = draw.qkv(200, 200)
    return Inputs(query.fill_(32), key.fill_(-32), value)


def magnified(draw, qk_size=1, v_size=1, q_len=100, kv_len=400, **options):
    query, key, value = draw.qkv(q_len, kv_len)
    return Inputs(query * qk_size, key * qk_size, value * v_size, **options)


def wide(draw, size, q_len=200, kv_len=700):
    query, key, value = draw.qkv(q_len, kv_len)
    return Inputs(size * query, key, value)


def values_near_the_limit(draw, kv_len=400):
    """They share a sign, so in bf16 a sum of even a few of them overflows fp32."""
    query, key, value = draw.qkv(100, kv_len)
    fractions = 0.6 + 0.3 * value.float().tanh()
    return Inputs(query, key, (fractions * torch.finfo(draw.dtype).max).to(draw.dtype))


def faint_huge_values(draw):
    """The other rows cause a redo. In the first, keys 110 bits down make up half of the result."""
    inputs = jump(draw, -110, keys=slice(TILE), rows=0, kv_len=2 * TILE)
    inputs.value[:, :, :TILE], inputs.value[:, :, TILE:] = 1e33, 1
    return inputs


def huge_values_under_a_fill(draw, kv_len=400):
    """A redo's headroom is nothing beside such scores. Of a split, only some pieces are redone."""
    query, key, value = draw.qkv(100, kv_len)
    value[:, :, :400] = 1e37
    fill = value.new_full((1, kv_len), torch.finfo(draw.dtype).min)
    return Inputs(query.zero_(), key.zero_(), value, fill)


def huge_masked_keys(draw):
    """They share a tile with keys that count."""
    query, key, value = draw.qkv(100, 400)
    key[:, :, 150:], value[:, :, 150:] = 30_000, torch.finfo(draw.dtype).max
    return Inputs(query, key, value, draw.arange(400)[None] < 150)


def largest_values(draw, kv_len=400):
    """Under peaked rows. Where P is rounded up, the mean of these comes out above them."""
    query, key, value = draw.qkv(200, kv_len)
    signs = 1 - 2 * (draw.arange(draw.head_dim) % 2)
    return Inputs(10 * query, key, (value.fill_(torch.finfo(draw.dtype).max) * signs))


def largest_values_beside_infinity(draw):
    """All keys but the last have the same P, which some rows round up. None rounds to zero."""
    inputs = last_key_above(draw, torch.linspace(0, 1, 200), kv_len=400)
    inputs.value.fill_(torch.finfo(draw.dtype).max)
    inputs.value[..., 150, 5] = math.inf
    return inputs


def last_key_above(draw, heights, kv_len):
    """By this many bits in each row. The other scores are all 0."""
    inputs = steered(draw, len(heights), kv_len)
    inputs.query.zero_()[..., 0] = heights
    inputs.key[..., -1, 0] = 1
    return inputs


def faint_tail(draw, q_len, kv_len):
    """Each weight but the last is just too small to change a row sum that holds that one."""
    inputs = last_key_above(draw, torch.full([q_len], 24.125), kv_len)
    inputs.value.add_(1)
    return inputs


def equal_huge_scores(draw, form, size=133_120):
    """Every score is the same, in a full tile and in a mixed one, so the result is a mean.

    The scale is no power of two, so that the scaled scores are rounded.
    """
    query, key, value = draw.qkv(70, 300)
    mask = encode(draw.arange(300)[None] < 200, form, draw.dtype)
    return Inputs(query.fill_(size), key.fill_(size), value, mask, scale=0.09)


def planted(draw, tensor, row, number=math.nan, q_len=140, kv_len=300, **options):
    """One element of the second of two heads is not finite."""
    inputs = Inputs(*draw.qkv(q_len, kv_len, heads=2), **options)
    getattr(inputs, tensor)[0, 1, row, 5] = number
    return inputs


def planted_beside_rows_with_no_keys(draw, **parameters):
    """Rows from 50 on have no keys. They give zeros, though their tile multiplies all of V by 0."""
    inputs = planted(draw, "value", row=20, **parameters)
    rows, keys = draw.arange(inputs.query.size(2)), draw.arange(inputs.key.size(2))
    return replace(inputs, attn_mask=(rows < 50).unsqueeze(-1) & (keys < 200))


def nan_in_bias(draw):
    bias = torch.zeros(140, 300, dtype=draw.dtype, device=draw.device)
    bias[:, TILE : 2 * TILE] = -math.inf
    bias[3, 7] = bias[135, 200] = math.nan  # in a tile otherwise full, and one otherwise empty
    return Inputs(*draw.qkv(140, 300), bias)


def nan_key_per_head(draw, tile):
    """Head h has a NaN key at position h of the tile, and the last head has none."""
    query, key, value = draw.qkv(8, 3 * TILE, heads=TILE + 1)
    positions = draw.arange(TILE)
    key[0, positions, tile * TILE + positions, 0] = math.nan
    return Inputs(query, key, value)


def nan_score_per_row(draw, tile):
    """As above, in far fewer tiles: one NaN score in each row, and each in another column.

    Key j has +inf in feature j, where query j has 0 and all other queries are negative. The last
    rows have no 0, so they see only scores of -inf there, and stay finite.
    """
    width = draw.head_dim
    query, key, value = draw.qkv(width + 8, 3 * TILE, heads=TILE // width)
    query = -query.abs() - 0.125
    features = draw.arange(width)
    query[:, :, features, features] = 0
    for head in range(TILE // width):
        key[0, head, tile * TILE + head * width + features, features] = math.inf
    return Inputs(query, key, value)


_SECOND_TRY = {"tags": Tag.SECOND_TRY}
_REDO = {"tags": Tag.REDO}
_BF16_REDO = {"variants": BF16, "tags": Tag.REDO}
_SPLIT = {"kv_len": 2200, "tags": Tag.SPLIT}
_SPLIT_SECOND_TRY = {"kv_len": 2200, "tags": Tag.SPLIT | Tag.SECOND_TRY}
_SPLIT_REDO = {"kv_len": 2200, "tags": Tag.SPLIT | Tag.REDO}
_EARLY, _MIDDLE, _LATE = slice(3, 9), slice(200, 203), slice(490, None)
_JUMP = {"height": 200, "keys": _EARLY}

CASES: list[Case] = [
    *cases("all_very_low", all_very_low),
    *cases("jump_early", jump, **_JUMP, **_SECOND_TRY),
    *cases("jump_late", jump, height=200, keys=_LATE),
    *cases("jump_one_row", jump, height=1000, keys=_MIDDLE, rows=77, **_SECOND_TRY),
    # Blackwell judges a tile's last 32 keys before it exponentiates them.
    *cases("jump_at_end_of_tile", jump, height=200, keys=slice(120, 123), **_SECOND_TRY),
    *cases("jump_to_extremes", jump_to_extremes, **_SECOND_TRY),
    *cases("jump_causal", jump, q_len=300, is_causal=True, **_JUMP, **_SECOND_TRY),
    *cases(
        "jump_hidden_by_causal", jump, height=200, keys=slice(120, 128), is_causal=True, q_len=128
    ),
    *cases("drop_late", jump, height=-300, keys=slice(3 * TILE, None), **_SECOND_TRY),
    *cases("jump_with_tiny_v", jump, variants=BF16, v_size=1e-25, **_JUMP, **_SECOND_TRY),
    *cases("jump_split", jump, height=200, keys=slice(3, None, 700), **_SPLIT_SECOND_TRY),
    *cases("jump_masked_away", masked_jump),
    *cases("jump_in_bias", jump_in_bias),
    *cases("jump_with_mask", with_random_mask, inner=jump, **_JUMP, **_SECOND_TRY),
    *cases("jump_past_hole", with_key_hole, inner=jump, **_JUMP, **_SECOND_TRY),
    *cases("jump_split_with_mask", with_random_mask, inner=jump, **_JUMP, **_SPLIT_SECOND_TRY),
    *cases("jump_at_some_columns", one_jump_per_head, positions=range(12, 128, 17), **_SECOND_TRY),
    *cases("jump_at_each_column", one_jump_per_head, positions=range(TILE)),
    *cases("overflow_early", overflow, keys=_EARLY, **_BF16_REDO),
    *cases("overflow_one_row", overflow, keys=_MIDDLE, rows=77, **_BF16_REDO),
    *cases(
        "overflow_one_item_of_many",
        overflow,
        keys=_EARLY,
        rows=slice(130, 140),
        q_len=400,
        kv_len=260,
        heads=2,
        **_REDO,
    ),
    *cases("overflow_causal", overflow, keys=_EARLY, q_len=300, is_causal=True, **_BF16_REDO),
    *cases(
        "overflow_lower_right",
        overflow,
        variants=TWO,
        keys=_EARLY,
        q_len=600,
        is_causal=True,
        lower_right=True,
        **_REDO,
    ),
    *cases("overflow_split", overflow, variants=BF16, keys=slice(3, None, 700), **_SPLIT_REDO),
    *cases("overflow_past_hole", with_key_hole, inner=overflow, keys=_EARLY, **_BF16_REDO),
    *cases("overflow_split_past_hole", with_key_hole, inner=overflow, keys=_EARLY, **_SPLIT_REDO),
    # A redo reads the entries again, on the route by TMA.
    *cases(
        "overflow_with_mask",
        with_random_mask,
        inner=overflow,
        keys=_EARLY,
        kv_len=512,
        **_BF16_REDO,
    ),
    *cases("overflow_in_last_wave", overflow, keys=_EARLY, kv_len=4200, heads=5, **_REDO),
    *cases("overflow_in_late_waves", overflow_in_late_waves, waves=(41, 68), **_BF16_REDO),
    *cases("sink", jump, height=150, keys=slice(4), q_len=200, kv_len=700, **_SECOND_TRY),
    *cases("wide", wide, size=30),
    # The first tile walked has one key, which is far below the best of most rows.
    *cases("wide_one_ragged_key", wide, size=30, kv_len=4 * TILE + 1, **_SECOND_TRY),
    *cases("climb_with_mask", with_random_mask, inner=climb, step=-8.5),
    *cases("climb_causal", climb, step=-20, q_len=520, is_causal=True),
    # Steep enough for bf16's careful tiles to move the reference, one after another.
    *cases("climb_steeply", climb, step=-60, **_SECOND_TRY),
    *cases("climb_split", climb, tags=Tag.SPLIT, step=-8.5, kv_len=2200),
    *cases("climb_slowly", climb, step=-1, kv_len=200 * TILE),
    *cases("scores_30", magnified, qk_size=5.5),
    # From here on one key wins outright, and one ulp of a score is beyond the range of exp2.
    *cases("scores_1e10", magnified, qk_size=1000, scale=1000.0),
    *cases("scores_1e10_negative_scale", magnified, qk_size=1000, scale=-1000.0),
    *cases("scores_1e10_split", magnified, qk_size=1000, scale=1000.0, **_SPLIT),
    *cases("scores_1e10_mask", with_random_mask, inner=magnified, qk_size=1000, scale=1e3),
    *cases("scores_1e30", magnified, variants=BF16, qk_size=1e15),
    *cases("values_1e6", magnified, variants=BF16, v_size=1e6),
    *cases("values_1e30", magnified, variants=BF16, v_size=1e30),
    *cases("values_1e-30", magnified, variants=BF16, v_size=1e-30),
    *cases("values_near_the_limit", values_near_the_limit, **_REDO),
    *cases("values_near_the_limit_split", values_near_the_limit, **_SPLIT_REDO),
    *cases("faint_huge_values", faint_huge_values, **_BF16_REDO),
    *cases("huge_values_under_a_fill", huge_values_under_a_fill, **_BF16_REDO),
    *cases(
        "huge_values_under_a_fill_split", huge_values_under_a_fill, variants=BF16, **_SPLIT_REDO
    ),
    *cases("huge_masked_keys", huge_masked_keys),
    *cases("largest_values", largest_values),
    *cases("largest_values_split", largest_values, **_SPLIT),
    *cases("largest_values_beside_infinity", largest_values_beside_infinity, variants=BF16),
    *cases("equal_huge_scores_bool", equal_huge_scores, variants=BF16, form="bool"),
    *cases("equal_huge_scores_additive", equal_huge_scores, variants=BF16, form="additive"),
    *cases("nan_query", planted, tensor="query", row=131),
    *cases("nan_key", planted, tensor="key", row=150),
    *cases("nan_key_causal", planted, tensor="key", row=70, is_causal=True),
    *cases("nan_key_split", planted, tensor="key", row=1000, q_len=40, **_SPLIT_REDO),
    *cases("nan_value", planted, tensor="value", row=150),
    *cases("infinite_value", planted, tensor="value", row=150, number=math.inf),
    *cases("nan_value_no_keys", planted_beside_rows_with_no_keys, q_len=400),
    *cases("nan_value_no_keys_split", planted_beside_rows_with_no_keys, q_len=100, **_SPLIT),
    *cases("infinite_value_no_keys", planted_beside_rows_with_no_keys, number=math.inf),
    *cases("nan_in_bias", nan_in_bias),
]

for step in (7.5, -7.5, 8.5, -8.5, 20, -20):
    large = {"q_len": 2048, "kv_len": 2048, "heads": 2}
    CASES += cases(f"climb_{step:+g}", climb, step=step)
    CASES += cases(f"climb_{step:+g}_large", climb, step=step, **large)

# Around the ends of P's range in fp16 and in bf16, and of a float's.
for height in (15, 19, 96, 100, 130):
    CASES += cases(f"jump_{height}", jump, height=height, keys=_MIDDLE)

# At head size 128, scores of 20,000 to a million nats, where a float keeps few bits of a fraction.
for size in (42, 78, 296):
    CASES += cases(f"equal_scores_{size}", equal_huge_scores, form="bool", size=size)

for tile in (0, 2):
    CASES += cases(f"nan_each_key_tile_{tile}", nan_key_per_head, tile=tile)
    CASES += cases(f"nan_each_score_tile_{tile}", nan_score_per_row, tile=tile)
