"""The diffusers backend on gloo ranks beside one process. No kernel runs here."""

import fcntl
import os

import pytest
import torch

from tests.models import parallel_rank
from tests.support import denoisers
from tests.support.launcher import run_module
from tests.support.oracle import check, relative_l2

# With B200_ATTN_TEST_RANKS=4, Ulysses and ring are also tried together.
RANKS = int(os.environ.get("B200_ATTN_TEST_RANKS", 2))
RING_DEGREES = {"Ulysses": 1, "ring": RANKS} | ({"both": 2} if RANKS > 2 else {})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each rank's results. The workers of xdist share one launch."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "ranks"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "0.pt").exists():
            run_module(parallel_rank.__name__, RANKS, folder, *RING_DEGREES.values())
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.fixture(params=RING_DEGREES.values(), ids=RING_DEGREES)
def ring_degree(request):
    return request.param


@pytest.mark.parametrize("name", parallel_rank.MODELS)
def test_every_rank_ends_with_the_output_of_one_process(saved, ring_degree, name):
    stock = denoisers.build(name, dtype=torch.float32).step()
    for rank in saved:
        assert relative_l2(rank[ring_degree][name], stock.double()) <= 1e-5


@pytest.mark.parametrize("mask", parallel_rank.MASKS)
def test_attention_matches_float64(saved, ring_degree, mask):
    out = torch.cat([rank[ring_degree][mask] for rank in saved], dim=2)
    check(parallel_rank.attention_inputs(mask), out)


def test_every_step_reaches_the_launch(saved, ring_degree):
    for rank in saved:
        assert rank[ring_degree]["launches"] == ring_degree * len(parallel_rank.MASKS)


def test_an_ambiguous_mask_and_training_are_refused(saved, ring_degree):
    mask, backward = saved[0][ring_degree]["refusals"]
    assert "attn_mask [1, 1, 8, 8] must cover the whole sequence" in mask
    assert "no backward pass" in backward


def test_sparse_wan_gives_one_rank_s_result_under_ulysses_and_refuses_a_ring(saved):
    alone, calls = parallel_rank.sparse_wan()
    assert calls == 1
    for rank in saved:
        out, calls = rank[1]["sparse"]
        assert calls == 1 and relative_l2(out, alone.double()) <= 1e-4
        assert "cannot go with ring attention" in rank[RANKS]["sparse"]
