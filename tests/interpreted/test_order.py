"""The order in which the jobs of a masked call are dealt."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases.case import TILE
from tests.support.interpreter import plan_inputs, run_plan
from tests.support.oracle import Inputs

_KEY_TILES = 128
_WORKERS = 10
_LAST_WAVES = 3 * _WORKERS


def order_of(costs):
    """For a call with a job for each cost, which keeps that many key tiles."""
    query, key = (
        torch.zeros(1, heads, rows, 64, dtype=torch.bfloat16)
        for heads, rows in ((len(costs), 1), (1, _KEY_TILES * TILE))
    )
    kept = torch.arange(_KEY_TILES) < costs.view(-1, 1, 1)
    call = plan_inputs(Inputs(query, key, key, block_mask=kept), arch=90, sm_count=_WORKERS)
    index, order, _ = call.launches
    run_plan(replace(call, launches=[index, order]), arch=90)
    order_address = int.from_bytes(order.params[-8:], "little")
    return call.workspace[order_address - call.workspace.data_ptr() :].view(torch.int32).long()


# With the second count, a thread has more jobs than it remembers.
@pytest.mark.parametrize("count", [600, 17_000])
def test_ordinary_jobs_keep_their_order_between_the_long_and_the_short(count):
    generator = torch.Generator().manual_seed(0)
    costs = torch.randint(12, 20, (count,), generator=generator)  # in two octaves
    long, short = torch.tensor([7, count - 5]), torch.tensor([3, 200])
    costs[long], costs[short] = 128, 1
    order = order_of(costs)

    assert torch.equal(order.sort().values, torch.arange(count))
    assert torch.equal(order[:2], long)
    assert torch.equal(order[-2:], short)
    is_late = order[2:-2] >= count - _LAST_WAVES
    early, late = order[2:-2][~is_late], order[2:-2][is_late]
    assert not is_late[: len(early)].any()
    assert (early.diff() > 0).all()
    assert (costs[late].log2().floor().diff() <= 0).all()
