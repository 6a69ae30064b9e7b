"""A masked 8-bit call goes to the exact kernel if it keeps too little, and the GPU decides."""

from dataclasses import replace

import pytest
import torch

from b200_attn import _C
from b200_attn._kernels import devices, table
from b200_attn._selfcheck import probes
from tests.interpreted import sampling, test_mutants
from tests.interpreted.checks import assert_same_bits, seed_of, sm_count_for
from tests.interpreted.eight_bit import each_architecture
from tests.interpreted.faults import eight_bit as faults
from tests.interpreted.mutation import Target, Workload
from tests.ptx_interpreter import SCHEDULES
from tests.support.cases.case import BF16_128, TILE, Draw
from tests.support.duals import DUALS, thresholds
from tests.support.eight_bit_cases import structured
from tests.support.interpreter import plan_inputs, run_inputs, run_plan
from tests.support.plan import plan

_MMA = r"wgmma\.mma_async|tcgen05\.mma"
_PASSES = "measure_channels", "finish_channels", "quantise"

each_outcome = pytest.mark.parametrize("outcome", ["8bit", "exact"])


def precision_that_worked(counts):
    (worker,) = (each.kernel for each in counts if each.total(_MMA))
    return "8bit" if "8bit" in worker else "exact"


def plan_dual(inputs, outcome, **gpu):
    density = thresholds(inputs, gpu["arch"])[outcome]
    return plan_inputs(inputs, precision="8bit", least_density=density, **gpu)


@each_architecture
@each_outcome
@pytest.mark.parametrize("case", DUALS, ids=str)
def test_only_the_chosen_kernel_works_and_it_gives_its_own_bits(case, outcome, arch, exhaustive):
    inputs, gpu = case.build("cpu"), {"arch": arch, "sm_count": sm_count_for(case)}
    expected = run_inputs(inputs, precision=outcome, **gpu)
    is_compared = exhaustive or case is DUALS[1]
    for schedule in SCHEDULES if is_compared else sampling.one_schedule(case.name, arch, outcome):
        call, counts = plan_dual(inputs, outcome, **gpu), []
        run_plan(call, arch=arch, schedule=schedule, seed=seed_of(case.name), counts=counts)
        assert_same_bits((call.out, call.lse), expected)
        assert precision_that_worked(counts) == outcome
        writes = [each.total(r"st\.global") > 0 for each in counts if each.kernel in _PASSES]
        assert writes == [outcome == "8bit"] * len(_PASSES)


@each_outcome
def test_every_row_of_a_long_index_counts(outcome):
    """There are more than the helper's threads load at once. Only the choice is run."""
    draw = Draw(BF16_128, "cpu")
    inputs = structured(draw, 1, 3 * TILE, heads=(9000, 1, 1))
    inputs = replace(inputs, block_mask=draw.coin(9000, 1, 3), block_size=(64, TILE))
    call = plan_dual(inputs, outcome, arch=90)
    assert call.launches[1].kernel == "choose_precision"
    run_plan(replace(call, launches=call.launches[:2]), arch=90)
    # The workspace begins with the tickets of the 8-bit kernel, which are spent unless it has won.
    assert (call.workspace[:4].view(torch.int32).item() == 0) == (outcome == "8bit")


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(index, id=table.name(index))
        for index, each in table.VARIANTS.items()
        if each.precision == "8bit" and each.masking is not table.Masking.NONE
    ],
)
def test_the_self_check_passes_on_each_side_of_a_dual(monkeypatch, index):
    gpu, outcomes = {"arch": table.KERNELS[index].arch, "sm_count": 4}, []

    def interpret(*arguments):
        call = plan(*arguments, **gpu)
        run_plan(call, arch=gpu["arch"], counts=(counts := []))
        outcomes.append(precision_that_worked(counts))
        return call.out, call.lse, 0, call.kernel

    monkeypatch.setattr(devices, "find_gpu", lambda device: devices.Gpu("interpreted", **gpu))
    monkeypatch.setattr(_C, "forward", interpret)
    all_probes = probes.probes(torch.device("cpu"), table.VARIANTS[index])
    results = [probes.run(each) for each in all_probes if each.least_density is not None]
    assert all(result.passed for result in results), results
    assert outcomes == ["8bit", "exact"]


class DualTarget(Target):
    def gpu(self, workload):
        return {**super().gpu(workload), "precision": "8bit", "least_density": 0.5}


def either_side():
    inputs = structured(Draw(BF16_128, "cpu"), 20, 3 * TILE)
    masks = (torch.arange(3 * TILE)[None] < tiles * TILE for tiles in (1, 2))
    return [Workload(replace(inputs, attn_mask=mask), sm_count=1) for mask in masks]


_TARGET = DualTarget(100, "choose_precision", either_side, faults.CHOOSE, by_workspace=True)


@test_mutants.each_fault_of([_TARGET])
def test_a_fault_in_the_choice_is_noticed(target, fault, exhaustive, record_property):
    test_mutants.test_mutants_are_killed(target, fault, exhaustive, record_property)
