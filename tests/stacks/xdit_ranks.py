"""The ranks of test_xdit.py: `DEVICE RANKS FOLDER`. Each saves what it computed, to be judged.

xDiT's own attention code and collectives run, over gloo, but for the ring's gather. On a GPU the
ranks share it.
"""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from xfuser import envs, xFuserArgs
from xfuser.config import config
from xfuser.core import distributed
from xfuser.core.distributed import group_coordinator, parallel_state
from xfuser.core.distributed.attention_backend import AttentionBackendType
from xfuser.model_executor.layers import usp
from xfuser.model_executor.layers.attention_mask import make_attn_mask_with_meta
from xfuser.model_executor.models.transformers.transformer_wan import (
    xFuserWanTransformer3DWrapper,
)
from yunchang.globals import PROCESS_GROUP

import b200_attn
from b200_attn import _C
from b200_attn._kernels import devices
from b200_attn.integrations import xdit
from tests.stacks.xdit_inputs import JOINT, keys_kept, peaked_qkv
from tests.support import denoisers
from tests.support.gloo import gathering_through_the_cpu
from tests.support.simulated_gpu import SimulatedGpu, serve_any_size


def without_a_gpu():
    """xDiT names a CUDA device wherever torch is built for one, and looks for it before it loads
    its process groups."""
    gpu = SimulatedGpu()
    return [
        mock.patch.object(devices, "find_gpu", gpu.find_gpu),
        mock.patch.object(_C, "forward", gpu.forward),
        mock.patch.object(envs, "_is_cuda", lambda: False),
        mock.patch.object(usp, "PROCESS_GROUP", PROCESS_GROUP),
        *(
            mock.patch.object(module, "HAS_LONG_CTX_ATTN", True)
            for module in (config, group_coordinator, parallel_state)
        ),
    ]


def counted(function, *args, **kwargs):
    b200_attn.stats(reset=True)
    out = function(*args, **kwargs)
    stats = b200_attn.stats()
    return {"out": out.cpu(), "served": stats.served, "declined": stats.declined}


def xdit_wan(device):
    denoiser = denoisers.build("Wan", device)
    model = xFuserWanTransformer3DWrapper.from_config(denoiser.model.config)
    model.load_state_dict(denoiser.model.state_dict())
    denoiser.model = torch.nn.Module.to(model, device, torch.bfloat16)
    return denoiser


def across_ranks(device, step):
    tensors = peaked_qkv(device)
    parts = [each.chunk(dist.get_world_size(), dim=2)[dist.get_rank()] for each in tensors]
    names = "joint_query", "joint_key", "joint_value"
    joint = {name: each[:, :, :JOINT] for name, each in zip(names, tensors, strict=True)}
    results = {
        "Wan": counted(step),
        "plain": counted(usp.USP, *parts),
        "causal": counted(usp.USP, *parts, is_causal=True),
    }
    if dist.get_world_size() > 1:
        results["joint"] = counted(usp.USP, *parts, **joint, joint_strategy="rear")
    return results


def within_a_rank(device):
    tensors = peaked_qkv(device)
    padding = vars(make_attn_mask_with_meta(keys_kept(device)))
    only_indices = {name: each for name, each in padding.items() if name != "attn_mask"}
    compiled = torch.compile(usp.attention, fullgraph=True, backend="eager")
    short = tensors[0][:, :, :100], *tensors[1:]
    sdpa = AttentionBackendType.SDPA
    return {
        "mask": counted(usp.attention, *tensors, attention_kwargs=padding),
        "indices": counted(usp.attention, *tensors, attention_kwargs=only_indices),
        "compiled": counted(compiled, *tensors, attention_kwargs=only_indices),
        "float32": counted(usp.attention, *(each.float() for each in tensors), backend=sdpa),
        "short causal": counted(usp.attention, *short, is_causal=True, backend=sdpa),
    }


@torch.no_grad()
def run(rank, device, ranks, folder):
    serve_any_size(pytest.MonkeyPatch())
    with contextlib.ExitStack() as stack:
        stack.enter_context(gathering_through_the_cpu())
        for replacement in without_a_gpu() if device == "cpu" else []:
            stack.enter_context(replacement)
        distributed.init_distributed_environment(ranks, rank, f"file://{folder}/store", 0, "gloo")
        wan = xdit_wan(device)
        xdit.register()
        xdit.register()  # must not wrap its own function, which would count declined calls twice
        results = {}
        for kind in ("ulysses", "ring"):
            degree = {f"{kind}_degree": ranks}
            distributed.initialize_model_parallel(
                sequence_parallel_degree=ranks, backend="gloo", **degree
            )
            engine_config, _ = xFuserArgs(**degree).create_config()
            pipeline = SimpleNamespace(transformer=wan.model)
            distributed.initialize_runtime_state(pipeline, engine_config)
            results[kind] = across_ranks(device, wan.step)
            parallel_state.destroy_model_parallel()
        results["alone"] = within_a_rank(device)
    torch.save(results, Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    device, ranks, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    method = "fork" if device == "cpu" else "spawn"  # a fork saves importing xDiT again
    torch.multiprocessing.start_processes(run, (device, ranks, folder), ranks, start_method=method)
