"""Small calls that reach the code of each kernel, and whose result depends on all of it."""

import math
import random
from dataclasses import replace
from itertools import accumulate, product

import torch

from tests.interpreted.mutation import Workload
from tests.support.cases import Draw, block_lists, padding
from tests.support.cases.block_masks import everything, scattered, with_blocks
from tests.support.cases.case import BF16_64, BF16_128, FP16_64, TILE
from tests.support.cases.masks import FORMS, encode, key_holes
from tests.support.cases.packed import packed, with_offsets
from tests.support.cases.ranges import (
    OVERFLOW_HEIGHT,
    OVERFLOW_V_SIZE,
    climb,
    jump,
    jump_to_extremes,
    magnified,
    planted,
    steered,
)
from tests.support.cases.shapes import grouped, plain
from tests.support.oracle import Inputs


def worker_sms(kernel):
    return 2 if "pairs" in kernel.tuning or (kernel.arch == 90 and kernel.tuning != "single") else 1


def three_items(kernel, item_rows):
    """For one worker, in bf16, of five key tiles each. The last item is redone.

    The second tile of each is plain, the third is tried again, and the last two rescale.
    """
    inputs = climb(Draw(kernel.variant, "cpu"), step=-60, q_len=item_rows, kv_len=600, heads=3)
    inputs.value[0, -1] *= 1e25
    return [Workload(inputs, worker_sms(kernel))]


def three_sparse_items(kernel):
    """As `three_items`, but of one query tile each. The count of five leaves one stage short."""
    (workload,) = three_items(kernel, item_rows=TILE)
    inputs = with_blocks(
        Draw(kernel.variant, "cpu"), everything, inner=lambda draw: workload.inputs
    )
    return [replace(workload, inputs=inputs)]


def three_masked_items(kernel):
    """As `three_items`, and then the mixed tiles, each of which waits for its scores by itself."""
    (workload,) = three_items(kernel, item_rows=2 * TILE)
    inputs = replace(workload.inputs, attn_mask=torch.ones(1, 1, dtype=torch.bool))
    return [replace(workload, inputs=inputs), *mixed_tiles(kernel)]


def short_items(kernel):
    """Ten for two workers, so that the queue wraps around. In bf16 three are redone.

    The rows that overflow lie in the first or in the second CTA of a pair. The last item has no
    successor, and so is finished by other code.
    """
    half = 2 * TILE if "pairs" in kernel.tuning else TILE
    inputs = steered(Draw(kernel.variant, "cpu"), q_len=2 * half, kv_len=2 * TILE, heads=10)
    inputs.key[:, :, :TILE, 0] = 1
    for head, row in ((1, 7), (4, half + 7), (9, half + 7)):
        inputs.query[:, head, row, 0] = OVERFLOW_HEIGHT
    if inputs.value.dtype == torch.bfloat16:
        inputs.value.mul_(OVERFLOW_V_SIZE)
    return [Workload(inputs, 2 * worker_sms(kernel))]


def few_sequences(kernel):
    inputs = packed(Draw(kernel.variant, "cpu"), [70, 200, 9], [140, 30, 260], heads=1)
    return [Workload(inputs, worker_sms(kernel))]


def one_steep_item(kernel):
    """Without a rescale, fp16 overflows in each of its tiles but the first."""
    inputs = climb(Draw(kernel.variant, "cpu"), step=-20, q_len=2 * TILE, kv_len=3 * TILE)
    return [Workload(inputs, worker_sms(kernel))]


def mild_and_steep(kernel):
    """A steep item throws away what its plain tile computes, and a mild one keeps it."""
    mild = plain(Draw(kernel.variant, "cpu"), 2 * TILE, 2 * TILE)
    return [Workload(mild, worker_sms(kernel)), *one_steep_item(kernel)]


def two_jumps(kernel):
    """In fp16 a plain tile leaves the range: at an early key in one call, and a late one next."""
    draw, sizes = Draw(kernel.variant, "cpu"), {"q_len": TILE, "kv_len": 3 * TILE}
    calls = [jump(draw, height=24, keys=TILE + key, **sizes) for key in (40, 110)]
    return [Workload(inputs, worker_sms(kernel)) for inputs in calls]


