"""The ranks of test_context_parallel.py: `RANKS FOLDER RING_DEGREE...`. Each saves its results."""

import sys
from unittest import mock

import diffusers
import pytest
import several_gpus
import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import dispatch_attention_fn

import b200_attn
from b200_attn import _C
from b200_attn._kernels import devices
from b200_attn.integrations.diffusers import register
from tests.support import denoisers, sol_pipelines
from tests.support.launcher import fork_ranks
from tests.support.oracle import Inputs
from tests.support.simulated_gpu import SimulatedGpu

MODELS = ("Wan", "LTX-2", "HunyuanVideo")
MASKS = ("none", "local keys", "whole keys", "per head", "dense", "lowest value")
_BATCH, _HEADS, _LENGTH = 2, 4, 160


def attention_inputs(mask_kind):
    torch.manual_seed(0)
    tensors = torch.randn(3, _BATCH, _HEADS, _LENGTH, 64).bfloat16()
    keep = torch.rand(_BATCH, _HEADS, _LENGTH, _LENGTH) < 0.6
    keep[0, :, :, : _LENGTH // 2] = False  # some ring steps find no keys
    keep[:, :, 7] = False  # and one row none in any step
    keys = keep[:, :1, :1]
    masks = {
        "none": None,
        "local keys": keys,
        "whole keys": keys,
        "per head": keep[:, :, :1],
        "dense": keep[:, :1],
        "lowest value": (~keys).bfloat16() * torch.finfo(torch.bfloat16).min,
    }
    return Inputs(*tensors, masks[mask_kind])


def own_part(tensor, dim):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def attend(config, mask_kind):
    inputs = attention_inputs(mask_kind)
    tensors = [own_part(x, 2).transpose(1, 2) for x in (inputs.query, inputs.key, inputs.value)]
    mask = own_part(inputs.attn_mask, 3) if mask_kind == "local keys" else inputs.attn_mask
    out = dispatch_attention_fn(*tensors, mask, backend=register(), parallel_config=config)
    return out.transpose(1, 2).clone()


def refusals(config):
    """The messages for a mask that fits no reading, and for a backward pass."""
    x = torch.randn(1, 8, _HEADS, 64, dtype=torch.bfloat16, requires_grad=True)
    messages = []
    for mask in (torch.ones(1, 1, 8, 8, dtype=torch.bool), None):
        try:
            out = dispatch_attention_fn(x, x, x, mask, backend=register(), parallel_config=config)
            out.sum().backward()
        except (ValueError, NotImplementedError) as error:
            messages.append(str(error))
    return messages


def sparse_wan(ring_degree=None):
    """Its output and how many calls were sparse, or the refusal. It is spread if given a degree."""
    denoiser, gpu = denoisers.build("Wan"), SimulatedGpu()
    denoiser.inputs["hidden_states"] = torch.randn(1, 16, 3, 20, 20).bfloat16()
    if ring_degree is not None:
        denoiser.model.set_attention_backend(register() if ring_degree > 1 else "native")
        several_gpus.spread(denoiser.model, ring_degree)
    b200_attn.stats(reset=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu.install(monkeypatch)
        sol_pipelines.make_short_calls_sparse(monkeypatch)
        try:
            with b200_attn.patch(denoiser.model, sparse="sol", dense_steps=0):
                return denoiser.step().clone(), b200_attn.stats().sparse
        except b200_attn.InvalidArgument as error:
            return str(error)


def run(ring_degree):
    # In float32 the fallback computes, and is exact enough to show any token out of place.
    results = {}
    for name in MODELS:
        denoiser = denoisers.build(name, dtype=torch.float32)
        denoiser.model.set_attention_backend(register())
        several_gpus.spread(denoiser.model, ring_degree)
        results[name] = denoiser.step().clone()
    config, gpu = denoiser.model._parallel_config, SimulatedGpu()
    with (
        mock.patch.object(devices, "find_gpu", gpu.find_gpu),
        mock.patch.object(_C, "forward", gpu.forward),
        b200_attn.strict(),
    ):
        results |= {kind: attend(config, kind) for kind in MASKS}
        results["launches"] = len(gpu.launches)
        results["refusals"] = refusals(config)
    results["sparse"] = sparse_wan(ring_degree)
    return results


if __name__ == "__main__":
    diffusers.logging.set_verbosity_error()
    ranks, folder, *degrees = sys.argv[1:]
    fork_ranks(lambda: {degree: run(degree) for degree in map(int, degrees)}, int(ranks), folder)
