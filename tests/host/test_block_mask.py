"""`block_mask`: its meaning on both routes, its errors, and the fallback's memory."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import b200_attn
from b200_attn import InvalidArgument, _blockwise
from b200_attn._selfcheck import admission
from tests.support.memory import watch_memory
from tests.support.oracle import Inputs, check
from tests.support.sparse import coin_blocks
from tests.support.tensors import as_transposed, normal, qkv

each_function = pytest.mark.parametrize(
    "function", [b200_attn.attention, b200_attn.attention_with_lse, b200_attn.explain]
)


def as_dense(blocks, size, q_len, kv_len):
    return blocks.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[
        ..., :q_len, :kv_len
    ]


@pytest.mark.parametrize("size", [64, 128, 192, (64, 256), [256, 64], 2**30], ids=str)
def test_it_means_the_dense_mask_with_each_entry_repeated(either_route, size):
    tensors = [as_transposed(each) for each in qkv(2, 2, 270, 333)]
    pair = (size, size) if isinstance(size, int) else size
    blocks = coin_blocks(Inputs(*tensors), pair)
    blocks[0, 0, 0], blocks[1, 1, 0] = False, True  # rows with no keys, and with all
    inputs = Inputs(*tensors, as_dense(blocks, [min(side, 333) for side in pair], 270, 333))
    out, lse = b200_attn.attention_with_lse(*tensors, block_mask=blocks, block_size=size)
    check(inputs, out, lse)
    assert not out[0, 0, :64].any()
    assert out.stride() == tensors[0].stride()
    assert torch.equal(b200_attn.attention(*tensors, block_mask=blocks, block_size=size), out)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (4, 2, 3), (2, 1, 1, 3)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.arange(300) % 3 > 0, "is_causal": True},
        {"attn_mask": torch.linspace(-4, 4, 200 * 300).view(200, 300), "scale": -0.1},
        {"is_causal": True, "lower_right": True},
    ],
    ids=["causal_and_bool", "additive", "lower_right"],
)
def test_it_broadcasts_and_combines_with_other_masks(either_route, shape, options):
    blocks = (torch.arange(math.prod(shape)) % 5 != 1).view(shape)
    tensors = normal(2, 4, 200, 64), *qkv(2, 2, 300)[1:]
    inputs = Inputs(*tensors, enable_gqa=True, block_mask=blocks, **options)
    check(inputs, *b200_attn.attention_with_lse(**inputs.arguments()))


def test_in_the_fallback_nan_in_a_dropped_block_does_no_harm():
    query, key, value = qkv(1, 2, 384)
    blocks = torch.eye(3, dtype=torch.bool)
    expected = b200_attn.attention(query, key, value, block_mask=blocks)
    for tensor in (key, value, expected):
        tensor[:, :, 128:256] = math.nan
    out = b200_attn.attention(query, key, value, block_mask=blocks)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_inputs_of_other_ranks(either_route, leading):
    inputs = Inputs(*(normal(*leading, 130, 64) for _ in range(3)))
    inputs = replace(inputs, block_mask=coin_blocks(inputs, (64, 64)), block_size=(64, 64))
    check(inputs, *b200_attn.attention_with_lse(**inputs.arguments()))


@pytest.mark.parametrize("sizes", [(0, 2, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)], ids=str)
def test_zero_sizes(either_route, sizes):
    tensors = qkv(*sizes)
    out, lse = b200_attn.attention_with_lse(*tensors, block_mask=coin_blocks(Inputs(*tensors)))
    assert torch.equal(out, torch.zeros_like(tensors[0]))
    assert torch.equal(lse, torch.full(out.shape[:3], -math.inf))


@pytest.mark.parametrize("leading", [(2, 3), (2, 2, 3)], ids=str)
def test_the_launch_gets_the_callers_own_memory(simulated_gpu, leading):
    blocks = (torch.rand(3, 2, 3, 2) < 0.5)[..., 1].transpose(0, 2)
    tensors = [normal(*leading, length, 64) for length in (130, 300, 300)]
    out = b200_attn.attention(*tensors, block_mask=blocks)
    check(Inputs(*tensors, block_mask=blocks), out)
    (launch,) = simulated_gpu.launches
    assert launch.block_mask.data_ptr() == blocks.data_ptr()
    assert launch.block_mask.stride()[-3:] == blocks.stride()
    assert launch.attn_mask is None


def test_batch_dimensions_that_cannot_merge_are_declined(simulated_gpu):
    inputs = Inputs(*(normal(2, 3, 1, 130, 64) for _ in range(3)))
    inputs = replace(inputs, block_mask=torch.rand(2, 1, 1, 2, 2) < 0.5)
    assert "batch dimensions of block_mask" in b200_attn.explain(**inputs.arguments()).reason
    check(inputs, b200_attn.attention(**inputs.arguments()))


@pytest.mark.parametrize(
    ("arch", "size", "kernel"),
    [
        (90, (128, 128), "sm_90a/attention_bf16_d64_masked"),
        (90, (128, 64), "sm_90a/attention_bf16_d64_sparse"),
        (100, (128, 128), "sm_100a/attention_bf16_d64_sparse"),
        (100, (256, 128), "sm_100a/attention_bf16_d64_masked"),
    ],
)
def test_explain_and_stats_name_the_same_kernel(simulated_gpu, monkeypatch, arch, size, kernel):
    monkeypatch.setenv(admission.SWITCH, "0")
    simulated_gpu.arch = arch
    tensors, blocks = qkv(), {"block_mask": torch.tensor(True), "block_size": size}
    assert b200_attn.explain(*tensors, **blocks).kernel == kernel
    b200_attn.attention(*tensors, **blocks)
    (row,) = b200_attn.stats().rows
    assert row.kernel == kernel
    assert row.shape.endswith(" in blocks of {}x{}".format(*size))


@each_function
@pytest.mark.parametrize(
    "wrong",
    [
        torch.ones(2, 2, dtype=torch.bool),
        torch.ones(3, 2, dtype=torch.bool),
        torch.ones(200, 300, dtype=torch.bool),
        torch.ones(2, 2, 3, dtype=torch.bool),
        torch.ones(1, 2, 4, 2, 3, dtype=torch.bool),
        torch.ones(2, 3, dtype=torch.uint8),
        torch.ones(2, 3),
        torch.ones(2, 3, dtype=torch.bool).to_sparse(),
    ],
    ids=["short", "transposed", "dense", "heads", "rank", "uint8", "float", "sparse"],
)
def test_a_wrong_mask_is_told_the_expected_shape(either_route, function, wrong):
    with pytest.raises(InvalidArgument, match=r"block_mask .*broadcast to \[2, 4, 2, 3\]"):
        function(*qkv(2, 4, 200, 300), block_mask=wrong)


@each_function
def test_other_mistakes_are_named(function):
    tensors, blocks = qkv(), torch.tensor(True)
    for size in (0, -64, 100, 128.0, True, None, "64", (64,), (64, 32), (64, 64, 64), 2**31):
        with pytest.raises(InvalidArgument, match="block_size must be a multiple of 64"):
            function(*tensors, block_mask=blocks, block_size=size)
    with pytest.raises(InvalidArgument, match="block_mask is on device meta"):
        function(*tensors, block_mask=blocks.to("meta"))
    with pytest.raises(TypeError, match=r"not list; b200_attn\.masks makes one"):
        function(*tensors, block_mask=[[True]])


def test_explain_knows_that_a_patch_takes_no_block_mask():
    with pytest.raises(InvalidArgument, match="SDPA takes none"):
        b200_attn.explain(*qkv(), block_mask=torch.tensor(True), patched=True)


def test_a_mask_of_a_tensor_subclass_is_declined_and_applied(simulated_gpu):
    class Subclass(torch.Tensor):
        pass

    tensors, blocks = qkv(1, 2, 200), torch.eye(2, dtype=torch.bool)
    out = b200_attn.attention(*tensors, block_mask=blocks.as_subclass(Subclass))
    check(Inputs(*tensors, block_mask=blocks), out.as_subclass(torch.Tensor))
    assert b200_attn.stats().reasons == {"block_mask is a tensor subclass (Subclass)": 1}


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("q_len", "kv_len"), [(70, 200), (200, 70)])
def test_causal_lower_right_with_unequal_lengths(either_route, q_len, kv_len):
    tensors, bias = qkv(1, 2, q_len, kv_len), causal_lower_right(q_len, kv_len)
    inputs = Inputs(*tensors, torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len))
    check(inputs, *b200_attn.attention_with_lse(*tensors, bias))
    with b200_attn.patch():
        check(inputs, F.scaled_dot_product_attention(*tensors, bias))


def test_gradients_are_sdpas_under_the_dense_mask(monkeypatch):
    monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 2**14)
    tensors = qkv(1, 2, 200, 150, head_dim=8, dtype=torch.float64, requires_grad=True)
    blocks = coin_blocks(Inputs(*tensors), (64, 64))
    blocks[0, 0, 1] = False
    upstream = torch.randn_like(tensors[0])
    ours = b200_attn.attention(*tensors, block_mask=blocks, block_size=64)
    theirs = F.scaled_dot_product_attention(*tensors, as_dense(blocks, (64, 64), 200, 150))
    actual, expected = (torch.autograd.grad(out, tensors, upstream) for out in (ours, theirs))
    torch.testing.assert_close(actual, expected)


def test_the_fallback_makes_and_keeps_nothing_quadratic(monkeypatch):
    monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 2**14)
    length = 1024
    tensors = qkv(1, 1, length, head_dim=8, dtype=torch.float32, requires_grad=True)
    with watch_memory() as memory:
        b200_attn.attention(*tensors, block_mask=torch.eye(8, dtype=torch.bool)).sum().backward()
    assert memory.largest_bytes <= 4 * 2**14
    assert memory.saved_bytes < length * length / 4
