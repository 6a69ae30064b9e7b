"""The calls that a patch serves for their size, and those that it leaves to SDPA.

`python -m benchmarks sweep` shows whether the rule is right. These are calls that users have met.
"""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import b200_attn
from tests.support.tensors import as_transposed, normal, qkv

TOO_SMALL = "SDPA is faster at this shape"

pytestmark = pytest.mark.usefixtures("real_speed_rule")


def keys(*shape, dtype=torch.bool):
    return torch.empty(shape, dtype=dtype)


def reason(batch, heads, q_len, kv_len, head_dim, mask=None, kv_heads=None):
    query = normal(head_dim).expand(batch, heads, q_len, head_dim)
    key = normal(head_dim).expand(batch, kv_heads or heads, kv_len, head_dim)
    return b200_attn.explain(query, key, key, mask, enable_gqa=True, patched=True).reason


_SERVED = {
    "Wan 1.3B": lambda: (1, 12, 32_760, 32_760, 128),
    "Wan 14B on one of 8 ranks": lambda: (1, 5, 75_600, 75_600, 128),
    "Wan's text": lambda: (1, 12, 32_760, 512, 128),
    "Wan's image": lambda: (1, 40, 32_760, 257, 128),
    "streaming, first chunk": lambda: (1, 12, 1560, 1560, 128),
    "streaming, one frame": lambda: (1, 12, 1560, 32_760, 128),
    "streaming, three frames": lambda: (1, 12, 4680, 32_760, 128),
    "HunyuanVideo": lambda: (1, 24, 119_056, 119_056, 128, keys(1, 1, 1, 119_056)),
    "HunyuanVideo 1.5": lambda: (1, 16, 51_275, 51_275, 128, keys(1, 1, 51_275, 51_275)),
    "HunyuanVideo 1.5 on one of 8 ranks": lambda: (1, 2, 51_275, 51_275, 128, keys(51_275, 51_275)),
    "LTX-Video": lambda: (2, 32, 7392, 7392, 64),
    "LTX-2": lambda: (1, 32, 6144, 6144, 128),
    "LTX-2's text": lambda: (2, 32, 6144, 1024, 128, keys(2, 32, 1, 1024, dtype=torch.bfloat16)),
    "CogVideoX": lambda: (2, 30, 17_776, 17_776, 64),
    "Mochi": lambda: (1, 24, 6400, 6400, 128),
    "Cosmos 3": lambda: (1, 32, 56_320, 56_832, 128, None, 8),
    "an expanded mask": lambda: (1, 16, 8192, 8192, 64, keys(8192).expand(1, 16, 8192, 8192)),
}
_LEFT = {
    "decoding": lambda: (1, 64, 1, 32_768, 128, None, 8),
    "decoding a batch": lambda: (64, 32, 1, 256, 128, None, 4),
    "short sequences": lambda: (8, 12, 256, 256, 64),
    "middle lengths at head size 64": lambda: (9, 4, 2147, 2147, 64),
    "a short prompt": lambda: (2, 10, 4096, 77, 64),
    "padding for each head": lambda: (
        *(1, 16, 4096, 4096, 64),
        keys(1, 16, 4096, 4096, dtype=torch.bfloat16),
    ),
}


@pytest.mark.parametrize("name", _SERVED)
def test_the_calls_of_video_models_are_served(name):
    assert reason(*_SERVED[name]()) is None


@pytest.mark.parametrize("name", _LEFT)
def test_calls_that_a_kernel_has_lost_are_left_to_sdpa(name):
    assert reason(*_LEFT[name]()) == TOO_SMALL


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def test_one_graph_with_a_dynamic_length_goes_by_the_real_one(simulated_gpu):
    torch.compiler.reset()
    simulated_gpu.computes, counter = False, CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    _, key, value = qkv(1, 2, 1, 4096, 128)
    for length, is_served in ((4096, True), (2, False), (5000, True)):
        query = as_transposed(normal(1, 8, length, 128))
        torch._dynamo.mark_dynamic(query, 2, min=2, max=8192)
        with b200_attn.patch():
            out = compiled(query, key, value)
        stats = b200_attn.stats(reset=True)
        assert (stats.served, stats.reasons) == ((1, {}) if is_served else (0, {TOO_SMALL: 1}))
        assert is_served or torch.equal(out, attend(query, key, value))
    assert counter.frame_count == 1


def test_a_graph_that_can_meet_only_small_calls_holds_sdpa():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    query, key, value = qkv(1, 8, 1, 4096, 128)
    for each in (key, value):
        torch._dynamo.mark_dynamic(each, 2)
    with b200_attn.patch():
        torch.compile(attend, fullgraph=True, backend=counter)(query, key, value)
    assert "b200_attn" not in counter.graphs[0].code
