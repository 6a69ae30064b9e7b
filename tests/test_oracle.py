"""The oracle gives the answers that are known by other means, and its checks bite."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import CASES, CASES_BY_NAME
from tests.support.offsets import are_legal_offsets
from tests.support.oracle import (
    assert_lse_close,
    assert_only_rounding_error,
    assert_rows_close,
    oracle,
)


def build(name):
    return CASES_BY_NAME[f"{name}-bf16_d128"].build("cpu")


def test_case_names_are_unique():
    assert len(CASES_BY_NAME) == len(CASES)


@pytest.mark.parametrize(
    "name",
    ["ragged", "causal_520x130", "gqa_k_and_v_differ", "mask_gqa", "mask_dense_bias", "scale_-0.3"],
)
def test_agrees_with_sdpa_in_float64(name):
    inputs = build(name)
    arguments = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.arguments().items()
    }
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(**arguments)
    torch.testing.assert_close(oracle(inputs).out, expected)


@pytest.mark.parametrize(("size", "rows"), [("4x2", [0, 0.5, 0.5, 0.5]), ("2x4", [0, 0.5])])
def test_causal_is_top_left(size, rows):
    out, lse = oracle(build(f"causal_top_left_{size}"))
    assert out[0, 0, :, 0].tolist() == rows
    assert lse[0, 0, :2].tolist() == pytest.approx([0, math.log(2)])


@pytest.mark.parametrize("form", ["bool", "additive", "fp32"])
def test_rows_with_no_keys_give_zeros(form):
    out, lse = oracle(build(f"mask_no_keys_{form}"))
    assert (out[:, :, 200:] == 0).all()
    assert (lse[:, :, 200:] == -math.inf).all()
    assert lse[:, :, :200].isfinite().all()


def test_rows_with_no_keys_give_zeros_whatever_v_holds():
    out = oracle(build("nan_value_no_keys")).out
    assert out[0, 1, :50, 5].isnan().all()
    assert (out[:, :, 50:] == 0).all()


@pytest.mark.parametrize("name", ["all_very_low", "mask_lowest_rows", "mask_lowest_rows_fp32"])
def test_equal_low_scores_give_the_mean_of_v(name):
    inputs = build(name)
    torch.testing.assert_close(oracle(inputs).out[:, :, -1], inputs.value.double().mean(2))


@pytest.mark.parametrize("name", ["causal", "mask_random_bool"])
def test_chosen_rows_match_the_whole(name):
    inputs, rows = build(name), torch.tensor([0, 17, 299])
    torch.testing.assert_close(oracle(inputs, rows).out, oracle(inputs).out[:, :, rows])


@pytest.mark.parametrize(
    ("name", "nan_rows"),
    [
        ("nan_query", [131]),
        ("nan_key_causal", range(70, 140)),
        ("nan_each_score_tile_0", range(128)),
    ],
)
def test_nan_reaches_only_the_rows_that_see_it(name, nan_rows):
    out = oracle(build(name)).out
    assert out[0, -1].isnan().any(-1).nonzero().flatten().tolist() == list(nan_rows)
    assert out[0, :-1].isfinite().all()


@pytest.mark.parametrize(
    ("row", "spoil"),
    [
        (5, lambda values: values * 1.02),
        (5, lambda values: values * 0),
        (5, lambda values: values * math.nan),
        (5, lambda values: values * math.inf),
        (250, lambda values: values + 1e-30),
    ],
)
def test_one_wrong_row_fails_and_is_named(row, spoil):
    expected = oracle(build("mask_no_keys_bool")).out
    out = expected.bfloat16()
    assert_rows_close(out, expected)
    out[0, 1, row] = spoil(out[0, 1, row])
    with pytest.raises(AssertionError, match=re.escape(f"the worst is [0, 1, {row}]")):
        assert_rows_close(out, expected)


@pytest.mark.parametrize("variant", ["bf16_d128", "fp16_d64"])
def test_a_truncated_p_passes_row_by_row_and_fails_as_a_whole(variant):
    inputs = CASES_BY_NAME[f"ragged-{variant}"].build("cpu")
    dtype, expected = inputs.value.dtype, oracle(inputs).out
    p = (inputs.query.double() @ inputs.key.double().mT / inputs.key.size(-1) ** 0.5).exp()
    ulp = p.log2().floor().exp2() * torch.finfo(dtype).eps
    rounded, truncated = (
        (narrow(p / ulp) * ulp @ inputs.value.double() / p.sum(-1, keepdim=True)).to(dtype)
        for narrow in (torch.round, torch.floor)
    )
    assert_only_rounding_error(rounded, expected)
    assert_rows_close(truncated, expected)
    with pytest.raises(AssertionError, match="300 rows have a root mean square error"):
        assert_only_rounding_error(truncated, expected)


def test_a_missing_nan_fails():
    expected = oracle(build("nan_query")).out
    with pytest.raises(AssertionError, match="expected nan"):
        assert_rows_close(expected.nan_to_num().bfloat16(), expected)


@pytest.mark.parametrize(("row", "value"), [(5, 0.0), (5, math.nan), (5, -math.inf), (250, -3e38)])
def test_one_wrong_lse_fails_and_is_named(row, value):
    expected = oracle(build("mask_no_keys_bool")).lse
    lse = expected.float()
    assert_lse_close(lse, expected)
    lse[0, 1, row] = value
    with pytest.raises(AssertionError, match=re.escape(f"the worst is [0, 1, {row}]")):
        assert_lse_close(lse, expected)


@pytest.mark.parametrize(
    "offsets",
    [[], [0, 4, 10], [3, 3, 7], [10], [0, 4, 0, 0], [0, 10, -1, 0, -1], [-1, 0], [0, 0]],
    ids=str,
)
def test_legal_offsets(offsets):
    assert are_legal_offsets(offsets, total=10)


@pytest.mark.parametrize(
    "offsets",
    [[0, 5, 4], [0, 11], [0, 11, -1], [-2], [0, 4, -2], [-1, 4], [0, 4, 0, 4], [0, 4, -1, 10]],
    ids=str,
)
def test_illegal_offsets(offsets):
    assert not are_legal_offsets(offsets, total=10)


def test_offsets_into_no_rows():
    assert are_legal_offsets([0, 0, -1], total=0)
    assert not are_legal_offsets([0, 1], total=0)
