"""The kernels that `tune` or the plan may choose in the default's place, on their cases."""

from collections import defaultdict
from functools import partial
from itertools import product

import pytest

from tests.interpreted.checks import (
    check_schedules,
    check_that_work_moves,
    run_and_count,
    seed_of,
    sm_count_for,
)
from tests.interpreted.kernels import ALTERNATIVES, aimed_at, takes
from tests.interpreted.sampling import by_name, is_large, one_in, one_schedule, pick, run
from tests.ptx_interpreter import SCHEDULES
from tests.support.cases import MOSTLY_UNMASKED, Draw, ranges, shapes
from tests.support.cases.case import BF16_128, FP16_128, TILE
from tests.support.interpreter import plan_inputs

_PAIRS = [kernel for kernel in ALTERNATIVES if "pairs" in kernel.tuning]


def should_serve(kernel, inputs):
    if "pairs" in kernel.tuning and (inputs.is_causal or inputs.cu_seq_q is not None):
        return False
    return inputs.attn_mask is None


# For each way to build an alternative, one in so many of the small cases and of the large ones. The
# last five only drop the pairs, add a wait, or change an exponential.
_SHARES = {
    ("pairs", "Blackwell"): (3, 4),
    ("narrow", "Blackwell"): (4, 6),
    ("narrow", "Hopper"): (8, None),
    ("single", "Hopper"): (12, None),
    ("paced", "Blackwell"): (8, None),
    ("polynomial", "Blackwell"): (6, None),
    ("pairs_paced", "Blackwell"): (16, None),
    ("pairs_polynomial", "Blackwell"): (16, None),
}


def runs():
    """A case that is chosen runs in one dtype, on one of the family's architectures."""
    builds = defaultdict(list)
    for kernel in ALTERNATIVES:
        builds[kernel.tuning, "Hopper" if kernel.arch == 90 else "Blackwell"].append(kernel)
    for name, variants in by_name(MOSTLY_UNMASKED).items():
        for build, kernels in builds.items():
            every = [(c, k) for c in variants for k in kernels if c.variant == k.variant]
            share = _SHARES[build][is_large(name)]
            is_chosen = every and share and one_in(share, name, build)
            sampled = pick(every, name, build, "kernel") if is_chosen else None
            yield from (run(*each, is_sampled=each == sampled) for each in every)


@pytest.mark.parametrize(("case", "kernel"), list(runs()))
def test_case(case, kernel, exhaustive):
    """A call that is too short for a pair gets more rows. One that it cannot serve is declined."""
    original = case.build("cpu")
    inputs = aimed_at(kernel, original)
    assert (inputs is not None) == should_serve(kernel, original)
    if inputs is not None:
        check_schedules(
            inputs,
            sm_count=sm_count_for(case),
            schedules=SCHEDULES if exhaustive else one_schedule(case.name, str(kernel)),
            seed=seed_of(case.name, str(kernel)),
            **kernel.options,
        )


def overflow_in_either_cta(draw):
    """In the first CTA of a pair, in the second, in both, and in the last item."""
    inputs = ranges.overflow(draw, slice(3, 9), rows=300, q_len=400, kv_len=260, heads=7)
    inputs.query[:, [0, 3], 5, 0] = inputs.query[:, [2, 3], 399, 0] = ranges.OVERFLOW_HEIGHT
    return inputs


# Each has more items than there are pairs, and so leaves a last wave part empty.
_CALLS = {
    "ragged": partial(shapes.peaked, q_len=257, kv_len=300, heads=7),
    "grouped": partial(shapes.grouped, q_heads=7, k_heads=1, v_heads=7, q_len=500),
    "redo": overflow_in_either_cta,
    "split": partial(shapes.plain, q_len=300, kv_len=24 * TILE - 5, heads=4),
}


def moving_runs():
    """By default each call runs on sm_100a, in one type. Only bf16 has a redo."""
    sampled = {"ragged": BF16_128, "grouped": FP16_128, "redo": BF16_128, "split": FP16_128}
    for kind, kernel in product(_CALLS, _PAIRS):
        yield run(
            kind,
            kernel,
            is_sampled=(kernel.arch, kernel.variant, kernel.tuning)
            == (100, sampled[kind], "pairs"),
        )


@pytest.mark.parametrize(("kind", "kernel"), list(moving_runs()))
def test_work_moves_between_pairs_and_the_bits_stay(kind, kernel):
    inputs, gpu = _CALLS[kind](Draw(kernel.variant, "cpu")), {"sm_count": 6, **kernel.options}
    assert takes(inputs, kernel)
    assert (plan_inputs(inputs, **gpu).launches[-1].kernel == "merge_splits") == (kind == "split")
    check_that_work_moves(inputs, **gpu)


@pytest.mark.parametrize("kernel", [run(each, is_sampled=each.is_sampled) for each in _PAIRS])
def test_a_pair_whose_second_cta_has_no_rows(kernel, exhaustive):
    inputs = shapes.plain(Draw(kernel.variant, "cpu"), q_len=64 * TILE + 5, kv_len=TILE + 5)
    assert takes(inputs, kernel)
    schedules = SCHEDULES if exhaustive else one_schedule(str(kernel))
    check_schedules(inputs, sm_count=5, schedules=schedules, **kernel.options)


@pytest.mark.parametrize("kernel", [run(each, is_sampled=each.is_sampled) for each in _PAIRS])
def test_the_first_cta_of_a_pair_issues_the_mmas_of_both(kernel):
    inputs = shapes.plain(Draw(kernel.variant, "cpu"), q_len=4 * TILE, kv_len=2 * TILE)
    _, alone = run_and_count(inputs, arch=kernel.arch)
    _, paired = run_and_count(inputs, **kernel.options)
    assert alone[0] == alone[1] > 0
    assert paired == [alone[0], 0]
