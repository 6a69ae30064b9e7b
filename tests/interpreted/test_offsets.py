"""Offsets that are out of order or out of range fail an assertion that names them."""

import re
from dataclasses import replace

import pytest

from tests.ptx_interpreter import Finding
from tests.support.cases.case import BF16_64, Draw
from tests.support.cases.packed import with_offsets
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.offsets import SHORT_LISTS, TOTAL, are_legal_offsets

each_name = pytest.mark.parametrize("name", ["cu_seq_q", "cu_seq_k"])


def blamed(name, offsets, total, arch):
    """The argument that the first kernel names, if any. The other offsets are all zeros."""
    both = (offsets, [0] * len(offsets))[:: 1 if name == "cu_seq_q" else -1]
    lengths = dict(
        zip(("q_len", "kv_len"), (total, 1)[:: 1 if name == "cu_seq_q" else -1], strict=True)
    )
    call = plan_inputs(with_offsets(Draw(BF16_64, "cpu"), *both, heads=1, **lengths), arch=arch)
    try:
        run_plan(replace(call, launches=call.launches[:1]), arch=arch)
    except Finding as finding:
        assert finding.rule == "assertion", finding
        return re.search("cu_seq_.", str(finding))[0]
    return None


@pytest.mark.parametrize(("name", "arch"), [("cu_seq_q", 90), ("cu_seq_k", 100)])
def test_just_the_legal_lists_pass(name, arch, exhaustive):
    for offsets in (
        SHORT_LISTS if exhaustive else SHORT_LISTS[:258] + SHORT_LISTS[258::7] + [[0, -1, 0, 1]]
    ):
        expected = None if are_legal_offsets(offsets, TOTAL) else name
        assert blamed(name, offsets, TOTAL, arch) == expected, offsets


@each_name
@pytest.mark.parametrize("arch", [90, 100, 103])
def test_a_fault_is_found_wherever_it_lies_among_the_threads(name, arch):
    good = [*range(1000), *[0] * 300]
    assert blamed(name, good, 999, arch) is None
    for index in (1, 2, 3, 95, 96, 97, 998, 1001, 1100, 1299):
        for wrong in (-(2**31), 2**31 - 1, 0 if 1 < index < 1000 else 999):
            assert blamed(name, [*good[:index], wrong, *good[index + 1 :]], 999, arch) == name
