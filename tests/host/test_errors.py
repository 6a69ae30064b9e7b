"""Invalid input is named in an error, by the API and by the op, with no GPU needed."""

import math

import pytest
import torch

import b200_attn
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal, qkv

# The argument to replace in a valid [2, 4, 5, 64] call, and its replacement.
_INVALID = [
    ("query", normal(64)),
    ("key", normal(2, 4, 5, 128)),
    ("key", normal(3, 4, 5, 64)),
    ("key", normal(2, 0, 5, 64)),
    ("key", normal(2, 4, 5, 64, dtype=torch.float16)),
    ("key", normal(2, 4, 5, 64, device="meta")),
    ("value", normal(2, 4, 6, 64)),
    ("value", normal(2, 3, 5, 64)),
    ("value", normal(2, 4, 5, 64, dtype=torch.float32)),
    ("attn_mask", torch.ones(5, 5, dtype=torch.int64)),
    ("attn_mask", torch.ones(5, 5, dtype=torch.uint8)),
    ("attn_mask", torch.ones(5, 5, dtype=torch.float16)),
    ("attn_mask", torch.ones(5, 5, dtype=torch.float64)),
    ("attn_mask", torch.ones(5, 5, device="meta")),
    ("attn_mask", torch.ones(5, 4)),
    ("attn_mask", torch.ones(2, 5, 5)),
    ("attn_mask", torch.ones(3, 2, 4, 5, 5)),
]
# SDPA takes these, so the API declines them and only the op raises.
_UNSERVED = [
    ("query", normal(2, 4, 5, 64, dtype=torch.float32)),
    ("query", normal(2, 4, 5, 32)),
    ("attn_mask", normal(5, 5, requires_grad=True)),
    ("key", normal(2, 4, 5, 64).to_sparse()),
    ("value", normal(2, 4, 5, 32)),
    ("scale", math.nan),
    ("scale", 1e38),
]


def call_with(function, name, replacement):
    arguments = dict(zip(("query", "key", "value"), qkv(2, 4, 5), strict=True))
    return function(**{**arguments, name: replacement})


@pytest.mark.parametrize(("name", "replacement"), _INVALID)
@pytest.mark.parametrize(
    "function", [b200_attn.attention, b200_attn.attention_with_lse, b200_attn.explain]
)
def test_api_names_the_argument(function, name, replacement):
    with pytest.raises(ValueError, match=name) as raised:
        call_with(function, name, replacement)
    assert isinstance(raised.value, RuntimeError)  # what code written for SDPA catches


@pytest.mark.parametrize(("name", "replacement"), _INVALID + _UNSERVED)
def test_op_names_the_argument(name, replacement):
    with pytest.raises(ValueError, match=name) as raised:
        call_with(torch.ops.b200_attn.attention, name, replacement)
    assert "CUDA" not in str(raised.value)


def test_op_refuses_cpu_tensors():
    with pytest.raises(ValueError, match="query must be on a CUDA device"):
        torch.ops.b200_attn.attention(*qkv())


def test_op_refuses_a_tensor_whose_memory_was_freed():
    query, key, value = qkv()
    key.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="key has no memory"):
        torch.ops.b200_attn.attention(query, key, value)


@pytest.mark.parametrize("name", ["query", "value", "attn_mask"])
def test_what_is_not_a_tensor_is_a_type_error(name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor, not list"):
        call_with(b200_attn.attention, name, [1.0])


def test_grouped_heads_without_the_flag_get_a_hint():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        b200_attn.attention(normal(1, 4, 5, 64), *qkv(1, 2, 5)[1:])


def test_a_failed_allocation_is_pytorch_s_error_and_prints_nothing(simulated_gpu, capfd):
    query, key, value = qkv(1, 1, 1)
    query = query.expand(1, 64, 2**30, 64)  # an output of 8 TiB
    with pytest.raises(RuntimeError, match=f"allocate {2**43} bytes"):
        b200_attn.attention(query, key, value)
    assert capfd.readouterr() == ("", "")


def test_with_no_room_for_8_bits_the_call_is_exact(pinned_gpu):
    def no_room(inputs, out, lse):
        if "8bit" in pinned_gpu.kernels[-1]:
            raise torch.OutOfMemoryError

    pinned_gpu.spoil, tensors = no_room, qkv(head_dim=128)
    with b200_attn.strict():
        check(Inputs(*tensors), b200_attn.attention(*tensors, precision="8bit"))
    assert b200_attn.stats().kernels == {"sm_90a/attention_bf16_d128": 1}


def test_a_lazily_negated_input_is_resolved(simulated_gpu):
    query, key, value = qkv()
    check(Inputs(query, key, -value), b200_attn.attention(query, key, torch._neg_view(value)))