def second_tries(kernel):
    """Only the code that they add, and that of the careful tiles which follow them."""
    workloads = [*two_jumps(kernel), *one_steep_item(kernel)]
    mild = plain(Draw(kernel.variant, "cpu"), TILE, 3 * TILE)
    return [*workloads, Workload(mild, worker_sms(kernel), is_baseline=True)]


def rare_rows(kernel):
    """Rows that rescale, and ones with huge scores, no keys beside a NaN, or an infinite output."""
    draw = Draw(kernel.variant, "cpu")
    huge = magnified(draw, qk_size=1000, q_len=2 * TILE, kv_len=3 * TILE, scale=1000.0)
    short = planted(draw, "value", row=0, q_len=100, kv_len=20, is_causal=True, lower_right=True)
    infinite = planted(draw, "value", row=5, number=math.inf, q_len=100, kv_len=20)
    calls = huge, jump_to_extremes(draw), short, infinite
    return [*one_steep_item(kernel), *(Workload(each, worker_sms(kernel)) for each in calls)]


def one_peak_in_each_row(kernel):
    """Row r peaks at key r of the second tile walked, so high that all else rounds to zero.

    Some of the other rows are mild, so that each bit of their exponentials counts.
    """
    draw, keys = Draw(kernel.variant, "cpu"), torch.arange(TILE)
    inputs = steered(draw, q_len=2 * TILE, kv_len=2 * TILE)
    inputs.key[:, :, :TILE] = torch.eye(TILE)
    inputs.query[:, :, keys, keys] = 300
    return [Workload(inputs, worker_sms(kernel))]


def peaks_and_a_drop(kernel):
    """In the last call a plain tile lies so far below the reference that an exponent would wrap."""
    drop = jump(Draw(kernel.variant, "cpu"), height=-256, keys=slice(TILE), kv_len=2 * TILE)
    return [*one_peak_in_each_row(kernel), Workload(drop, worker_sms(kernel))]


def mixed_tiles(kernel):
    """One tile of each type of mask, on each route: aligned for TMA, for a load, and not at all."""
    draw, calls = Draw(kernel.variant, "cpu"), []
    for form in FORMS:
        mask = encode(draw.coin(TILE, 2 * TILE), form, draw.dtype)
        views = mask[:, :TILE], mask[:, 2 : 2 + TILE], mask[:, ::2], mask[:1, :TILE]
        calls += [Inputs(*draw.qkv(TILE, TILE), view) for view in views]
    return [Workload(inputs, worker_sms(kernel)) for inputs in calls]


def buffered_entries(kernel):
    """Only the code that they add. Each ring wraps around, within an item and from one to the next.

    Hopper has a copy of that code for a worker's first tile, an item's first, and the rest.
    """
    draw = Draw(kernel.variant, "cpu")
    inputs = plain(draw, TILE * (1 if kernel.arch == 90 else 2), 3 * TILE, heads=2)
    keep = draw.coin(inputs.query.size(2), 3 * TILE)
    masks = [encode(rows, form, draw.dtype) for rows in (keep, keep[:1]) for form in FORMS[:2]]
    full = replace(inputs, attn_mask=torch.ones_like(keep))
    return [
        *(Workload(replace(inputs, attn_mask=mask), sm_count=1) for mask in masks),
        Workload(full, sm_count=1, is_baseline=True),
    ]


def long_walk(kernel):
    """A walk reads the states of 32 tiles at a time, and these have three such groups.

    One query tile has a full and a mixed tile in each, and the other has two of both in the
    last.
    """
    draw, key_tiles, calls = Draw(kernel.variant, "cpu"), 72, []
    for longer in (0, 1):
        keep = torch.zeros(2, TILE, key_tiles, TILE, dtype=torch.bool)
        for tile in (0, 32, 64, 66, 68):
            query_tile = longer if tile <= 64 else 1 - longer
            keep[query_tile, :, tile] = True
            keep[query_tile, :, tile + 1] = draw.coin(TILE, TILE)
        calls.append(Inputs(*draw.qkv(2 * TILE, key_tiles * TILE), keep.view(2 * TILE, -1)))
    return [Workload(inputs, worker_sms(kernel)) for inputs in calls]


