"""The error of 8 bits is at most 1.2 times SageAttention's, or 0.6% where that is more.

Both errors are a property of the length. The tails' grow with it, since their peaks stand higher,
and so does any bias, beside a result that averages to nothing. Sage's recorded figures are for
75,776 keys, which run with --exhaustive. At other lengths its model gives the limit.
"""

from functools import partial

import pytest
import torch

from tests.interpreted import eight_bit, sampling
from tests.support import eight_bit_inputs
from tests.support.eight_bit_checks import RECORDED_LENGTH, RECORDED_SAGE_ERRORS, error_in_per_cent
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


@pytest.mark.parametrize(
    "kind", [sampling.run(kind, is_sampled=kind == "normal") for kind in RECORDED_SAGE_ERRORS]
)
def test_the_model_of_sage_is_near_its_figures_and_no_kinder(kind):
    inputs = eight_bit_inputs.draw(kind, 128, RECORDED_LENGTH)
    error = error_in_per_cent(sage_model(inputs).bfloat16(), oracle(inputs).out)
    assert 0.8 <= error / RECORDED_SAGE_ERRORS[kind] <= 1.05
