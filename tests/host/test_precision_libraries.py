"""`precision` in the look-alikes, and under `patch(libraries=True)`."""

from importlib import import_module

import pytest
import torch

import b200_attn
from b200_attn import patch
from b200_attn.integrations import flash_attn
from b200_attn.integrations.sageattention import sageattn
from tests.host.test_patch_libraries import HUNYUAN_15, WAN_ARGUMENTS
from tests.support.tensors import normal

EXACT, EIGHT = "exact", "8bit"

# Each takes [B, L, 3, H, D].
LOOK_ALIKES = {
    "flash": lambda x, **options: flash_attn.flash_attn_func(*x.unbind(2), **options),
    "flash with lse": lambda x, **options: flash_attn.flash_attn_func(
        *x.unbind(2), return_lse=True, **options
    ),
    "kvpacked": lambda x, **options: flash_attn.flash_attn_kvpacked_func(
        x[:, :, 0], x[:, :, 1:], **options
    ),
    "qkvpacked": flash_attn.flash_attn_qkvpacked_func,
    "no offsets": lambda x, **options: flash_attn.flash_attn_varlen_func(*x.unbind(2), **options),
    "sage": lambda x, **options: sageattn(*x.unbind(2), "NHD", smooth_k=True, **options),
    "sage with lse": lambda x, **options: sageattn(*x.unbind(2), "NHD", return_lse=True, **options),
}


@pytest.fixture
def ran(pinned_gpu):
    stacked = normal(1, 66, 3, 1, 128)
    return lambda function, **options: pinned_gpu.precisions_of(function, stacked, **options)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_obeys_its_argument_and_else_the_patch(ran, name):
    function = LOOK_ALIKES[name]
    assert ran(function) == [EXACT]
    with patch():
        assert ran(function, precision=EIGHT) == [EIGHT]
    with patch(precision=EIGHT):
        assert ran(function) == [EIGHT]
        assert ran(function, precision=EXACT) == [EXACT]
    with pytest.raises(b200_attn.InvalidArgument, match="precision must be"):
        ran(function, precision="fp8")


def test_packed_sequences_stay_exact(ran):
    offsets = torch.tensor([0, 66], dtype=torch.int32)

    def packed(x):
        flash_attn.flash_attn_varlen_qkvpacked_func(x[0], offsets, 66, precision=EIGHT)

    assert ran(packed) == [EXACT]


def test_the_functions_that_are_taken_over_follow_the_patches(ran, install):
    hunyuan_15 = "hyvideo.models.transformers.modules.attention"
    sources = {
        "wan/modules/attention.py": f"import torch\ndef flash_attention({WAN_ARGUMENTS}): ...",
        f"{hunyuan_15.replace('.', '/')}.py": HUNYUAN_15,
    }
    install("flash 2", "sage", sources)

    def call_each(x):
        import_module("flash_attn").flash_attn_func(*x.unbind(2))
        import_module("sageattention").sageattn(*x.unbind(2), "NHD")
        import_module("wan.modules.attention").flash_attention(*x.unbind(2))
        import_module(hunyuan_15).flash_attn_no_pad(x, torch.ones(1, 66))

    with patch(libraries=True):
        assert ran(call_each) == [EXACT] * 4
    with patch(libraries=True, precision=EIGHT):
        assert ran(call_each) == [EIGHT] * 4
        with patch(precision=EXACT):
            assert ran(call_each) == [EXACT] * 4
