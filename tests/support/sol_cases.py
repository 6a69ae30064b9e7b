"""Small calls of Sol-Attn, which the GPU and the interpreter both run, and how they are judged."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tests.support import eight_bit_cases, eight_bit_checks, sol_oracle
from tests.support.cases.case import BF16_128, FP16_128, Draw, cases
from tests.support.oracle import Expected, Inputs, assert_lse_close, assert_rows_close

BLOCK = 64
# In standard deviations. A mean of K that lies between two numbers of its type may go to either.
_THRESHOLD_WIDTH = 0.005


@dataclass(frozen=True)
class SolCall:
    inputs: Inputs
    tau: float = 1.0
    sinks: range = range(0)

    @property
    def settings(self) -> tuple[float, int, int, bool]:
        """As `_C.forward` takes them."""
        return self.tau, self.sinks.start, self.sinks.stop, True

    def expected(self, routing: Tensor) -> Expected:
        """With the routing that a kernel chose, which must be the oracle's but at the threshold."""
        query, key, value, mask = self.inputs.op_arguments()[:4]
        options = {"scale": self.inputs.scale, "keys": None if mask is None else mask[..., 0, :]}
        kept, margin = sol_oracle.routing(query, key, tau=self.tau, sinks=self.sinks, **options)
        wrong = (routing != kept) & (margin.abs() > _THRESHOLD_WIDTH)
        assert not wrong.any(), f"the blocks {wrong.nonzero()[:5].tolist()} are routed wrongly"
        return Expected(*sol_oracle.attention(query, key, value, routing, **options))

    def check(self, precision: str, out: Tensor, lse: Tensor, routing: Tensor) -> None:
        expected = self.expected(routing)
        if precision == "8bit":
            eight_bit_checks.check_against(expected, out, lse)
        else:
            assert_rows_close(out, expected.out)
            assert_lse_close(lse, expected.lse)


def clustered(draw: Draw, length: int, batch: int = 1, heads: tuple[int, int] = (1, 1)) -> Inputs:
    """Each block of q and k has a mean of its own, so that the routing and the tail both count."""
    inputs = eight_bit_cases.structured(draw, length, length, batch, (*heads, heads[1]))
    blocks = draw.arange(length) // BLOCK
    query, key = (
        each * 0.6 + 0.6 * draw.normal(*each.shape[:2], length // BLOCK + 1, 128)[:, :, blocks]
        for each in (inputs.query, inputs.key)
    )
    return replace(inputs, query=query, key=key)


def _plain(draw, length, tau=1.0, sinks=range(0), scale=None, **sizes):
    return SolCall(replace(clustered(draw, length, **sizes), scale=scale), tau, sinks)


def _padded(draw):
    """Samples lose their last keys, whole blocks and single keys, or everything. Those are huge."""
    inputs, keys = clustered(draw, 700, batch=3), draw.arange(700)
    holes = ((keys < 130) | (keys >= 330)) & draw.coin(700, heads=0.7)
    kept = torch.stack([keys < 600, holes, keys < 0])[:, None, None]
    key = inputs.key.masked_fill(~kept.mT, math.nan)
    value = inputs.value.masked_fill(~kept.mT, 1000)
    return SolCall(Inputs(inputs.query, key, value, kept), sinks=range(560, 700))


def _keys_of_each_head(draw):
    inputs = clustered(draw, 500, heads=(2, 2))
    return SolCall(replace(inputs, attn_mask=draw.coin(1, 2, 1, 500, heads=0.3)))


def _offset_keys(draw):
    """A dead block's zeros would be far from the other means."""
    inputs, keys = clustered(draw, 600), draw.arange(600)
    kept = (keys // BLOCK != 4).view(1, 1, 1, -1)
    return SolCall(replace(inputs, key=inputs.key + 4 * draw.normal(128), attn_mask=kept))


def _cases(name, make, **parameters):
    return cases(f"sol_{name}", make, variants=(BF16_128, FP16_128), **parameters)


CASES = [
    *_cases("ragged", _plain, length=20 * BLOCK + 5, heads=(2, 2)),
    *_cases("sinks", _plain, length=11 * BLOCK, tau=0.3, sinks=range(200, 260)),
    *_cases("grouped", _plain, length=450, batch=2, heads=(4, 2), scale=0.05),
    *_cases("one_block", _plain, length=40),
    *_cases("padded", _padded),
    *_cases("keys_of_each_head", _keys_of_each_head),
    *_cases("offset_keys", _offset_keys),
    # Its tail has two tiles.
    *_cases("long", _plain, length=130 * BLOCK + 1, tau=2.5),
]
NEGATIVE_SCALE = _cases("negative_scale", _plain, length=600, scale=-0.1)
