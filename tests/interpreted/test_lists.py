"""A sparse kernel computes and loads no more than its lists need."""

import math

import pytest

from tests.interpreted.checks import check_schedules
from tests.support.cases import Draw
from tests.support.cases.block_lists import BLOCK, by_counts
from tests.support.cases.block_masks import with_blocks
from tests.support.cases.case import BF16_64


def steps_and_tiles(arch, *counts):
    """Of one query tile: how many tiles each of its rows meets, and how many it loads."""

    def totals(counts):
        sizes = {"q_len": 2 * BLOCK, "kv_len": 16 * BLOCK}
        inputs, ran = with_blocks(Draw(BF16_64, "cpu"), by_counts(counts), BLOCK, **sizes), []
        check_schedules(inputs, arch=arch, schedules=["eager"], counts=ran)
        opcodes = r"wgmma\.mma_async|tcgen05\.mma", r"cp\.async\.bulk\.tensor\.5d\.shared"
        return [ran[-1].total(opcode) for opcode in opcodes]

    own, four, eight = (totals(each) for each in (counts, (8, 0, 0), (16, 0, 0)))
    return tuple(4 + 4 * (x - a) / (b - a) for x, a, b in zip(own, four, eight, strict=True))


@pytest.mark.parametrize("counts", [(4, 4, 4), (3, 5, 5), (2, 3, 8), (5, 4, 3)], ids=str)
def test_hopper_takes_as_many_steps_as_its_longer_list_needs(counts):
    common, *own = counts
    steps, tiles = steps_and_tiles(90, *counts)
    assert steps == math.ceil((common + max(own)) / 2)
    assert tiles <= (sum(counts) + 2) // 2  # the common blocks are loaded once, but for one


@pytest.mark.parametrize("counts", [(4, 4, 4), (1, 5, 3)], ids=str)
def test_blackwell_takes_the_union_in_an_even_number_of_tiles(counts):
    tiles = 2 * math.ceil(sum(counts) / 4)
    assert steps_and_tiles(100, *counts) == (tiles, tiles)
