"""The whole shared case list against float64."""

import itertools
from dataclasses import replace

import pytest
import torch

from b200_attn._kernels.table import Masking
from tests.interpreted.checks import assert_same_bits, check_schedules, seed_of, sm_count_for
from tests.interpreted.kernels import KERNELS, aimed_at
from tests.interpreted.sampling import (
    by_name,
    is_large,
    one_in,
    one_schedule,
    pick,
    run,
)
from tests.ptx_interpreter import SCHEDULES
from tests.support.cases import CASES, CASES_BY_NAME, Draw
from tests.support.cases.case import BF16, BF16_128, TILE
from tests.support.cases.ranges import one_key_in_each_row
from tests.support.interpreter import ARCHITECTURES, run_inputs
from tests.support.oracle import check

# These differ only in their slope, so the families share them out.
_LARGE_CLIMBS = {
    f"climb_{step:+g}_large": arch
    for arch, steps in ((90, (7.5, -8.5, 20)), (100, (-7.5, 8.5, -20)))
    for step in steps
}


def sample(name, variants):
    """The runs of a case that are made by default, each as a variant and an architecture.

    Each family takes one variant. sm_103a differs from sm_100a only in its softmax.
    """
    if name in _LARGE_CLIMBS:
        return [(pick(variants, name), _LARGE_CLIMBS[name])]
    hopper = pick(variants, name)
    blackwell = pick([each for each in variants if each is not hopper] or variants, name, 100)
    has_third = not is_large(name) and one_in(4, name, "sm_103a")
    return [(hopper, 90), (blackwell, 100), *[(pick(variants, name, 103), 103)] * has_third]


_SAMPLES = {name: sample(name, variants) for name, variants in by_name(CASES).items()}
_SAMPLED = {each for sampled in _SAMPLES.values() for each in sampled}
# These get every schedule, and must give the same bits under each.
_COMPARED = {
    pick(sampled, name, "compared")
    for name, sampled in _SAMPLES.items()
    if not is_large(name) and one_in(4, name, "schedules")
}


@pytest.mark.parametrize(
    ("case", "arch"),
    [run(*each, is_sampled=each in _SAMPLED) for each in itertools.product(CASES, ARCHITECTURES)],
)
def test_case(case, arch, exhaustive):
    compares = exhaustive or (case, arch) in _COMPARED
    check_schedules(
        case.build("cpu"),
        arch=arch,
        sm_count=sm_count_for(case),
        schedules=SCHEDULES if compares else one_schedule(case.name, arch),
        seed=seed_of(case.name, arch),
    )


@pytest.mark.parametrize("arch", [run(arch, is_sampled=arch == 100) for arch in ARCHITECTURES])
def test_one_head_of_4096_under_each_schedule(arch):
    check_schedules(CASES_BY_NAME[f"one_head_4096-{BF16_128}"].build("cpu"), arch=arch)


@pytest.mark.parametrize(
    "kernel", [run(each, is_sampled=each.arch != 103) for each in KERNELS if each.variant in BF16]
)
def test_a_row_of_one_key_is_that_key_s_value(kernel):
    """The key's P is not 1, so the divisor must be rounded as P is. The LSE must not be."""
    q_len = 4 * TILE if "pairs" in kernel.tuning else 100
    inputs, expected = one_key_in_each_row(Draw(kernel.variant, "cpu"), q_len)
    if kernel.masking is not Masking.NONE:
        inputs = replace(inputs, attn_mask=torch.arange(inputs.key.size(2)).view(1, -1) != 9)
    out, lse = run_inputs(aimed_at(kernel, inputs), **kernel.options)
    assert_same_bits(out, expected)
    check(inputs, out, lse)
