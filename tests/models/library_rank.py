"""One rank of test_other_parallelism.py. It saves what it computed, for the test to judge."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from para_attn.para_attn_interface import UlyssesAttnMode, UnifiedAttnMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.sequence_parallel import in_every_order, torch_context_parallel
from tests.support.simulated_gpu import SimulatedGpu


@contextlib.contextmanager
def context_parallel_on_cpu():
    with torch_context_parallel(), sdpa_kernel(SDPBackend.MATH):  # it has no ring for the CPU
        yield


LIBRARIES = {
    "UlyssesAttnMode": UlyssesAttnMode,
    # The one that ParaAttention's diffusers adapters use.
    "UnifiedAttnMode": lambda: UnifiedAttnMode(dist.group.WORLD),
    "context_parallel": context_parallel_on_cpu,
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    SimulatedGpu().install(pytest.MonkeyPatch())
    results = {name: in_every_order(enter) for name, enter in LIBRARIES.items()}
    torch.save(results, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
