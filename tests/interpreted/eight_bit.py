"""How the tests of the 8-bit kernels run a call."""

import pytest

from tests.support import eight_bit_checks, eight_bit_inputs
from tests.support.cases.case import INTERPRETED_SM_COUNT
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.oracle import oracle

ARCHITECTURES = (90, 100)
each_architecture = pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}a".format)

# The error depends on the number of keys: see test_eight_bit_error.py.
SHORT_LENGTH = 4096
TAIL_LENGTH = 16_384  # from which a single peak leaves its tail below P's range


def plan(inputs, arch, sm_count=INTERPRETED_SM_COUNT):
    call = plan_inputs(inputs, arch=arch, sm_count=sm_count, precision="8bit")
    assert any("_8bit" in launch.kernel for launch in call.launches)
    return call


def run(inputs, arch, sm_count=INTERPRETED_SM_COUNT, **options):
    """Returns (out, lse). The options are those of `run_plan`."""
    call = plan(inputs, arch, sm_count)
    run_plan(call, arch=arch, **options)
    return call.out, call.lse


def error_and_limit(run_call, kind, length, **options):
    """In per cent. The options are those of `eight_bit_inputs.draw`."""
    inputs = eight_bit_inputs.draw(kind, 128, length, **options)
    expected = oracle(inputs).out
    error = eight_bit_checks.error_in_per_cent(run_call(inputs)[0], expected)
    return error, eight_bit_checks.error_limit(kind, inputs, expected)
