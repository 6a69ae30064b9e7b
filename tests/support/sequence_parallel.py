"""Two ranks attend to halves of a sequence, under another library and a patch at once."""

import contextlib
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import _attention, context_parallel

import b200_attn
from tests.support.oracle import Inputs, check

SDPA = F.scaled_dot_product_attention
_BLOCKS = ("patch", "library")
# What is patched, which block begins first, and which ends first.
ORDERS = list(itertools.product(("process", "model"), _BLOCKS, _BLOCKS))


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


def whole_inputs(device="cpu"):
    tensors = torch.randn(3, 1, 4, 256, 64, generator=torch.Generator().manual_seed(0))
    return Inputs(*tensors.to(device, torch.bfloat16))


def own_tensors(device="cpu"):
    inputs = whole_inputs(device)
    tensors = inputs.query, inputs.key, inputs.value
    return [each.chunk(dist.get_world_size(), 2)[dist.get_rank()].contiguous() for each in tensors]


def torch_context_parallel(device="cpu"):
    _attention._cp_options.enable_load_balance = False  # which is for causal attention only
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    return context_parallel(mesh, buffers=[torch.zeros(256, device=device)], buffer_seq_dims=[0])


def in_every_order(enter_library, device="cpu"):
    """For each of ORDERS: the output, the calls served, and whether SDPA was left as found."""
    results = {}
    for target, first, first_to_end in ORDERS:
        model = Attention()
        blocks = {name: contextlib.ExitStack() for name in _BLOCKS}
        for name in sorted(blocks, key=lambda name: name != first):
            if name == "patch":
                blocks[name].enter_context(b200_attn.patch(model if target == "model" else None))
            else:
                blocks[name].enter_context(enter_library())
        b200_attn.stats(reset=True)
        out = model(*own_tensors(device)).cpu()
        served = b200_attn.stats().served
        blocks[first_to_end].close()
        if first_to_end == "library":  # the patch then holds alone, wherever it was made
            model(*own_tensors(device))
            assert b200_attn.stats().served == served + 1
        for block in blocks.values():
            block.close()
        results[target, first, first_to_end] = out, served, F.scaled_dot_product_attention is SDPA
    return results


def check_ranks(ranks, order, served):
    """`ranks` holds each one's result of `in_every_order`."""
    outs, served_by_rank, restored = zip(*(rank[order] for rank in ranks), strict=True)
    check(whole_inputs(), torch.cat(outs, dim=2))
    assert served_by_rank == (served, served)
    assert all(restored)
