"""The 8-bit kernels against float64, and against the interpreter."""

import math
from dataclasses import replace

import pytest
import torch

from tests.gpu.test_interpreter import record_distances
from tests.support import eight_bit_checks as checks
from tests.support import eight_bit_inputs
from tests.support.cases import Tag
from tests.support.eight_bit_cases import (
    CASES,
    CASES_BY_NAME,
    TO_CANCEL_IN,
    TO_ENLARGE_IN,
    TO_PLANT_IN,
    TO_SHIFT,
    WITH_UNUSED_KEYS,
    WITH_WHOLE_BLOCKS,
)
from tests.support.gpu import (
    architecture,
    assert_same_bits,
    in_several_waves,
    normal,
    peak_beyond_results,
    run_pinned,
)
from tests.support.interpreter import run_inputs
from tests.support.oracle import oracle

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("has_eight_bits")]


def run(inputs, with_lse=True):
    """Pinned, since 8 bits would not pay for most of these calls."""
    results, kernel = run_pinned(inputs, precision="8bit", with_lse=with_lse)
    assert "8bit" in kernel
    return results


@pytest.mark.memcheck
@pytest.mark.parametrize("case", CASES, ids=str)
def test_alone(case):
    inputs = case.build("cuda")
    out, lse = run(inputs)
    checks.check_result(inputs, out, lse)
    assert_same_bits(run(inputs, with_lse=False)[0], out)


@pytest.mark.parametrize("case", [case for case in CASES if Tag.COPY not in case.tags], ids=str)
def test_in_several_waves(case):
    """Alone, a small case gives no CTA a second item."""
    inputs = case.build("cuda")
    copies = in_several_waves(inputs)
    results = run(copies)
    checks.check_result(inputs, *results)
    assert_same_bits(run(copies), results)


@pytest.mark.parametrize("case", WITH_UNUSED_KEYS, ids=str)
def test_unused_keys_change_nothing(case):
    checks.check_that_unused_keys_change_nothing(run, case.build("cuda"))


@pytest.mark.parametrize("case", TO_PLANT_IN, ids=str)
def test_rows_of_padding_change_nothing(case):
    checks.check_that_rows_of_padding_change_nothing(run, case.build("cuda"))


@pytest.mark.parametrize("planted", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("case", TO_PLANT_IN, ids=str)
def test_what_is_not_finite_reaches_the_output(case, planted):
    checks.check_that_it_reaches_the_output(run, case.build("cuda"), planted)


@pytest.mark.parametrize("case", TO_PLANT_IN, ids=str)
def test_constant_channels_are_exact(case):
    checks.check_that_constant_channels_are_exact(run, case.build("cuda"))


@pytest.mark.parametrize("case", WITH_WHOLE_BLOCKS, ids=str)
def test_what_is_not_finite_stays_in_its_blocks(case):
    checks.check_that_it_stays_in_its_blocks(run, case.build("cuda"))


def test_large_means_cost_no_precision():
    checks.check_that_large_means_cost_no_precision(run, TO_SHIFT.build("cuda"))


def test_one_sign_is_not_enough_to_centre():
    checks.check_that_one_sign_is_not_enough_to_centre(run, TO_SHIFT.build("cuda"))


def test_opposite_values_cancel():
    checks.check_that_opposite_values_cancel(run, TO_CANCEL_IN.build("cuda"))


@pytest.mark.huge
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", eight_bit_inputs.KINDS)
def test_the_error_at_the_length_of_a_video(kind, dtype, record_property):
    """There are as many queries as keys, or spare SMs would split the sums, which is kinder."""
    length, rows = checks.RECORDED_LENGTH, slice(None, None, checks.RECORDED_LENGTH // 256)
    inputs = eight_bit_inputs.draw(kind, length, length, heads=4, dtype=dtype, device="cuda")
    out, _ = run(inputs)
    sample = replace(inputs, query=inputs.query[:, :, rows])
    expected = oracle(sample).out
    error = checks.error_in_per_cent(out[:, :, rows], expected)
    limit = checks.error_limit(kind, sample, expected)
    record_property("figure", f"8 bits, {kind}, {dtype}: {error:.2f}% of at most {limit:.2f}%")
    assert error <= limit


@pytest.mark.parametrize("offset", [10, 100])
def test_another_clip_s_values_do_not_spoil_a_row(offset, record_property):
    length = checks.RECORDED_LENGTH
    clips = eight_bit_inputs.draw("normal", length, length, heads=2, device="cuda")
    error, limit = checks.error_beside_another_clip(run, clips, offset)
    record_property("figure", f"8 bits, a clip + {offset}: {error:.2f}% of at most {limit:.2f}%")
    assert error <= limit


@pytest.mark.parametrize("size", [30, 300])
def test_huge_keys_spoil_no_other_block(size):
    checks.check_that_huge_keys_spoil_no_other_block(run, TO_ENLARGE_IN.build("cuda"), size)


def test_bits_repeat_under_load():
    inputs = normal(1, 12, 16_000, 16_000)
    first = run(inputs)
    for _ in range(10):
        assert all(map(torch.equal, run(inputs), first))


def test_extra_memory_is_at_most_0_6_of_the_inputs():
    inputs = normal(1, 12, 32_760, 32_760)
    assert peak_beyond_results(lambda: run(inputs)) <= 0.6 * 3 * inputs.query.nbytes


@pytest.mark.parametrize(
    "name",
    [
        "ragged-bf16_d128",
        "grouped-fp16_d128",
        "padded_keys-fp16_d128",
        "blocks_64-bf16_d128",
        "split-bf16_d128",
        "steep-fp16_d128",
    ],
)
def test_same_result_as_the_interpreter(name, record_property):
    case, sm_count = CASES_BY_NAME[name], torch.cuda.get_device_properties().multi_processor_count
    on_gpu = case.build("cuda")
    gpu_out = run(on_gpu)[0].cpu()
    tensors = {name: each.cpu() for name, each in vars(on_gpu).items() if torch.is_tensor(each)}
    inputs = replace(on_gpu, **tensors)
    out, _ = run_inputs(inputs, arch=architecture(), sm_count=sm_count, precision="8bit")

    apart, from_exact = record_distances(record_property, f"8 bits, {name}", inputs, out, gpu_out)
    # The last bit of a reciprocal is unspecified, and it decides how a few operands round. Two
    # results that were rounded independently would be 1.4 times as far apart as from float64.
    assert apart <= from_exact / 2
