"""Sizes that overflow a 16-bit grid dimension or a 32-bit offset, and real models' lengths."""

import math

import pytest
import torch

from tests.support.cases.masks import encode
from tests.support.cases.ranges import OVERFLOW_HEIGHT, OVERFLOW_V_SIZE
from tests.support.gpu import normal, run, run_and_check
from tests.support.oracle import Inputs, check, sample_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000), (300, 300)])
def test_more_than_65535_heads(batch, heads, masked):
    mask = torch.rand(batch, heads, 4, 9, device="cuda") < 0.7 if masked else None
    run_and_check(normal(batch, heads, 4, 9, head_dim=64, attn_mask=mask))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param((1, 5, 75_600, 75_600), {}, id="wan_14b"),
        pytest.param((1, 2, 75_600, 75_600), {"dtype": torch.float16}, id="wan_14b_fp16"),
        pytest.param((1, 8, 75_600, 512), {}, id="wan_14b_cross"),
        pytest.param((2, 6, 17_776, 17_776), {"head_dim": 64}, id="cogvideox"),
        pytest.param((1, 3, 32_760, 32_760), {"is_causal": True}, id="causal"),
        pytest.param((1, 3, 6000, 48_000), {}, id="few_tiles"),
        pytest.param((1, 1, 130, 2**20 + 1), {}, id="a_million_keys"),
        pytest.param((1, 1, 2**23 + 1, 130), {"head_dim": 64}, id="65537_query_tiles"),
    ],
)
def test_long_sequences(shape, options):
    inputs = normal(*shape, **options)
    out, lse = run(inputs)
    check(inputs, out, lse, rows=sample_rows(shape[2], "cuda", count=256))
    assert lse.isfinite().all()


@pytest.mark.huge
def test_long_sequence_with_padded_rows():
    length = 33_025
    keep = torch.arange(length, device="cuda") < length - 400
    inputs = normal(1, 4, length, length, attn_mask=keep.unsqueeze(-1) & keep)
    run_and_check(inputs, rows=sample_rows(length, "cuda", count=512))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("form", "transposed"), [("bool", False), ("bool", True), ("additive", False)]
)
def test_mask_with_more_than_2_32_entries(form, transposed):
    """All is masked but the far corner, so an offset that wraps finds no keys."""
    length, corner = 66_001, 700
    assert (length - corner) * length > 2**32
    keep = torch.rand(corner, corner, device="cuda") < 0.5
    keep[-300:, -300:] = True
    pattern = encode(keep, form, torch.bfloat16)
    mask = pattern.new_full((length, length), False if form == "bool" else -math.inf)
    mask[-corner:, -corner:] = pattern
    inputs = normal(1, 1, length, length, 64, attn_mask=mask.mT if transposed else mask)
    run_and_check(inputs, rows=torch.arange(length - corner - 100, length, device="cuda"))


@pytest.mark.huge
def test_output_offsets_past_2_32():
    batch, heads = 33, 1024
    one_head = normal(batch, 1, 1024, 100)
    tensors = (one_head.query, one_head.key, one_head.value)
    out, lse = run(Inputs(*(tensor.expand(-1, heads, -1, -1) for tensor in tensors)))
    assert out[:-1].numel() >= 2**32
    for head in (0, heads - 1):
        check(one_head, out[:, head : head + 1], lse[:, head : head + 1])


def test_overflow_in_one_row_of_a_long_sequence():
    """One work item among thousands is redone, after its CTA has finished many others."""
    inputs = normal(1, 8, 20_000, 20_000)
    row = 19_000
    # Key 5 scores 0 in every other row, and in this one a little less than P's range allows.
    inputs.query[..., 0] = inputs.key[..., 0] = inputs.key[0, 6, 5] = 0
    inputs.key[0, 6, 5, 0] = 1
    inputs.query[0, 6, row, 0] = OVERFLOW_HEIGHT * math.log(2) * math.sqrt(128)
    inputs.value.mul_(OVERFLOW_V_SIZE)
    rows = torch.cat([sample_rows(20_000, "cuda"), torch.arange(row - 300, row + 300).to("cuda")])
    run_and_check(inputs, rows=rows)
