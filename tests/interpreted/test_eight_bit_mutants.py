"""The tests of the 8-bit kernels must notice a fault.

Their results are only near the right ones, so changed bits prove little. A fault of arithmetic must
fail the very check that guards against it.
"""

import math
import re
from functools import partial

import pytest

from tests.interpreted import eight_bit, test_mutants
from tests.interpreted.faults import eight_bit as faults
from tests.interpreted.mutation import Target, Workload
from tests.support import eight_bit_checks as checks
from tests.support.cases.case import BF16_128, Draw
from tests.support.eight_bit_cases import (
    CASES_BY_NAME,
    TO_CANCEL_IN,
    TO_PLANT_IN,
    TO_SHIFT,
    structured,
)


def on(case, check, *arguments):
    case = CASES_BY_NAME[f"{case}-{BF16_128}"] if isinstance(case, str) else case
    return lambda run: check(run, case.build("cpu"), *arguments)


def result_of(case):
    return on(case, lambda run, inputs: checks.check_result(inputs, *run(inputs)))


def error_of(kind, length):
    def check(run):
        error, limit = eight_bit.error_and_limit(run, kind, length)
        assert error <= limit

    return check


_PLAIN = TO_PLANT_IN[0]
_MASKED_KEYS = on("scattered_keys", checks.check_that_unused_keys_change_nothing)
_DROPPED_BLOCKS = on("blocks_64", checks.check_that_unused_keys_change_nothing)
_PADDING = on(_PLAIN, checks.check_that_rows_of_padding_change_nothing)
_NAN = on(_PLAIN, checks.check_that_it_reaches_the_output, math.nan)
_NAN_IN_A_BLOCK = on("blocks_grouped", checks.check_that_it_stays_in_its_blocks)
_CONSTANTS = on(_PLAIN, checks.check_that_constant_channels_are_exact)
_LARGE_MEANS = on(TO_SHIFT, checks.check_that_large_means_cost_no_precision)
_ONE_SIGN = on(TO_SHIFT, checks.check_that_one_sign_is_not_enough_to_centre)
_OPPOSITES = on(TO_CANCEL_IN, checks.check_that_opposite_values_cancel)

# The architecture, the kernel, its fault, and the check that must fail.
_GUARDS = [
    (100, "mark_keys", faults.MASKS_IGNORED, _MASKED_KEYS),
    (90, "mark_keys", faults.MASKS_IGNORED, _DROPPED_BLOCKS),
    (100, "measure_channels", faults.EVERY_KEY_IS_USED, _MASKED_KEYS),
    (90, "measure_channels", faults.NAN_IS_MEASURED, _NAN_IN_A_BLOCK),
    (90, "finish_channels", faults.EVERY_MEAN_TAKEN_OUT, _OPPOSITES),
    (100, "finish_channels", faults.EVERY_MEAN_TAKEN_OUT, error_of("unseen v + 10", 2048)),
    (100, "finish_channels", faults.EVERY_MEAN_TAKEN_OUT, _ONE_SIGN),
    (90, "finish_channels", faults.FIRST_VALUES_COUNT_AS_KEYS, _OPPOSITES),
    (90, "finish_channels", faults.NO_MEAN_TAKEN_OUT, _LARGE_MEANS),
    (90, "finish_channels", faults.CHANNEL_SCALE_OF_ZERO, result_of("all_zeros")),
    (90, "quantise", faults.EVERY_KEY_IS_USED, _MASKED_KEYS),
    (90, "quantise", faults.NAN_SETS_NO_SCALE, _NAN),
    (100, "quantise", faults.KEYS_KEEP_THEIR_MEAN, _LARGE_MEANS),
    *(
        (arch, "attention", fault, check)
        for arch in eight_bit.ARCHITECTURES
        for fault, check in (
            (faults.FIRST_TILE_S_SCALE, result_of("whole_tiles")),
            (faults.NEIGHBOUR_S_SCALE, _PADDING),
            (faults.KEYS_MEAN_NOT_IN_LSE, result_of("whole_tiles")),
            (faults.VALUES_MEAN_NOT_ADDED, result_of("whole_tiles")),
            (faults.VALUES_MEAN_NOT_ADDED, _CONSTANTS),
        )
    ),
    (90, "attention", faults.REFERENCE_NEVER_RISES, result_of("steep")),
    (
        100,
        "attention",
        faults.REFERENCE_NEVER_FALLS,
        error_of("tail, 1 peak", eight_bit.TAIL_LENGTH),
    ),
    (100, "attention", faults.SUM_CARRIES_NO_NAN, _NAN),
]


@pytest.mark.parametrize(
    ("arch", "kernel", "fault", "check"),
    [pytest.param(*each, id=f"sm_{each[0]}a-{each[1]}-{each[2].name}") for each in _GUARDS],
)
def test_a_fault_of_arithmetic_fails_its_check(arch, kernel, fault, check):
    planted = []

    def edit(name, ptx):
        if name.startswith(kernel):
            ptx, lines = re.subn(fault.pattern, fault.replacement, ptx)
            planted.append(lines)
        return ptx

    with pytest.raises(AssertionError):
        check(partial(eight_bit.run, arch=arch, sm_count=1, edit=edit))
    assert planted and all(planted), "the pattern matches no line"


class EightBitTarget(Target):
    def gpu(self, workload):
        return {**super().gpu(workload), "precision": "8bit"}


def three_items():
    """On one SM, so that its rings wrap around."""
    return [Workload(structured(Draw(BF16_128, "cpu"), 40, 300, heads=(3, 1, 1)), sm_count=1)]


_TARGETS = [
    EightBitTarget(90, "attention_bf16_d128_8bit", three_items, faults.HOPPER),
    EightBitTarget(100, "attention_bf16_d128_8bit", three_items, faults.BLACKWELL),
    EightBitTarget(100, "measure_channels", three_items, faults.MEASURE),
    EightBitTarget(100, "finish_channels", three_items, faults.FINISH),
    EightBitTarget(100, "quantise", three_items, faults.MEASURE),
]


@test_mutants.each_fault_of(_TARGETS)
def test_a_fault_of_synchronisation_breaks_a_rule(target, fault, exhaustive, record_property):
    test_mutants.test_mutants_are_killed(target, fault, exhaustive, record_property)