def needles():
    """One entry of each mask tile differs from the rest, so to miss it is to misjudge the tile.

    It moves down the rows from tile to tile, to meet each unrolled load. Contiguous rows are read
    in chunks, which the odd start makes overhang the inner tiles. Strided ones are read by entries.
    Only the first tile's is found at a glance. In the short query tile, all other entries differ.
    """
    rows = [(34 * load + 1) % TILE for load in range(16)]
    places = [(0, 0), (1, TILE - 1), *((row, 50) for row in rows), (34, 50)]
    draw, q_len, kv_len = Draw(BF16_64, "cpu"), TILE + 2, len(places) * TILE
    is_needle = torch.zeros(q_len, kv_len, dtype=torch.bool)
    for tile, (row, key) in enumerate(places):
        is_needle[[row, TILE + 1], tile * TILE + key] = True
    is_needle[TILE:] ^= True

    calls = []
    for form in FORMS:
        # A missed entry reads as 0, which is False in bool and keeps the key in the other forms.
        mask = encode(is_needle if form == "bool" else ~is_needle, form, draw.dtype)
        buffer = mask.new_zeros(q_len, 2 * kv_len)
        views = (buffer[:, 1 : 1 + kv_len], buffer.clone()[:, ::2])
        calls += [Inputs(*draw.qkv(q_len, kv_len), view.copy_(mask)) for view in views]
    return [Workload(inputs, sm_count=2) for inputs in calls]


def padded_at_either_end():
    """The states of 18 tiles are read as a chunk and two bytes, and each once has the padded one.

    There are enough blocks of rows for each warp, and each of a thread's rows, to hold a largest.
    """
    calls = []
    for variant, tile in ((BF16_128, 5), (FP16_64, 17)):
        pattern = key_holes((tile * TILE, (tile + 1) * TILE))
        sizes = {"q_len": 12 * TILE, "kv_len": 18 * TILE, "heads": 2}
        calls.append(padding.padded(Draw(variant, "cpu"), pattern, **sizes))
    return [Workload(inputs, sm_count=8) for inputs in calls]


def anchors_and_bounds():
    """Only the code that padding adds. Each head has a mask of its own, whose first tile is padded.

    A warp looks at 32 keys or rows at a time. In the second tile of four heads, the only anchor is
    in each such quarter in turn. In four more, one row of each quarter lacks it.
    """
    draw, heads = Draw(BF16_64, "cpu"), 9
    keep = torch.zeros(heads, TILE + 1, 2 * TILE, dtype=torch.bool)
    for quarter in range(4):
        keep[quarter, :, TILE + 32 * quarter + 7] = keep[4 + quarter, :, TILE] = True
        keep[4 + quarter, 32 * quarter + 5] = False
    keep[-1, :, TILE:] = True
    inputs = plain(draw, *keep.shape[1:], heads=heads)
    calls = [replace(inputs, attn_mask=encode(keep, form, draw.dtype, -1e4)) for form in FORMS[1:]]
    calls.append(padding.padded(draw, key_holes((0, 33 * TILE)), kv_len=34 * TILE))
    # A full tile is an anchor in itself, also where the first tile that counts has none.
    entries = torch.tensor([-1e4, -1e3, 0]).repeat_interleave(TILE)
    calls.append(replace(plain(draw, TILE + 1, 3 * TILE), attn_mask=entries.unsqueeze(0)))
    calls += [padding.padding_outweighed(draw, tensor, row=139) for tensor in ("query", "key")]
    return [
        *(Workload(each, sm_count=2) for each in calls),
        Workload(replace(inputs, attn_mask=keep), sm_count=2, is_baseline=True),
    ]


def five_pieces():
    """One item, split so that the merge runs both its unrolled loops and their remainders.

    In row r of the first five, piece r outweighs the others by more than fp32's range.
    """
    pieces, piece_keys, calls = 5, 4 * TILE, []
    for variant in (BF16_64, FP16_64):
        inputs = steered(Draw(variant, "cpu"), q_len=40, kv_len=pieces * piece_keys)
        inputs.query[..., :pieces] = inputs.key[..., :pieces] = 0
        for piece in range(pieces):
            inputs.query[..., piece, piece] = 200
            inputs.key[..., piece * piece_keys : (piece + 1) * piece_keys, piece] = 1
        calls.append(inputs)
    return [Workload(inputs, sm_count=pieces) for inputs in calls]


