"""Each fault in our own kernels must break a rule, for the right reason, or change the result."""

import math
import random
import re

import pytest

from tests.interpreted.checks import check_schedules, seed_of
from tests.interpreted.mutation import CHANGED_BITS, mutants, verdict
from tests.interpreted.sampling import one_schedule
from tests.interpreted.targets import TARGETS
from tests.ptx_interpreter import SCHEDULES

# Without --exhaustive, a fault's mutants are tried in a seeded order until this many are dead.
_SAMPLED_KILLS = 3


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_original_passes(target, exhaustive):
    for index, workload in enumerate(each for each in target.make_workloads() if each.is_valid):
        schedules = SCHEDULES if exhaustive else one_schedule(str(target), index)
        check_schedules(workload.inputs, schedules=schedules, **target.gpu(workload))


def judge(target, untried, kills):
    """The verdicts by line. It takes the mutants that it has judged out of `untried`."""
    verdicts = {}
    while untried and sum(text is not None for text in verdicts.values()) < kills:
        mutant = untried.pop()
        verdicts[mutant.line] = verdict(target, mutant)
    return verdicts


def each_fault_of(targets):
    runs = [
        pytest.param(target, fault, id=f"{target}-{fault.name}")
        for target in targets
        for fault in target.faults
    ]
    return pytest.mark.parametrize(("target", "fault"), runs)


@each_fault_of(TARGETS)
def test_mutants_are_killed(target, fault, exhaustive, record_property):
    untried = mutants(fault, target)
    assert untried, "the pattern matches no line that a workload executes"
    random.Random(seed_of(str(target), fault.name)).shuffle(untried)
    verdicts = judge(target, untried, kills=math.inf if exhaustive else _SAMPLED_KILLS)

    survivors = sorted(line for line, text in verdicts.items() if text is None)
    changed = [line for line, text in verdicts.items() if text == CHANGED_BITS]
    findings = {line: text for line, text in verdicts.items() if text not in (None, CHANGED_BITS)}
    counts = {"break a rule": len(findings), "change bits": len(changed), "survive": len(survivors)}
    record_property("mutants", (str(target), counts))
    print(counts, "in lines", survivors)

    assert len(survivors) <= fault.redundant_lines, f"the mutants of lines {survivors} survive"
    assert findings or changed, "every mutant survives"
    for line, text in findings.items():
        assert any(re.search(reason, text) for reason in fault.reasons), f"line {line}: {text}"
        assert re.search(r"CTA \d+ warp \d+.*, line \d+ `", text), "it names no warp and line"
    if not untried:
        for reason in fault.reasons[: fault.required_reasons]:
            assert any(re.search(reason, text) for text in verdicts.values() if text), verdicts
