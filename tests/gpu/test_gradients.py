"""The gradients' errors beside SDPA's, and cuDNN's plans. tests/host/ has the kinds of call."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn._selfcheck import admission
from tests.support.activations import ActivationsUnavailableError, real_inputs
from tests.support.cases import VARIANTS
from tests.support.gpu import assert_same_bits, normal
from tests.support.gradients import check_gradients, errors, exact_gradients, gradients
from tests.support.tensors import as_transposed, misaligned

pytestmark = pytest.mark.gpu

SDPA = F.scaled_dot_product_attention
_LIMIT = 1.5  # times SDPA's error
_KINDS = [
    *("normal", "causal", "key mask", "real"),
    *(f"peaked {gain}" for gain in (4, 8, 16, 32, 64)),
    *(f"sink {nats}" for nats in (9, 10, 11, 12)),
]


def draw(kind, variant):
    if kind == "real":
        try:
            return real_inputs(*variant, "cuda")
        except ActivationsUnavailableError as error:
            pytest.skip(str(error))
    inputs = normal(2, 4, 2000, 2000, variant.head_dim, variant.dtype, is_causal=kind == "causal")
    if kind == "key mask":
        return replace(inputs, attn_mask=torch.arange(2000, device="cuda").view(1, 1, 1, -1) < 1785)
    if kind.startswith("peaked"):
        return replace(inputs, query=inputs.query * int(kind.split()[-1]))
    if kind.startswith("sink"):  # the first key scores this many nats, and is the last one walked
        inputs.query[..., 0], inputs.key[..., 0] = 2, 0
        inputs.key[..., 0, 0] = int(kind.split()[-1]) * variant.head_dim**0.5 / 2
    return inputs


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("kind", _KINDS)
def test_errors_are_close_to_sdpas(record_property, kind, variant):
    inputs = draw(kind, variant)
    d_out = torch.randn_like(inputs.query)
    expected = exact_gradients(inputs, d_out)
    ours, theirs = (
        errors(gradients(attend, inputs, d_out), expected) for attend in (b200_attn.attention, SDPA)
    )
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    record_property(
        "figure",
        f"errors of dq, dk and dv, {kind}, {variant}: {' '.join(f'{each:.2e}' for each in ours)}, "
        f"over SDPA's {' '.join(f'{each:.2f}' for each in ratios)}",
    )
    assert max(theirs) < 0.1, "SDPA's gradients are wrong, and so no measure"
    assert all(each <= _LIMIT for each in ratios)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("kind", ["dense", "key mask", "causal", "causal, more rows"])
@pytest.mark.parametrize("kv_len", [64, 288, 320, 360])
def test_scores_far_below_zero(kv_len, kind, head_dim):
    q_len = kv_len if kind == "causal" else 400
    mask = torch.arange(kv_len, device="cuda").view(1, 1, 1, -1) > 3 if "mask" in kind else None
    inputs = normal(1, 2, q_len, kv_len, head_dim, attn_mask=mask, is_causal="causal" in kind)
    inputs.query[..., 0], inputs.key[..., 0] = 320, -5
    d_out = torch.randn_like(inputs.query)
    check_gradients(inputs, d_out, gradients(b200_attn.attention, inputs, d_out))


_D_OUT_LAYOUTS = [
    as_transposed,
    torch.Tensor.contiguous,
    lambda tensor: tensor.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    lambda tensor: tensor.mT.contiguous().mT,
    lambda tensor: tensor[:1, :1].expand_as(tensor),
    misaligned,
]


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("first", range(3))
def test_a_shape_recurs_with_other_strides_between_sdpas_calls(first, is_masked):
    length = 512 + 8 * first  # for which no other test has left a plan
    mask = torch.arange(length, device="cuda").view(1, 1, 1, -1) < 400 if is_masked else None
    inputs = normal(2, 3, length, length, attn_mask=mask)
    packed = replace(inputs, query=inputs.query.contiguous())
    layouts = _D_OUT_LAYOUTS[first:] + _D_OUT_LAYOUTS[:first]
    for call, arrange in itertools.product((inputs, packed), layouts):
        d_out = arrange(torch.randn_like(call.query))
        if arrange in _D_OUT_LAYOUTS[:3]:
            gradients(SDPA, call, d_out)
        check_gradients(call, d_out, gradients(b200_attn.attention, call, d_out))


def test_our_plans_do_not_spoil_sdpas():
    inputs = normal(2, 3, 600, 600)
    d_out = torch.randn_like(inputs.query).contiguous()
    for attend in (b200_attn.attention, SDPA):
        check_gradients(inputs, d_out, gradients(attend, inputs, d_out))


@pytest.mark.parametrize("is_masked", [False, True])
def test_deterministic_algorithms_are_obeyed(request, is_masked):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    mask = torch.arange(4096, device="cuda").view(1, 1, 1, -1) < 4000 if is_masked else None
    inputs = normal(1, 2, 4096, 4096, attn_mask=mask)
    d_out = torch.randn_like(inputs.query)
    first, second = (gradients(b200_attn.attention, inputs, d_out) for _ in range(2))
    check_gradients(inputs, d_out, first)
    assert_same_bits(first, second)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_self_check_passes(monkeypatch, variant, is_masked):
    monkeypatch.setenv(admission.SWITCH, "1")
    gpu = admission.Admission(torch.device("cuda", 0))
    assert gpu.clear_backward((variant.dtype, variant.head_dim, is_masked, 0)) is None
