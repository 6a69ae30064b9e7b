"""What a served call promises beyond its values: layout, copies, autocast, the LSE, reports."""

import math
import re
from dataclasses import replace

import pytest
import torch

import b200_attn
from tests.support.cases import VARIANTS, Tag, layouts
from tests.support.gpu import assert_same_bits, build, extra_bytes, normal, run, run_module
from tests.support.oracle import Inputs, assert_lse_close, assert_rows_close, check, oracle

pytestmark = pytest.mark.gpu


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_explain_and_stats_name_the_kernel(variant, masked):
    inputs = build(f"{'mask_key_hole' if masked else 'ragged'}-{variant}")
    major, minor = torch.cuda.get_device_capability()
    # So few items leave most SMs idle, and fewer rows for each then finish sooner.
    suffix = "_masked" if masked else "_narrow" if variant.head_dim == 64 else ""
    kernel = f"sm_{major}{minor}a/attention_{variant}{suffix}"
    assert b200_attn.explain(**inputs.arguments()).kernel == kernel
    b200_attn.stats(reset=True)
    run(inputs)
    assert b200_attn.stats().kernels == {kernel: 1}
    assert b200_attn.stats().declined == 0


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 2, 0)], ids=str)
def test_output_follows_the_layout_of_query(order):
    inputs = normal(2, 3, 200, 2500)
    query = torch.empty_permuted((2, 3, 200, 128), (*order, 3), dtype=torch.bfloat16, device="cuda")
    inputs = replace(inputs, query=query.copy_(inputs.query))
    out, lse = run(inputs)
    assert (out.dtype, out.stride()) == (query.dtype, query.stride())
    assert lse.is_contiguous()
    check(inputs, out, lse)


@pytest.mark.parametrize(
    "case",
    [c for c in layouts.CASES if c.variant == VARIANTS[0] and Tag.HUGE_STORAGE not in c.tags],
    ids=str,
)
def test_only_views_that_tma_cannot_address_are_copied(case):
    inputs = case.build("cuda")
    assert b200_attn.explain(**inputs.arguments())
    b200_attn.stats(reset=True)
    run(inputs)
    assert b200_attn.stats().copies == (3 if Tag.COPY in case.tags else 0)


@pytest.mark.parametrize("view", ["transposed", "fused", "expanded", "gqa", "mask", "bias"])
def test_allocates_nothing_the_size_of_an_input(view):
    """Each input here is larger than any scratch memory, so a copy of one would show."""
    length = 12_288
    inputs = normal(1, 24, length, length)
    if view == "fused":
        inputs = Inputs(*randn(1, length, 3, 24, 128).permute(2, 0, 3, 1, 4))
    elif view == "expanded":
        inputs = replace(inputs, key=inputs.key[:, :1].expand_as(inputs.key))
    elif view == "gqa":
        inputs = replace(inputs, key=inputs.key[:, :4], value=inputs.value[:, :2], enable_gqa=True)
    elif view == "mask":
        inputs = replace(inputs, attn_mask=(randn(length, length + 1) > 0)[:, 1:])
    elif view == "bias":
        inputs = replace(inputs, attn_mask=randn(length, length).mT.expand(1, 24, -1, -1))
    assert extra_bytes(inputs) < inputs.query.nbytes


def test_leaves_its_inputs_alone():
    inputs, untouched = (build("jump_split_with_mask-bf16_d128") for _ in range(2))
    run(inputs)
    for name in ("query", "key", "value", "attn_mask"):
        assert torch.equal(getattr(inputs, name), getattr(untouched, name)), name


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "mask_shape"),
    [
        ((), (), (150,)),
        ((3,), (3,), (3, 70, 150)),
        ((2, 3), (1, 1), ()),
        ((1, 3), (2, 3), (2, 1, 1, 150)),
        ((2, 1), (3,), (70, 150)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 1, 1, 150)),
    ],
    ids=str,
)
def test_other_ranks_and_broadcast_batches(q_shape, kv_shape, mask_shape):
    key, value = randn(2, *kv_shape, 150, 64)
    inputs = Inputs(randn(*q_shape, 70, 64), key, value, randn(*mask_shape))
    check(inputs, *run(inputs))


@pytest.mark.parametrize(("dtype", "v_size"), [(torch.bfloat16, 1e6), (torch.float16, 1)], ids=str)
def test_autocast_with_fp32_query_key_and_mask(dtype, v_size):
    query, key = randn(2, 1, 2, 300, 128, dtype=torch.float32)
    value = randn(1, 2, 300, 128, dtype=dtype) * v_size
    bias = randn(300, 300, dtype=torch.float32)
    with torch.autocast("cuda", dtype=dtype):
        out = b200_attn.attention(query, key, value)
        biased = b200_attn.attention(query, key, value, bias)
    assert out.dtype == biased.dtype == dtype
    rounded = Inputs(query.to(dtype), key.to(dtype), value)
    check(rounded, out)
    check(replace(rounded, attn_mask=bias.to(dtype)), biased)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_serves_parameters_when_no_gradient_is_needed(mode):
    inputs = normal(1, 2, 200, 200)
    expected = run(inputs)
    inputs.query.requires_grad_()
    with mode():
        assert_same_bits(run(inputs), expected)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_halves_merge_by_their_lse(variant):
    inputs = normal(1, 2, 600, 600, variant.head_dim, variant.dtype)
    inputs.key[:, :, 300:] += 3
    outs, lses = [], []
    for key, value in zip(inputs.key.chunk(2, dim=2), inputs.value.chunk(2, dim=2), strict=True):
        half = Inputs(inputs.query, key, value)
        out, lse = run(half)
        check(half, out, lse)
        outs.append(out)
        lses.append(lse)
    merged = (torch.stack(outs) * torch.stack(lses).softmax(0).unsqueeze(-1)).sum(0)
    expected = oracle(inputs)
    assert_rows_close(merged.to(variant.dtype), expected.out)
    assert_lse_close(torch.logaddexp(*lses), expected.lse)


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (1, 0, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_sizes(shape):
    inputs = normal(*shape)
    out, lse = run(inputs)
    assert_same_bits(out, torch.zeros_like(inputs.query))
    assert_same_bits(lse, torch.full(shape[:3], -math.inf, device="cuda"))


def test_check_command(record_property):
    report = run_module("b200_attn", "check", "--verbose")
    kernels = re.findall(r"^ok +(\S+)", report, re.MULTILINE)
    costs = re.findall(r"(.+)\n *(this self-check took .*)", report)
    for kernel, (speed, cost) in zip(kernels, costs, strict=True):
        record_property("figure", f"{kernel}, beside other tests: {speed.strip()}; {cost}")
    assert torch.cuda.get_device_name() in report
    for variant in VARIANTS:
        assert f"attention_{variant}_masked" in report
