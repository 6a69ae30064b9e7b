"""ParaAttention and torch's `context_parallel` on two gloo ranks, with the launch simulated."""

import torch

from tests.support.launcher import run_module
from tests.support.sequence_parallel import ORDERS, check_ranks

# The calls that reach a kernel. context_parallel passes on DTensors, which none serves.
SERVED = {"UlyssesAttnMode": 1, "UnifiedAttnMode": 1, "context_parallel": 0}


def test_two_patched_ranks_match_one_process(tmp_path, subtests):
    run_module("tests.models.library_rank", tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for library, served in SERVED.items():
        for order in ORDERS:
            with subtests.test(library, order=order):
                check_ranks([rank[library] for rank in ranks], order, served)
