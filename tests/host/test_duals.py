"""Which calls are dual, and what `stats` says of them."""

import pytest

import b200_attn
from tests.host.test_precision import LONG, keep, long_call
from tests.support.oracle import Inputs
from tests.support.plan import PRECISIONS, plan
from tests.support.tensors import qkv

EIGHT_BIT = "sm_90a/attention_bf16_d128_8bit"


def attention_launches(arguments, arch, precision, **options):
    arguments = Inputs(**arguments).op_arguments()
    planned = plan(*arguments, 0, PRECISIONS[precision], **options, arch=arch, sm_count=132)
    return [each for each in planned.launches if each.kernel.startswith("attention")]


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize(
    "mask",
    [
        {"attn_mask": keep(LONG)},
        {"block_mask": keep(LONG // 128, 1)},
        {"block_mask": keep(LONG // 256, 1), "block_size": (256, 256)},
    ],
    ids=["keys", "low blocks", "high blocks"],
)
def test_a_long_masked_call_also_launches_the_exact_call_s_kernel(mask, arch):
    def outline(launch):
        boxes = [each.box[1:] for each in launch.tensor_maps]
        return launch.kernel, launch.grid, launch.cluster, boxes

    first, second = attention_launches(long_call(**mask), arch, "8bit")
    (exact,) = attention_launches(long_call(**mask), arch, "exact")
    assert "8bit" in first.kernel and outline(second) == outline(exact)


@pytest.mark.parametrize(
    ("arguments", "pinned"),
    [
        ({}, False),
        ({"attn_mask": keep(LONG)}, True),
        ({"attn_mask": keep(77), "kv_len": 77}, False),
    ],
    ids=["no mask", "pinned", "few keys"],
)
def test_any_other_call_has_one_kernel(arguments, pinned):
    assert len(attention_launches(long_call(**arguments), 90, "8bit", pinned=pinned)) == 1


@pytest.mark.parametrize("wrong", [-0.1, 1.1, float("nan")])
def test_a_density_is_a_share(wrong):
    with pytest.raises((ValueError, RuntimeError), match="least_density must be from 0 to 1"):
        attention_launches(long_call(), 90, "8bit", pinned=True, least_density=wrong)


def test_stats_says_that_the_gpu_decides(pinned_gpu):
    tensors = qkv(1, 1, 9, head_dim=128)
    b200_attn.attention(*tensors, keep(9), precision="8bit")
    b200_attn.attention(*tensors, precision="8bit")
    assert b200_attn.stats().kernels == {f"{EIGHT_BIT}_masked": 1, EIGHT_BIT: 1}
    remark = " (8 bits, or exact if too sparse)"
    assert f"{EIGHT_BIT}_masked{remark}" in str(b200_attn.stats())
    assert str(b200_attn.stats()).count(remark) == 1
