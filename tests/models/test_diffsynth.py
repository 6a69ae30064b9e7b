"""DiffSynth from PyPI, which prefers flash-attn or SageAttention to SDPA once either is there."""

import importlib
import sys

import pytest
import torch

import b200_attn
from tests.support import imitations
from tests.support.oracle import Inputs, check, relative_l2
from tests.support.tensors import qkv

pytest.importorskip("diffsynth")

TOLERANCE = torch.finfo(torch.bfloat16).eps
RELEASES = [None, "flash 2", "flash 3", "sage"]


@pytest.fixture
def import_anew():
    """Its modules choose their library as they are imported."""
    names = set()

    def import_anew(name):
        names.add(name)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    yield import_anew
    for name in names:
        del sys.modules[name]


@torch.no_grad()
def wan_step(module):
    """The blocks, as its pipeline runs them."""
    torch.manual_seed(0)
    blocks = [module.DiTBlock(True, 256, 2, 256).bfloat16() for _ in range(2)]
    x, context = torch.randn(1, 150, 256).bfloat16(), torch.randn(1, 257 + 20, 256).bfloat16()
    modulation, rotations = torch.randn(1, 6, 256).bfloat16(), module.precompute_freqs_cis(128, 150)
    for block in blocks:
        for attention in (block.self_attn, block.cross_attn):
            attention.v.weight *= 8  # so that attention matters
        x = block(x, context, modulation, rotations[:, None])
    return x


@pytest.mark.parametrize("release", RELEASES)
def test_its_wan_gives_the_stock_result(simulated_gpu, install, import_anew, release):
    name = "diffsynth.models.wan_video_dit"
    stock = wan_step(import_anew(name)).double()
    install(*filter(None, [release]))
    module = import_anew(name)
    if release is not None:
        with b200_attn.patch():
            assert relative_l2(wan_step(module), stock) > 10 * TOLERANCE
        assert len(imitations.calls) == 6 and not b200_attn.stats().rows
        imitations.calls.clear()

    with b200_attn.patch(libraries=True):
        assert relative_l2(wan_step(module), stock) <= TOLERANCE
    stats = b200_attn.stats()
    assert (stats.served, stats.declined, imitations.calls) == (6, 0, [])


@pytest.mark.parametrize("release", [*RELEASES, "flash 4"])
def test_the_attention_of_its_other_models(simulated_gpu, install, import_anew, release):
    install(*filter(None, [release]))
    tensors = qkv(2, 2, 100, 130)
    with b200_attn.patch(libraries=True):
        module = import_anew("diffsynth.core.attention.attention")
        assert (module.ATTENTION_IMPLEMENTATION == "torch") == (release is None)
        out = module.attention_forward(*tensors, scale=0.2)
    check(Inputs(*tensors, scale=0.2), out)
    assert b200_attn.stats().served == 1
