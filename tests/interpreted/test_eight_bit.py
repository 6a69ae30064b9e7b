"""The 8-bit kernels, and the passes that quantise for them, on the GPU tests' calls."""

import itertools
import math
from functools import partial

import pytest

from b200_attn._kernels import table
from tests.interpreted import eight_bit, sampling
from tests.interpreted.checks import assert_same_bits, seed_of, sm_count_for
from tests.interpreted.eight_bit import ARCHITECTURES, each_architecture
from tests.ptx_interpreter import SCHEDULES
from tests.support import eight_bit_checks as checks
from tests.support.cases import Tag
from tests.support.eight_bit_cases import (
    CASES,
    TO_CANCEL_IN,
    TO_ENLARGE_IN,
    TO_PLANT_IN,
    TO_SHIFT,
    WITH_UNUSED_KEYS,
    WITH_WHOLE_BLOCKS,
)

# These run in both types and under every schedule. Between them they take every kernel.
_COMPARED = [case for case in CASES if case.name.startswith(("ragged", "scattered", "blocks_64"))]
# Of the others, each family takes one type.
_SAMPLED = {
    (case, arch)
    for name, variants in sampling.by_name(CASES).items()
    for case, arch in zip(
        sampling.pick([variants, variants[::-1]], name), ARCHITECTURES, strict=True
    )
}


def runner(case, arch, schedule=None):
    schedule = schedule or sampling.one_schedule(case.name, arch)[0]
    options = {"sm_count": sm_count_for(case), "seed": seed_of(case.name, arch)}
    return partial(eight_bit.run, arch=arch, schedule=schedule, **options)


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        sampling.run(case, arch, is_sampled=case in _COMPARED or (case, arch) in _SAMPLED)
        for case, arch in itertools.product(CASES, ARCHITECTURES)
    ],
)
def test_case(case, arch, exhaustive):
    inputs = case.build("cpu")
    schedules = SCHEDULES if exhaustive or case in _COMPARED else [None]
    first, *others = (runner(case, arch, schedule)(inputs) for schedule in schedules)
    checks.check_result(inputs, *first)
    for other in others:
        assert_same_bits(other, first)


def test_every_kernel_runs_under_each_schedule():
    compared = {
        eight_bit.plan(case.build("cpu"), arch).kernel
        for case, arch in itertools.product(_COMPARED, ARCHITECTURES)
    }
    assert compared == {index for index, each in table.VARIANTS.items() if each.precision == "8bit"}


@each_architecture
def test_the_cases_meant_for_it_are_split(arch):
    for case in (*CASES, *TO_PLANT_IN):
        last = eight_bit.plan(case.build("cpu"), arch, sm_count_for(case)).launches[-1]
        assert (last.kernel == "merge_splits") == (Tag.SPLIT in case.tags), case


@each_architecture
@pytest.mark.parametrize("case", WITH_UNUSED_KEYS, ids=str)
def test_unused_keys_change_nothing(case, arch):
    checks.check_that_unused_keys_change_nothing(runner(case, arch), case.build("cpu"))


def planted_in(*sampled):
    """Each case to plant in, but by default only those with these names."""
    return [
        sampling.run(case, is_sampled=case.name.partition("-")[0] in sampled)
        for case in TO_PLANT_IN
    ]


@each_architecture
@pytest.mark.parametrize("case", planted_in("unmasked", "sparse"))
def test_rows_of_padding_change_nothing(case, arch):
    checks.check_that_rows_of_padding_change_nothing(runner(case, arch), case.build("cpu"))


@each_architecture
@pytest.mark.parametrize("case", TO_PLANT_IN, ids=str)
def test_a_nan_reaches_the_output(case, arch):
    checks.check_that_it_reaches_the_output(runner(case, arch), case.build("cpu"), math.nan)


@each_architecture
@pytest.mark.parametrize("case", planted_in("unmasked"))
def test_an_infinity_reaches_the_output_as_a_nan(case, arch):
    checks.check_that_it_reaches_the_output(runner(case, arch), case.build("cpu"), -math.inf)


@each_architecture
@pytest.mark.parametrize("case", WITH_WHOLE_BLOCKS, ids=str)
def test_what_is_not_finite_stays_in_its_blocks(case, arch):
    checks.check_that_it_stays_in_its_blocks(runner(case, arch), case.build("cpu"))


@each_architecture
@pytest.mark.parametrize("case", planted_in("unmasked", "masked"))
def test_constant_channels_are_exact(case, arch):
    checks.check_that_constant_channels_are_exact(runner(case, arch), case.build("cpu"))


@each_architecture
def test_large_means_cost_no_precision(arch):
    checks.check_that_large_means_cost_no_precision(runner(TO_SHIFT, arch), TO_SHIFT.build("cpu"))


@each_architecture
def test_one_sign_is_not_enough_to_centre(arch):
    inputs = TO_SHIFT.build("cpu")
    checks.check_that_one_sign_is_not_enough_to_centre(runner(TO_SHIFT, arch), inputs)


@each_architecture
def test_opposite_values_cancel(arch):
    checks.check_that_opposite_values_cancel(runner(TO_CANCEL_IN, arch), TO_CANCEL_IN.build("cpu"))


@each_architecture
def test_huge_keys_spoil_no_other_block(arch):
    run, inputs = runner(TO_ENLARGE_IN, arch), TO_ENLARGE_IN.build("cpu")
    checks.check_that_huge_keys_spoil_no_other_block(run, inputs, 300)
