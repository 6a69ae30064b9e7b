"""Who computes a piece is decided at run time. That must move the work, and change no bit."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from tests.interpreted.checks import (
    assert_same_bits,
    check_that_work_moves,
    run_and_count,
)
from tests.interpreted.sampling import one_of_each_family
from tests.support.cases import Draw
from tests.support.cases.block_masks import everything, listed, staircase, unequal, with_blocks
from tests.support.cases.case import BF16_64, BF16_128, TILE
from tests.support.cases.packed import packed
from tests.support.cases.ranges import OVERFLOW_HEIGHT, overflow
from tests.support.cases.shapes import grouped, plain
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.oracle import check

pytestmark = one_of_each_family

_EARLY = slice(3, 9)


def count_mmas(inputs, **options):
    return sum(run_and_count(inputs, **options)[1])


def many_redos(draw):
    """The first and the last items overflow, and two adjacent ones between them."""
    inputs = overflow(draw, _EARLY, q_len=256, kv_len=300, heads=14)
    inputs.query[:, [0, 3, 4], 200, 0] = OVERFLOW_HEIGHT
    return inputs


# Each is at least two waves on six SMs. At head size 128, Hopper pairs its CTAs for 256 rows.
_CALLS = {
    "dense": partial(plain, q_len=256, kv_len=300, heads=13),
    "causal": partial(plain, q_len=520, kv_len=520, heads=10, is_causal=True),
    "split": partial(plain, q_len=100, kv_len=21 * TILE, heads=7),
    "redo": many_redos,
    "blocks": partial(with_blocks, pattern=unequal, heads=3, q_len=640, kv_len=17 * TILE),
    "blocks_redo": partial(
        with_blocks, pattern=staircase, inner=overflow, keys=_EARLY, heads=2, q_len=760, kv_len=630
    ),
    "packed": partial(packed, q_lens=[300, 0, 77, 520, 1], kv_lens=[130, 9, 600, 50, 0]),
}


@pytest.mark.parametrize("kind", _CALLS)
def test_the_work_moves_and_the_bits_stay(kind, arch):
    inputs, gpu = _CALLS[kind](Draw(BF16_128, "cpu")), {"arch": arch, "sm_count": 6}
    launches = plan_inputs(inputs, **gpu).launches
    assert (launches[-1].kernel == "merge_splits") == (kind == "split")
    check_that_work_moves(inputs, **gpu)


# The call, its SMs, and how many pieces it has. They cost the same, and one of the last head's
# overflows.
_ONE_OVERFLOW = {
    "dense": (partial(overflow, q_len=256, kv_len=300, heads=7), 2, 7),
    "split": (partial(overflow, q_len=100, kv_len=20 * TILE), 5, 5),
    "blocks": (partial(with_blocks, pattern=everything, inner=overflow, heads=7), 1, 7),
    "packed": (partial(packed, q_lens=[100] * 3, kv_lens=[300] * 3, inner=overflow, heads=2), 1, 6),
}


@pytest.mark.parametrize("kind", _ONE_OVERFLOW)
def test_only_the_piece_that_overflowed_is_redone(kind, arch):
    make, sm_count, pieces = _ONE_OVERFLOW[kind]
    steep = make(Draw(BF16_128, "cpu"), rows=7, keys=_EARLY)
    mild = replace(steep, query=steep.query.clone())
    mild.query[..., 0] = 0
    # Moves that head forward, so that the same worker has pieces after it.
    middle = steep.query.size(1) // 2
    steep, mild = (
        replace(each, **{n: getattr(each, n).roll(middle, 1) for n in ("query", "key", "value")})
        for each in (steep, mild)
    )
    (result, mmas), (mild_result, mild_mmas) = (
        run_and_count(each, arch=arch, sm_count=sm_count) for each in (steep, mild)
    )
    check(steep, *result)
    assert sum(mmas) * pieces == sum(mild_mmas) * (pieces + 1)

    is_other = (steep.query[..., 0] == 0).all(-1, keepdim=True).expand_as(result[1]).clone()
    if kind == "packed":
        is_other[..., 100:] = True
    assert_same_bits([each[is_other] for each in result], [each[is_other] for each in mild_result])


@pytest.mark.parametrize("size", [(128, 128), (128, 256), (256, 128), (384, 128)], ids=str)
def test_a_query_tile_pays_only_for_its_own_blocks(size, arch):
    """A tile with no blocks visits one, and a sparse Blackwell kernel visits an even number."""
    draw, gpu = Draw(BF16_128, "cpu"), {"arch": arch, "sm_count": 2}
    per_tile = count_mmas(plain(draw, 2 * TILE, TILE), **gpu) // 2
    kept = [0, 1, 2], [3, 4], [], [5], [0, 2, 4, 5], [1]
    inputs = with_blocks(draw, listed(*kept), size, q_len=len(kept) * size[0], kv_len=6 * size[1])
    visits = [max(len(blocks) * size[1] // TILE, 1) for blocks in kept]
    if arch != 90 and size[0] % 256 != 0:
        visits = [count + count % 2 for count in visits]
    assert count_mmas(inputs, **gpu) == per_tile * sum(visits) * size[0] // TILE


_COSTS = 1, 4, 16, 2, 8  # in key tiles


def _by_cost(draw, kind, arch):
    if kind == "blocks":
        return with_blocks(draw, listed(*map(range, _COSTS)), q_len=5 * TILE, kv_len=16 * TILE)
    if kind == "packed":
        return packed(draw, [100] * 5, [cost * TILE for cost in _COSTS], heads=1)
    length = 5 * (192 if arch == 90 else 256)
    return plain(draw, length, length, is_causal=True)


@pytest.mark.parametrize("kind", ["blocks", "packed", "causal"])
def test_costly_entries_are_dealt_first(kind, arch):
    """Four workers draw in turn, so the first gets the first and the last of five entries."""
    inputs = _by_cost(Draw(BF16_64, "cpu"), kind, arch)
    _, mmas = run_and_count(inputs, arch=arch, sm_count=4, schedule="eager")
    assert len(mmas) == 4
    assert all(earlier > later for earlier, later in pairwise(mmas)), mmas


def test_a_long_list_has_each_entry_once_and_the_costly_ones_first(arch):
    """Each of the 512 threads that rank entries gets more than the 32 that it can remember."""
    entries, costly = 33 * 512 + 7, [5, 32, 33, 9000, 33 * 512 + 6]
    inputs = grouped(Draw(BF16_64, "cpu"), entries, 1, 1, q_len=1, kv_len=16 * TILE)
    kept = torch.zeros(entries, 1, 16, dtype=torch.bool)
    kept[..., 0] = kept[costly] = True
    call = plan_inputs(replace(inputs, block_mask=kept), arch=arch, sm_count=132)
    index, order, _ = call.launches
    run_plan(replace(call, launches=[index, order]), arch=arch)
    listed_entries = call.workspace[-4 * entries :].view(torch.int32).tolist()  # it comes last
    assert listed_entries[: len(costly)] == costly
    assert sorted(listed_entries) == list(range(entries))
