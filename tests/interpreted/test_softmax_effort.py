"""Which tiles take a maximum, and which are tried again. No result shows it, but the speed does."""

import pytest

from tests.interpreted.checks import sm_count_for
from tests.interpreted.effort import effort, extra_effort
from tests.interpreted.sampling import by_name, pick, run
from tests.support.cases import CASES, CASES_BY_NAME, VARIANTS, Draw, Tag
from tests.support.cases.case import TILE, TWO
from tests.support.cases.ranges import jump, wide
from tests.support.cases.shapes import plain
from tests.support.interpreter import ARCHITECTURES

each_family = pytest.mark.parametrize("arch", [90, 100], ids="sm_{}a".format)
each_type = pytest.mark.parametrize("variant", TWO, ids=str)

_ROWS = 768  # whole items in every kernel


def softmax_warps(arch):
    return _ROWS // (16 if arch == 90 else 32)


def second_try_runs():
    """By default, one variant of each case on each family."""
    for name, variants in by_name(c for c in CASES if Tag.SECOND_TRY in c.tags).items():
        for arch in ARCHITECTURES:
            sampled = None if arch == 103 else pick(variants, name, arch)
            yield from (run(case, arch, is_sampled=case == sampled) for case in variants)


@pytest.mark.parametrize(("case", "arch"), list(second_try_runs()))
def test_second_try_cases_are_tried_again_and_not_redone(case, arch):
    extra = extra_effort(case.build("cpu"), arch=arch, sm_count=sm_count_for(case))
    assert extra.is_only_second_tries, extra


@each_family
@each_type
@pytest.mark.parametrize("name", ["sink", "wide", "wide_one_ragged_key"])
def test_sinks_and_wide_scores_cause_no_redo(name, variant, arch):
    assert extra_effort(CASES_BY_NAME[f"{name}-{variant}"].build("cpu"), arch=arch).mmas == 0


@each_family
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_normal_scores_take_a_maximum_only_in_an_item_s_first_tile(variant, arch):
    inputs = plain(Draw(variant, "cpu"), _ROWS, 5 * TILE - 9)
    assert effort(inputs, arch=arch).careful_tiles == softmax_warps(arch)


@each_family
@pytest.mark.parametrize(("variant", "size"), list(zip(TWO, (100, 30), strict=True)), ids=str)
def test_wide_scores_stay_careful_and_so_need_no_second_try(variant, size, arch):
    tiles = 4
    extra = extra_effort(wide(Draw(variant, "cpu"), size, _ROWS, tiles * TILE), arch=arch)
    assert extra == (0, 0, (tiles - 1) * softmax_warps(arch))


@each_family
@each_type
@pytest.mark.parametrize("key", [0, 95, 96, 127])
def test_one_score_beyond_the_range_costs_its_warp_one_second_try(key, variant, arch):
    """Blackwell judges the first 96 keys by their sum, and the others by their maximum."""

    def extra(height):
        inputs = jump(Draw(variant, "cpu"), height, key, rows=77, kv_len=2 * TILE)
        inputs.query[..., 1:] = 0  # so that every other score is 0
        return extra_effort(inputs, arch=arch)

    range_bits = 96 if variant == TWO[0] else 15
    assert extra(range_bits - 0.5) == (0, 0, 0)
    pairs_of_a_try = 32 if arch == 90 else 48
    assert extra(range_bits + 0.5) == (0, pairs_of_a_try, 1)
