"""One of two ranks on the same GPU, for test_patch.py. It saves what it computed."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.gloo import gathering_through_the_cpu
from tests.support.sequence_parallel import in_every_order, torch_context_parallel
from tests.support.simulated_gpu import serve_any_size

if __name__ == "__main__":
    torch.zeros(1, device="cuda:0")  # or the mesh would pick a GPU by rank
    dist.init_process_group("gloo")
    serve_any_size(pytest.MonkeyPatch())
    with gathering_through_the_cpu():
        results = in_every_order(lambda: torch_context_parallel("cuda"), "cuda")
    torch.save(results, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
