"""The two ranks of test_other_parallelism.py. Each saves what it computed, to be judged."""

import contextlib
import sys

import pytest
import torch.distributed as dist
from para_attn.para_attn_interface import UlyssesAttnMode, UnifiedAttnMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.launcher import fork_ranks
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


def run():
    SimulatedGpu().install(pytest.MonkeyPatch())
    return {name: in_every_order(enter) for name, enter in LIBRARIES.items()}


if __name__ == "__main__":
    fork_ranks(run, 2, folder=sys.argv[1])
