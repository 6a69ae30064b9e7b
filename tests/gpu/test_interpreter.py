"""The interpreter against the hardware: one plan and one PTX text must give one result."""

import pytest
import torch

from tests.support.cases import CASES_BY_NAME, VARIANTS
from tests.support.gpu import run_pinned
from tests.support.interpreter import run_inputs
from tests.support.oracle import assert_lse_close, oracle, relative_l2, row_errors

pytestmark = pytest.mark.gpu

# Between them: clipped boxes, multicast, strided maps, windows, splits, staged entries, padding,
# rescales, the second try and the redo.
_IN_EACH_VARIANT = ("ragged", "causal", "transposed", "split", "mask_dense_bias")
_NAMES = [f"{name}-{variant}" for name in _IN_EACH_VARIANT for variant in VARIANTS]
_NAMES += [
    "lengths_256x256-bf16_d128",
    "mask_padded_rows-bf16_d128",
    "mask_split_dense-fp16_d64",
    "climb_-8.5-fp16_d128",
    "jump_early-bf16_d128",
    "overflow_early-bf16_d128",
    "mask_aligned_bias-fp16_d64",
    "mask_aligned_shared_bool-bf16_d128",
    "padding_keys-bf16_d64",
    "lower_right_257x500-bf16_d128",
    "blocks_64-bf16_d128",
    "blocks_256-fp16_d64",
    "blocks_split-bf16_d128",
    "packed_causal-bf16_d128",
    "packed_pairs-fp16_d64",
    "packed_offsets_tail_of_zeros-bf16_d128",
]


def record_distances(record_property, name, inputs, out, gpu_out):
    """Returns how far the interpreter's `out` is from the GPU's, and that from float64."""
    apart = relative_l2(out, gpu_out.double())
    from_exact = relative_l2(gpu_out, oracle(inputs).out)
    record_property(
        "figure",
        f"interpreter, {name}: {(out == gpu_out).double().mean():.2%} of the GPU's bits, "
        f"{apart:.1e} from the GPU, which is {from_exact:.1e} from float64",
    )
    return apart, from_exact


@pytest.mark.parametrize("name", _NAMES)
def test_same_result_as_the_gpu(name, record_property):
    case, device = CASES_BY_NAME[name], torch.cuda.get_device_properties()
    results, _ = run_pinned(case.build("cuda"))  # as the interpreter's plan is
    gpu_out, gpu_lse = (result.cpu() for result in results)
    inputs = case.build("cpu")
    out, lse = run_inputs(
        inputs, arch=10 * device.major + device.minor, sm_count=device.multi_processor_count
    )

    apart, from_exact = record_distances(record_property, name, inputs, out, gpu_out)
    # Not every bit can agree: ex2.approx and the tensor cores' order of summation are unspecified.
    assert row_errors(out, gpu_out.double()).max() <= torch.finfo(out.dtype).eps
    assert_lse_close(lse, gpu_lse.double())
    # Two right results that were rounded independently would be 1.4 times as far apart.
    assert apart <= from_exact
