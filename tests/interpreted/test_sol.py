"""Sol-Attn's router and tail against the float64 oracle."""

import itertools

import pytest

from tests.interpreted import sampling
from tests.interpreted.checks import seed_of
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.sol_cases import CASES, NEGATIVE_SCALE

_KERNELS = [(90, "exact"), (90, "8bit"), (100, "exact"), (100, "8bit"), (103, "exact")]


def is_sampled(case, arch, precision):
    """Each kernel takes one type. The long case is for the B200, since a GPU runs it on Hopper."""
    name = case.name.rpartition("-")[0]
    if name == "sol_long" and arch != 100:
        return False
    variants = sampling.by_name([*CASES, *NEGATIVE_SCALE])[name]
    is_due = arch != 103 or name == "sol_padded"
    return is_due and case is sampling.pick(variants, name, arch, precision)


@pytest.mark.parametrize(
    ("case", "arch", "precision"),
    [
        sampling.run(case, *kernel, is_sampled=is_sampled(case, *kernel))
        for case, kernel in itertools.product([*CASES, *NEGATIVE_SCALE], _KERNELS)
        if case not in NEGATIVE_SCALE or kernel[1] == "exact"
    ],
)
def test_case(case, arch, precision):
    sol = case.build("cpu")
    call = plan_inputs(sol.inputs, arch=arch, precision=precision, sol=sol.settings)
    assert ("_8bit" in call.launches[-1].kernel) == (precision == "8bit")
    (schedule,) = sampling.one_schedule(case.name, arch, precision)
    run_plan(call, arch=arch, schedule=schedule, seed=seed_of(case.name))
    sol.check(precision, call.out, call.lse, call.routing)
