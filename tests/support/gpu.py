"""Inputs and calls that several GPU tests share."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

import b200_attn
from b200_attn import _C
from b200_attn._kernels import table
from b200_attn._pattern import count_blocks
from tests.support.cases import CASES_BY_NAME
from tests.support.oracle import Inputs, check
from tests.support.plan import PRECISIONS, TUNINGS

ROOT = Path(__file__).parents[2]

_MAX_ITEM_ROWS = 384


def architecture():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def build(name):
    return CASES_BY_NAME[name].build("cuda")


def normal(batch, heads, q_len, kv_len, head_dim=128, dtype=torch.bfloat16, **options):
    """Standard normal [B, L, H, D] tensors viewed as [B, H, L, D], drawn on the GPU."""
    tensors = (
        torch.randn(batch, length, heads, head_dim, dtype=dtype, device="cuda").transpose(1, 2)
        for length in (q_len, kv_len, kv_len)
    )
    return Inputs(*tensors, **options)


def run_pinned(inputs, tuning="default", precision="exact", least_density=None, with_lse=True):
    """Returns (out, lse) and the kernel's name. No rule about speed picks another variant."""
    out, lse, _, kernel = _C.forward(
        *inputs.op_arguments(with_lse), TUNINGS[tuning], PRECISIONS[precision], True, least_density
    )
    return (out, lse), table.KERNELS[kernel].name


def run_sol(sol, precision="exact"):
    """Returns the output, the LSE and the routing of a `SolCall`."""
    query = sol.inputs.query
    count = count_blocks(query.size(2), 64)
    routing = query.new_empty(*query.shape[:2], count, count, dtype=torch.bool)
    arguments = replace(sol.inputs, block_mask=routing, block_size=(64, 64)).op_arguments()
    out, lse, _, kernel = _C.forward(*arguments, 0, PRECISIONS[precision], True, None, sol.settings)
    assert table.VARIANTS[kernel].precision == precision
    return out, lse, routing


def run(inputs, with_lse=True):
    """Returns (out, lse), or without the LSE only `out`, through the public API where it can."""
    if inputs.cu_seq_q is not None:
        return _run_packed(inputs, with_lse)
    if inputs.is_causal and inputs.lower_right and inputs.attn_mask is not None:
        out, lse = torch.ops.b200_attn.attention(*inputs.op_arguments(with_lse))
        return (out, lse) if with_lse else out
    function = b200_attn.attention_with_lse if with_lse else b200_attn.attention
    return function(**inputs.arguments())


def _run_packed(inputs, with_lse):
    assert inputs.lower_right or not inputs.is_causal
    query, key, value = (t[0].transpose(0, 1) for t in (inputs.query, inputs.key, inputs.value))
    # The totals bound the lengths, with no wait for the GPU.
    sequences = inputs.cu_seq_q, inputs.cu_seq_k, len(query), len(key)
    options = {"is_causal": inputs.is_causal, "scale": inputs.scale, "return_lse": with_lse}
    result = b200_attn.attention_varlen(query, key, value, *sequences, **options)
    if with_lse:
        return result[0].transpose(0, 1)[None], result[1][None]
    return result.transpose(0, 1)[None]


def run_and_check(inputs, rows=None):
    check(inputs, *run(inputs), rows=rows)


def assert_same_bits(actual, expected):
    """Compares two tensors, or two sequences of them."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def in_several_waves(inputs, sm_count=None):
    """Repeats the batch until every SM gets several work items and the last wave is part full.

    Packed sequences have no batch, so their heads are repeated.
    """
    batch, heads, q_len, _ = inputs.query.shape
    sm_count = sm_count or torch.cuda.get_device_properties().multi_processor_count
    copies = math.ceil(2.2 * sm_count / (batch * heads * math.ceil(q_len / _MAX_ITEM_ROWS)))

    def repeat(tensor):
        repeated = tensor.expand(copies, *tensor.shape)
        return repeated.flatten(0, 1 if inputs.cu_seq_q is None else 2)

    changes = {name: repeat(getattr(inputs, name)) for name in ("query", "key", "value")}
    if inputs.cu_seq_q is not None:
        return replace(inputs, **{name: tensor[None] for name, tensor in changes.items()})
    for name in ("attn_mask", "block_mask"):
        mask = getattr(inputs, name)
        if mask is not None and mask.dim() == 4 and mask.size(0) > 1:
            changes[name] = repeat(mask)
    return replace(inputs, **changes)


def run_module(*arguments):
    """Runs `python -m ...` from the repository's root, and returns what it printed."""
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def peak_beyond_results(call):
    """The peak memory of a call, in bytes, beyond the tensor or the tensors that it returns."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    results = call()
    returned = sum(each.nbytes for each in ([results] if torch.is_tensor(results) else results))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - returned


def extra_bytes(inputs):
    """The peak memory of an exact call, beyond its output and LSE."""
    run(inputs)  # the first call may run a self-check
    return peak_beyond_results(lambda: run(inputs))
