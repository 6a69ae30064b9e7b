"""Our error against float64, as a multiple of default SDPA's own."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.activations import ActivationsUnavailableError, real_inputs
from tests.support.cases import VARIANTS, Draw
from tests.support.cases.ranges import one_key_in_each_row
from tests.support.gpu import assert_same_bits, in_several_waves, normal, run
from tests.support.oracle import assert_lse_close, assert_rows_close, oracle, relative_l2

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("variant", VARIANTS, ids=str)]

_SHAPES = {
    "self": (2, 12, 2000, 2000),
    "causal": (2, 12, 2000, 2000),
    "cross": (1, 8, 8000, 512),
    "long keys": (1, 2, 500, 32_760),
    "key mask": (2, 12, 2000, 2000),
}


@pytest.fixture
def error_ratio(record_property, variant):
    """Checks a result row by row, records both errors, and returns ours over SDPA's."""

    def measure(label, inputs, out, lse):
        expected = oracle(inputs)
        ours = relative_l2(out, expected.out)
        theirs = relative_l2(F.scaled_dot_product_attention(**inputs.arguments()), expected.out)
        record_property(
            "figure",
            f"relative L2 error, {label}, {variant}: "
            f"{ours:.3e}, SDPA {theirs:.3e}, ratio {ours / theirs:.3f}",
        )
        assert_rows_close(out, expected.out)
        assert_lse_close(lse, expected.lse)
        return ours / theirs

    return measure


@pytest.mark.parametrize("kind", _SHAPES)
def test_normal_inputs(error_ratio, variant, kind):
    mask = torch.arange(2000, device="cuda").view(1, 1, 1, -1) < 1785
    inputs = normal(
        *_SHAPES[kind],
        variant.head_dim,
        variant.dtype,
        is_causal=kind == "causal",
        attn_mask=mask if kind == "key mask" else None,
    )
    assert error_ratio(f"normal, {kind}", inputs, *run(inputs)) <= 1.25


@pytest.mark.parametrize("load", ["alone", "in several waves"])
def test_real_activations(error_ratio, variant, load):
    try:
        inputs = real_inputs(*variant, "cuda")
    except ActivationsUnavailableError as error:
        pytest.skip(str(error))
    out, lse = run(inputs if load == "alone" else in_several_waves(inputs))
    assert error_ratio(f"real, {load}", inputs, out[:1], lse[:1]) <= 2


def test_a_row_of_one_key_is_that_key_s_value(variant):
    inputs, expected = one_key_in_each_row(Draw(variant, "cuda"))
    assert_same_bits(run(inputs, with_lse=False), expected)
