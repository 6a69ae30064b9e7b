"""The error of 8 bits is at most 1.2 times SageAttention's, or 0.6% where that is more.

Both errors are a property of the length. The tails' grow with it, since their peaks stand higher,
and so does any bias, beside a result that averages to nothing. Sage's recorded figures are for
75,776 keys, which run with --exhaustive. At other lengths its model gives the limit.
"""

from functools import partial

import pytest
import torch

from tests.interpreted import eight_bit, sampling
from tests.ptx_interpreter import SCHEDULES
from tests.support import eight_bit_inputs
from tests.support.eight_bit_checks import (
    RECORDED_LENGTH,
    RECORDED_SAGE_ERRORS,
    error_beside_another_clip,
    error_in_per_cent,
)
from tests.support.oracle import oracle
from tests.support.sage_model import sage_model

_SIZES = [
    (eight_bit.SHORT_LENGTH, torch.bfloat16),
    (eight_bit.SHORT_LENGTH, torch.float16),
    (RECORDED_LENGTH, torch.bfloat16),
]
_RUNS = [
    *(
        sampling.run(kind, *size, is_sampled=size == _SIZES[0])
        for kind in eight_bit_inputs.KINDS
        for size in _SIZES
    ),
    sampling.run("tail, 1 peak", eight_bit.TAIL_LENGTH, torch.bfloat16, is_sampled=True),
]


@eight_bit.each_architecture
@pytest.mark.parametrize(("kind", "length", "dtype"), _RUNS)
def test_the_error_is_within_its_limit(kind, length, dtype, arch, record_property):
    (schedule,) = sampling.one_schedule(kind, arch)
    # More SMs would split the keys, and short sums are kinder.
    run = partial(eight_bit.run, arch=arch, sm_count=1, schedule=schedule)
    error, limit = eight_bit.error_and_limit(run, kind, length, dtype=dtype)
    call = f"sm_{arch}a, {length} keys, {dtype}, {kind}"
    record_property("figure", f"8 bits, interpreted, {call}: {error:.2f}% of at most {limit:.2f}%")
    assert error <= limit


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("offset", [10, 100])
def test_other_tokens_values_do_not_spoil_a_row_on_a_b200(offset, schedule):
    run = partial(eight_bit.run, arch=100, sm_count=1, schedule=schedule)
    error, limit = eight_bit.error_and_limit(run, f"unseen v + {offset}", 2048)
    assert error <= limit
    error, limit = error_beside_another_clip(
        run, eight_bit_inputs.draw("normal", 256, 2048), offset
    )
    assert error <= limit


def test_a_b200_seldom_rescales_normal_scores():
    """It counts the rescales of each warp, so the tiles on which PV waits are no more than that."""
    tiles, stores_of_p, stores_of_o = 64, 2, 4
    counts = []
    eight_bit.run(eight_bit_inputs.draw("normal", 256, 128 * tiles), 100, 1, counts=counts)
    (attention,) = (each for each in counts if each.kernel.startswith("attention"))
    stage_tiles = 2 * tiles
    rescales = (attention.total(r"tcgen05\.st") - 4 * stage_tiles * stores_of_p) / stores_of_o
    assert 0 <= rescales <= stage_tiles / 4


@pytest.mark.parametrize(
    "kind", [sampling.run(kind, is_sampled=kind == "normal") for kind in RECORDED_SAGE_ERRORS]
)
def test_the_model_of_sage_is_near_its_figures_and_no_kinder(kind):
    inputs = eight_bit_inputs.draw(kind, 128, RECORDED_LENGTH)
    error = error_in_per_cent(sage_model(inputs).bfloat16(), oracle(inputs).out)
    assert 0.8 <= error / RECORDED_SAGE_ERRORS[kind] <= 1.05