def two_items():
    """For one worker, which therefore needs tickets."""
    return [Workload(Inputs(*Draw(BF16_64, "cpu").qkv(1, 1, heads=2)), sm_count=1)]


def blocks_in_four_groups():
    """The index is made four groups of 32 tiles at a time, by a warp for each of nine rows.

    The first row has tiles in each group.
    """
    draw, heads, key_tiles = Draw(BF16_64, "cpu"), 9, 100
    inputs = grouped(draw, heads, 1, 1, q_len=TILE, kv_len=key_tiles * TILE, batch=1)
    kept = torch.zeros(heads, 1, key_tiles, dtype=torch.bool)
    kept[0, :, ::32] = kept[1:, :, 0] = True
    blocks = replace(inputs, block_mask=kept)
    both = replace(blocks, attn_mask=draw.coin(1, key_tiles * TILE, heads=0.9))
    return [Workload(each, sm_count=1) for each in (blocks, both)]


def _listed(draw, *counts, blocks):
    """A query tile for each of `counts`, beside a mask of keys."""
    sizes = {"q_len": TILE * len(counts), "kv_len": 64 * blocks - 9}
    inputs = with_blocks(draw, block_lists.by_counts(*counts), 64, **sizes)
    return replace(inputs, attn_mask=draw.coin(1, sizes["kv_len"], heads=0.9))


def private_steps(kernel):
    """For one worker. Its full barriers wrap around, and each item ends in a private step."""
    inputs = _listed(Draw(kernel.variant, "cpu"), (3, 13, 13), (2, 4, 6), (2, 2, 2), blocks=30)
    return [Workload(inputs, sm_count=1)]


def lists_of_each_kind(forms=("bool", "fp32")):
    """Nine lists take two CTAs. The first has blocks in each of a warp's loads."""
    counts = (21, 31, 40), *block_lists.COUNTS[-8:]
    keys = _listed(Draw(BF16_64, "cpu"), *counts, blocks=130)
    masks = (encode(keys.attn_mask, form, None) for form in forms)
    return [Workload(replace(keys, attn_mask=mask), sm_count=9) for mask in masks]


def many_unequal_jobs():
    """More jobs than the ranking has threads, and causal ones that have two pieces."""
    draw, heads = Draw(BF16_64, "cpu"), 600
    inputs = grouped(draw, heads, 1, 1, q_len=1, kv_len=16 * TILE, batch=1)
    many = with_blocks(draw, scattered(heads, share=0.08), inner=lambda draw: inputs)
    square = {"q_len": 16 * TILE, "kv_len": 16 * TILE, "heads": 3, "is_causal": True}
    causal = with_blocks(draw, scattered(3, share=0.2), **square)
    causal.block_mask[1, -1] = True  # a second piece that makes its job the costliest
    return [Workload(many, 3), Workload(causal, 1)]


def many_sequences():
    """More than the ranking has threads. A few have many keys, and the last ones are unused."""
    choices, count = random.Random(0), 900
    q_lens = [choices.choice([2] * 30 + [0, 50, 300]) for _ in range(count)]
    kv_lens = [choices.choice([1] * 30 + [0, 140, 300]) for _ in range(count)]
    q_offsets, kv_offsets = ([*accumulate(each), *[0] * 100] for each in (q_lens, kv_lens))
    lengths = {"q_len": sum(q_lens) + 5, "kv_len": sum(kv_lens), "heads": 1}
    inputs = with_offsets(Draw(BF16_64, "cpu"), q_offsets, kv_offsets, inner=plain, **lengths)
    calls = [inputs]
    # Illegal offsets: a tail that ends early, and one that begins with a small number.
    for name, (index, wrong) in product(("cu_seq_q", "cu_seq_k"), ((-1, 1), (count, 1))):
        spoilt = getattr(inputs, name).clone()
        spoilt[index] = wrong
        calls.append(replace(inputs, **{name: spoilt}))
    return [Workload(each, sm_count=2, is_valid=each is inputs) for each in calls]
