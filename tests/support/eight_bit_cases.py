"""Small calls for the 8-bit kernels, which the GPU and the interpreter both run.

On normal inputs 8 bits are wrong by 4%, which would hide many faults. These inputs give every scale
and every mean a value of its own, and a result in which most errors of rounding cancel.
"""

import math
from dataclasses import replace

import torch

from tests.support.cases import block_lists, block_masks
from tests.support.cases.case import BF16_128, FP16_128, TILE, Draw, Tag, cases
from tests.support.oracle import Inputs

VARIANTS = (BF16_128, FP16_128)

_RUN = 32  # keys whose values have a mean of their own


def structured(
    draw: Draw, q_len: int, kv_len: int, batch: int = 1, heads: tuple[int, int, int] = (1, 1, 1)
) -> Inputs:
    """`heads` are those of q, k and v."""

    def normal(tensor: int, length: int):
        return draw.normal(batch, heads[tensor], length, draw.head_dim, dtype=torch.float32)

    def sizes(tensor: int, length: int):
        """Between a half and 1."""
        return 2 ** -normal(tensor, length).abs().clamp(max=1)

    keys = draw.arange(kv_len)
    query = 2 * normal(0, q_len) * sizes(0, q_len)[..., :1]
    tile_sizes = sizes(1, 1)[..., :1] * 0.7 ** (keys[:, None] // TILE % 3)
    key = normal(1, kv_len) * tile_sizes + normal(1, 1)
    run_means = normal(2, math.ceil(kv_len / _RUN))[:, :, keys // _RUN]
    value = (normal(2, kv_len) + run_means + normal(2, 1) / 2) * sizes(2, 1)
    value[..., 3::16] = value[..., 3::16].abs() + 0.25  # only a channel of one sign is centred
    tensors = (each.to(draw.dtype) for each in (query, key, value))
    return Inputs(*tensors, enable_gqa=len(set(heads)) > 1)


def _scaled(draw):
    return replace(structured(draw, 70, 300), scale=0.03)


def _in_one_tensor(draw):
    """As a fused projection leaves them. Around them, and past their last rows, is NaN."""
    inputs = structured(draw, 150, 150, batch=2, heads=(2, 2, 2))
    fused = inputs.query.new_full((2, 170, 3, 2, 136), math.nan)
    views = fused[:, 10:160, ..., :128].permute(2, 0, 3, 1, 4)
    views.copy_(torch.stack([inputs.query, inputs.key, inputs.value]))
    return Inputs(*views)


def _shared_by_the_batch(draw):
    inputs = structured(draw, 70, 200, batch=2)
    return Inputs(inputs.query, inputs.key[:1].expand(2, -1, -1, -1), inputs.value)


def _spaced_features(draw):
    inputs = structured(draw, 70, 200)
    tensors = inputs.query, inputs.key, inputs.value
    return Inputs(*(each.repeat_interleave(2, dim=-1)[..., ::2] for each in tensors))


def _padded_keys(draw):
    """One sample loses its first tile, one its last two, and one all its keys."""
    inputs = structured(draw, 140, 420, batch=3, heads=(2, 1, 1))
    keys = draw.arange(420)
    kept = torch.stack([keys >= 150, keys < 230, keys < 0])
    return replace(inputs, attn_mask=kept[:, None, None])


def _scattered_keys(draw):
    """Each head has its own mask, whose entries are not adjacent."""
    return replace(
        structured(draw, 70, 300, heads=(2, 2, 2)), attn_mask=draw.coin(300, 2).T[:, None]
    )


def _blocks(draw, size, heads=(2, 2, 2)):
    """Of one head's blocks, a row keeps none. No head keeps the second column."""
    q_len, kv_len = 2 * size[0] + 20, 4 * size[1] + 30
    kept = draw.coin(heads[0], 3, 5)
    kept[0, :, 0] = kept[-1, :, 2] = True
    kept[0, 1] = kept[..., 1] = False
    return replace(structured(draw, q_len, kv_len, heads=heads), block_mask=kept, block_size=size)


def _blocks_of_many_heads(draw):
    """A column has more entries than a CTA has threads. Only the last keeps the second tile."""
    kept = (draw.arange(3) == 0).repeat(130, 2, 1)
    kept[-1, -1, 1] = True
    inputs = structured(draw, 65, 3 * TILE, heads=(130, 1, 1))
    return replace(inputs, block_mask=kept, block_size=(64, TILE))


def _blocks_and_keys(draw):
    return replace(_blocks(draw, (128, 128)), attn_mask=draw.coin(1, 542, heads=0.8))


def _lists(draw, pattern, q_len, kv_len):
    """Each block of K has a size of its own."""
    inputs = structured(draw, q_len, kv_len)
    inputs.key[:, :, draw.arange(kv_len) // 64 % 3 == 0] /= 2
    return block_masks.with_blocks(draw, pattern, 64, inner=lambda draw: inputs)


def _ragged_cubes(draw):
    inputs = _lists(draw, block_masks.scattered(share=0.7), q_len=200, kv_len=900)
    return replace(inputs, attn_mask=block_lists.ragged_cubes(draw, None, draw.arange(900)))


def _split_with_mask(draw):
    """Some pieces have no keys."""
    return replace(structured(draw, 70, 3000), attn_mask=draw.arange(3000)[None] >= 1400)


def _steep(draw):
    """Rows climb or fall by 20 bits for each tile, and so past any reference in either direction.

    Within a tile the scores have their usual spread.
    """
    inputs = structured(draw, 70, 7 * TILE)
    inputs.query[..., 0] = 40 * (draw.arange(70) % 3 - 1)
    inputs.key[..., 0] = 4 * (draw.arange(7 * TILE) // TILE)
    return inputs


def _some_zeros(draw):
    inputs = structured(draw, 70, 400)
    inputs.query[:, :, ::3] = inputs.key[:, :, TILE : 2 * TILE] = inputs.value[:, :, 300:] = 0
    inputs.query[..., 5] = inputs.key[..., 9] = inputs.value[..., 64:] = 0
    return inputs


def _all_zeros(draw):
    """In the first head q, in the second k, in the third v, and in the last all three."""
    inputs = structured(draw, 20, 150, heads=(4, 4, 4))
    for head, tensor in enumerate((inputs.query, inputs.key, inputs.value)):
        tensor[:, head] = tensor[:, -1] = 0
    return inputs


def _extreme_sizes(draw):
    """V nears the type's largest number in one head. In the other, q is as small as k is large."""
    inputs = structured(draw, 70, 300, heads=(2, 2, 2))
    largest = torch.finfo(draw.dtype).max
    inputs.value[:, 0] *= largest / 8
    inputs.query[:, 1] /= math.sqrt(largest)
    inputs.key[:, 1] *= math.sqrt(largest)
    return inputs


def _in_both_types(name, make, **parameters):
    return cases(name, make, variants=VARIANTS, **parameters)


CASES = [
    *_in_both_types("ragged", structured, q_len=400, kv_len=333, heads=(2, 2, 2)),
    *_in_both_types("whole_tiles", structured, q_len=256, kv_len=256),
    *_in_both_types("one_row", structured, q_len=1, kv_len=129),
    *_in_both_types("one_key", structured, q_len=129, kv_len=1),
    *_in_both_types("grouped", structured, q_len=40, kv_len=200, batch=2, heads=(4, 2, 1)),
    *_in_both_types("grouped_keys", structured, q_len=40, kv_len=200, batch=2, heads=(2, 1, 2)),
    *_in_both_types("scaled", _scaled),
    *_in_both_types("in_one_tensor", _in_one_tensor),
    *_in_both_types("shared_by_the_batch", _shared_by_the_batch),
    *_in_both_types("spaced_features", _spaced_features, tags=Tag.COPY),
    *_in_both_types("padded_keys", _padded_keys),
    *_in_both_types("scattered_keys", _scattered_keys),
    *_in_both_types("blocks_64", _blocks, size=(64, 64)),
    *_in_both_types("blocks_256x128", _blocks, size=(256, 128)),
    *_in_both_types("blocks_grouped", _blocks, size=(128, 128), heads=(2, 1, 1)),
    *_in_both_types("blocks_of_many_heads", _blocks_of_many_heads),
    *_in_both_types("blocks_and_keys", _blocks_and_keys),
    *_in_both_types("blocks_of_unlike_groups", _blocks, size=(64, 64), heads=(4, 2, 1)),
    *_in_both_types("lists_each_count", _lists, **block_lists.EACH_COUNT),
    *_in_both_types("lists_long", _lists, **block_lists.LONG),
    *_in_both_types("lists_ragged_cubes", _ragged_cubes),
    *_in_both_types("split", structured, q_len=70, kv_len=3000, tags=Tag.SPLIT),
    *_in_both_types("split_with_mask", _split_with_mask, tags=Tag.SPLIT),
    *_in_both_types("steep", _steep),
    *_in_both_types("some_zeros", _some_zeros),
    *_in_both_types("all_zeros", _all_zeros),
    *_in_both_types("extreme_sizes", _extreme_sizes),
]
CASES_BY_NAME = {case.name: case for case in CASES}

WITH_UNUSED_KEYS = [
    CASES_BY_NAME[name]
    for name in (
        "padded_keys-bf16_d128",
        "scattered_keys-fp16_d128",
        "blocks_64-bf16_d128",
        "blocks_grouped-fp16_d128",
        "blocks_of_unlike_groups-bf16_d128",
    )
]
WITH_WHOLE_BLOCKS = [
    CASES_BY_NAME[name] for name in ("blocks_256x128-fp16_d128", "blocks_grouped-bf16_d128")
]


def _four_heads(draw, kv_len=200, block_rows=None):
    inputs = structured(draw, 20, kv_len, heads=(4, 4, 4))
    if block_rows is None:
        return inputs
    kept = draw.arange(math.ceil(kv_len / 64))[None] != 1
    return replace(inputs, block_mask=kept, block_size=(block_rows, 64))


# For the checks that plant something in a call. Between them they take each kind of kernel.
TO_PLANT_IN = [
    *cases("unmasked", _four_heads, variants=[BF16_128]),
    *cases("masked", _four_heads, variants=[FP16_128], block_rows=256),
    *cases("sparse", _four_heads, variants=[BF16_128], block_rows=128),
    *cases("split", _four_heads, variants=[FP16_128], kv_len=1500, tags=Tag.SPLIT),
]

(TO_SHIFT,) = cases("shifted", structured, variants=[FP16_128], q_len=20, kv_len=200)
# Half of its keys are whole tiles. K and V differ in their heads, which lie in one list.
(TO_CANCEL_IN,) = cases(
    "cancelling", structured, variants=[BF16_128], q_len=8, kv_len=512, batch=2, heads=(2, 2, 1)
)


(TO_ENLARGE_IN,) = cases("enlarged", structured, variants=[BF16_128], q_len=128, kv_len=256)
