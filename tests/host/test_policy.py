"""The calls that the patch leaves to SDPA for their speed: a row on each side of each limit."""

import pytest
import torch

import b200_attn
from tests.support.tensors import normal

pytestmark = pytest.mark.usefixtures("simulated_gpu")

_MASKS = {
    None: lambda q_len, kv_len: {},
    "causal": lambda q_len, kv_len: {"is_causal": True},
    "bool keys": lambda q_len, kv_len: {"attn_mask": torch.ones(kv_len, dtype=torch.bool)},
    "bool rows": lambda q_len, kv_len: {"attn_mask": torch.ones(q_len, kv_len, dtype=torch.bool)},
    "bias rows": lambda q_len, kv_len: {"attn_mask": normal(1, 1, q_len, kv_len)},
    "bias": lambda q_len, kv_len: {"attn_mask": normal(1, 1, 1, kv_len)},
}


def is_left_to_sdpa(heads, q_len, kv_len, head_dim, mask):
    """`heads` counts those of the whole batch."""
    query, key = (normal(head_dim).expand(heads, 1, n, head_dim) for n in (q_len, kv_len))
    reason = b200_attn.explain(query, key, key, **_MASKS[mask](q_len, kv_len), patched=True).reason
    assert reason in (None, "SDPA is faster at this shape")
    return reason is not None


# A call that is left to SDPA, and single changes that each have it served.
_RULES = {
    "few queries, small head": ((128, 64, 4000, 64, None), {"heads": [127], "q_len": [65]}),
    "few queries, many keys": (
        (128, 64, 385, 128, None),
        {"heads": [127], "q_len": [65], "kv_len": [384]},
    ),
    "one tile for each head": (
        (128, 128, 128, 128, None),
        {"heads": [127], "q_len": [64, 129], "kv_len": [64, 129]},
    ),
    "short sequences": (
        (128, 128, 384, 64, None),
        {"heads": [127], "q_len": [129, 192], "kv_len": [385], "head_dim": [128]},
    ),
    "short sequences of two tiles": ((128, 193, 384, 64, None), {"mask": ["bool keys"]}),
    "short sequences of four tiles": ((128, 512, 384, 64, None), {"q_len": [513]}),
    "short causal sequences": ((128, 384, 4000, 64, "causal"), {"q_len": [385], "mask": [None]}),
    "a mask on one tile": ((2, 4000, 128, 128, "bool keys"), {"kv_len": [129], "mask": [None]}),
    "a mask for each of few rows": (
        (2, 512, 4000, 64, "bool rows"),
        {"q_len": [513], "head_dim": [128], "mask": ["bool keys"]},
    ),
    "a bias in a short call": (
        (10, 2048, 1024, 128, "bias"),
        {"heads": [11], "q_len": [2049], "kv_len": [1025], "mask": ["bool keys"]},
    ),
    "a bias with unaligned rows": (
        (64, 600, 1004, 64, "bias rows"),
        {"kv_len": [1000], "head_dim": [128], "mask": ["bias", "bool rows"]},
    ),
    "a bias on a tile and a half of rows": (
        (400, 192, 512, 128, "bias rows"),
        {"q_len": [128, 193], "kv_len": [513], "mask": ["bias", "bool rows"]},
    ),
    "a bias on two tiles": ((32, 8000, 256, 64, "bias"), {"kv_len": [257], "head_dim": [128]}),
}


@pytest.mark.parametrize("rule", _RULES)
def test_each_rule_and_its_limits(rule):
    values, changes = _RULES[rule]
    call = dict(zip(("heads", "q_len", "kv_len", "head_dim", "mask"), values, strict=True))
    assert is_left_to_sdpa(**call)
    for name, others in changes.items():
        for other in others:
            assert not is_left_to_sdpa(**call | {name: other}), f"{name} = {other}"


@pytest.mark.parametrize(
    "call",
    [
        pytest.param((40, 75_600, 75_600, 128, None), id="Wan"),
        pytest.param((12, 32_760, 512, 128, None), id="Wan's text"),
        pytest.param((96, 17_776, 17_776, 64, None), id="CogVideoX"),
        pytest.param((24, 33_025, 33_025, 128, "bool keys"), id="HunyuanVideo"),
        pytest.param((64, 6144, 1024, 128, "bias"), id="LTX-2's text"),
        pytest.param((64, 126, 126, 64, None), id="LTX-2's audio"),
    ],
)
def test_the_calls_of_video_models_are_served(call):
    assert not is_left_to_sdpa(*call)
