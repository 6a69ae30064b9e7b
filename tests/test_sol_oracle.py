"""The oracle of Sol-Attn gives the answers that can be worked out by other means."""

import math

import torch
from torch.testing import assert_close

from tests.support.oracle import Inputs, oracle
from tests.support.sol_oracle import BLOCK, attention, routing

LENGTH = 5 * BLOCK + 9
BLOCK_OF = torch.arange(LENGTH) // BLOCK
NEIGHBOURS = (torch.arange(6)[:, None] - torch.arange(6)).abs() <= 1


def draw():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(2, heads, LENGTH, 4, generator=generator, dtype=torch.float64)
        for heads in (4, 2, 2)
    ]


def by_block(*rows, dtype=torch.float64):
    """One head, in which all the tokens of a block are the same."""
    return torch.tensor(rows, dtype=dtype)[None, None, BLOCK_OF]


def test_keeping_everything_is_dense_attention():
    q, k, v = draw()
    kept = torch.ones(2, 4, 6, 6, dtype=torch.bool)
    dense = oracle(Inputs(q, k, v, scale=0.3, enable_gqa=True))
    assert_close(attention(q, k, v, kept, scale=0.3), tuple(dense))


def test_the_tail_is_exact_for_blocks_of_identical_keys():
    q, k, v = draw()
    k = k[:, :, BLOCK_OF]
    keys = q[..., 0] > -0.5  # another mask for each query head
    dense = oracle(Inputs(q, k, v, keys[:, :, None], enable_gqa=True))
    assert_close(attention(q, k, v, NEIGHBOURS.expand(2, 4, 6, 6), keys=keys), tuple(dense))


def test_the_threshold_of_a_worked_example():
    # Over the six blocks, the channels have means 1 and 2, and variances 5 and 20. So the scores
    # are 0 or 15, their mean is 2.5, and sigma^2 = (9 * 5 + 1 * 20) / 4.
    q = by_block(*[[3.0, 1.0]] * 6)
    k = by_block(*[[0.0, 0.0]] * 5, [6.0, 12.0])
    kept, margin = routing(q, k, scale=0.5, tau=1.5)
    expected = (torch.tensor([0.0] * 5 + [15.0]).double() - 2.5) / math.sqrt(65 / 4) - 1.5
    assert_close(margin[0, 0], expected.where(~NEIGHBOURS, math.inf))
    assert torch.equal(kept[0, 0], NEIGHBOURS | (torch.arange(6) == 5))


def test_the_floor_of_the_variance_is_in_base_2_units():
    # In those units the scores are -1e-3 and 1e-3, so their variance equals the floor.
    k = by_block(*[[-1e-3], [1e-3]] * 3)
    _, margin = routing(torch.ones_like(k), k, scale=math.log(2), tau=0.0)
    assert_close(margin[0, 0, 0, 3].item(), math.sqrt(0.5))


def test_the_means_of_keys_are_rounded_to_their_dtype():
    k = by_block(*[[1.0]] * 6, dtype=torch.bfloat16)
    k[:, :, 3 * BLOCK] = 1.125  # too little to move a mean in bf16
    q = torch.ones_like(k)
    kept, _ = routing(q, k, tau=0.0)
    assert torch.equal(kept[0, 0], NEIGHBOURS)  # and a score at the threshold is dropped
    assert_close(attention(q, k, k, kept)[1][0, 0, 0].item(), 1 + math.log(LENGTH))


def test_masked_keys_change_nothing_whatever_they_hold():
    q, k, v = draw()
    keys = (torch.arange(LENGTH) % 3 > 0) & (BLOCK_OF != 5)
    bad_k, bad_v = (each.where(keys[:, None], math.nan) for each in (k, v))
    kept, margin = routing(q, bad_k, keys=keys)
    assert (margin[..., 5] == -math.inf).all() and not kept[..., 5].any()
    result = attention(q, bad_k, bad_v, kept, keys=keys)
    assert_close(result, attention(q, k, v, kept, keys=keys))

    # Filling the gaps with the mean of the live keys, and cutting off the dead block, routes alike.
    for j in range(5):
        k[:, :, ~keys & (j == BLOCK_OF)] = k[:, :, keys & (j == BLOCK_OF)].mean(2, keepdim=True)
    assert_close(margin[..., :5, :5], routing(q[:, :, :-9], k[:, :, :-9])[1])


def test_a_row_with_no_live_key_gives_zeros():
    q, k, v = draw()
    keys = torch.tensor([False, True])[:, None, None]
    kept, _ = routing(q, k, sinks=range(9), keys=keys)
    out, lse = attention(q, k, v, kept, keys=keys)
    assert not kept[0].any() and not out[0].any() and (lse[0] == -math.inf).all()
    assert lse[1].isfinite().all()


def test_sinks_keep_the_rows_and_columns_that_they_touch():
    q, k, _ = draw()
    _, plain = routing(q, k)
    for sinks, blocks in (range(63, 65), [0, 1]), (range(128, 192), [2]), (range(70, 70), []):
        expected = plain.clone()
        expected[..., blocks, :] = expected[..., blocks] = math.inf
        assert torch.equal(routing(q, k, sinks=sinks)[1], expected)
