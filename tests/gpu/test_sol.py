"""Sol-Attn's router and tail against the float64 oracle."""

import pytest
import torch

from tests.support import eight_bit_checks, video_inputs
from tests.support.gpu import assert_same_bits, run_sol
from tests.support.oracle import Inputs, assert_only_rounding_error
from tests.support.sol_cases import CASES, NEGATIVE_SCALE, SolCall

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["exact", "8bit"])
def precision(request):
    if request.param == "8bit":
        request.getfixturevalue("has_eight_bits")
    return request.param


@pytest.mark.memcheck
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, precision):
    sol = case.build("cuda")
    results = run_sol(sol, precision)
    sol.check(precision, *results)
    assert_same_bits(run_sol(sol, precision), results)


@pytest.mark.parametrize("case", NEGATIVE_SCALE, ids=str)
def test_negative_scale(case):
    sol = case.build("cuda")
    sol.check("exact", *run_sol(sol))


def test_a_video_with_padded_text_has_the_usual_error(precision):
    """It has more blocks than a CTA of the router takes at once, and several waves of items."""
    length = 36_000 + 256
    kept = torch.arange(length, device="cuda").view(1, 1, 1, -1) < length - 150
    inputs = Inputs(*video_inputs.video(3, length, (30, 52)), kept)
    sol = SolCall(inputs, sinks=range(36_000, length))
    out, _, routing = run_sol(sol, precision)
    expected = sol.expected(routing).out
    if precision == "exact":
        assert_only_rounding_error(out, expected)
    else:
        limit = eight_bit_checks.limit_beside_sage(eight_bit_checks.RECORDED_SAGE_ERRORS["normal"])
        assert eight_bit_checks.error_in_per_cent(out, expected) <= limit
