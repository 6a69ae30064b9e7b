"""What an 8-bit kernel must do, on a GPU and in the interpreter alike.

`run` is a function that takes `Inputs` to (out, lse).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tests.support.gpu import assert_same_bits
from tests.support.oracle import Expected, Inputs, oracle, row_errors
from tests.support.sage_model import sage_model

Results = tuple[Tensor, Tensor]
Run = Callable[[Inputs], Results]

# For the inputs of eight_bit_cases.py.
ROW_TOLERANCE = 0.04
TYPICAL_ROW_TOLERANCE = 0.015  # for the root mean square
LSE_TOLERANCE = 0.1

LIMIT_OVER_SAGE = 1.2
LOWEST_LIMIT = 0.6  # in per cent
# In per cent: SageAttention 2 (d1a57a5) on an H200, with this many keys.
RECORDED_SAGE_ERRORS = {"normal": 3.9, "q x 3": 3.9, "v + 1": 0.25, "tail": 1.5}
RECORDED_LENGTH = 75_776


def _assert_rows_close(out: Tensor, expected: Tensor) -> Tensor:
    """Returns their errors."""
    errors = row_errors(out, expected)
    assert errors.max() <= ROW_TOLERANCE, f"a row is wrong by {errors.max():.3g}"
    return errors


def check_result(inputs: Inputs, out: Tensor, lse: Tensor) -> None:
    """The results may be those of several copies of the call. A row of zeros must be exact."""
    check_against(oracle(inputs), out, lse)


def check_against(expected: Expected, out: Tensor, lse: Tensor) -> None:
    out, lse = out.reshape(-1, *expected.out.shape), lse.reshape(-1, *expected.lse.shape)
    typical = _assert_rows_close(out, expected.out.expand_as(out)).square().mean().sqrt()
    assert typical <= TYPICAL_ROW_TOLERANCE, f"a typical row is wrong by {typical:.3g}"
    torch.testing.assert_close(
        lse.double(), expected.lse.expand_as(lse), rtol=0, atol=LSE_TOLERANCE
    )


def error_in_per_cent(out: Tensor, expected: Tensor) -> float:
    """The relative L2 error, as a mean over the heads."""
    errors = (out.double() - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))
    return 100 * errors.mean().item()


def limit_beside_sage(sage_error: float) -> float:
    """Both are in per cent."""
    return max(LIMIT_OVER_SAGE * sage_error, LOWEST_LIMIT)


def error_limit(kind: str, inputs: Inputs, expected: Tensor) -> float:
    """In per cent, for a kind of eight_bit_inputs.py. Where Sage has no figure, its model's."""
    if inputs.key.size(2) == RECORDED_LENGTH and kind in RECORDED_SAGE_ERRORS:
        sage_error = RECORDED_SAGE_ERRORS[kind]
    else:
        sage_error = error_in_per_cent(sage_model(inputs).to(inputs.query.dtype), expected)
    return limit_beside_sage(sage_error)


def error_beside_another_clip(run: Run, clips: Inputs, offset: float) -> tuple[float, float]:
    """The first half's error and its limit, under a block mask, if the other's values have a mean.

    Sage takes no mask, so it is given that clip alone.
    """
    (q_len, kv_len), value = (each.size(2) // 2 for each in (clips.query, clips.key)), clips.value
    value = torch.cat([value[:, :, :kv_len], value[:, :, kv_len:] + offset], dim=2)
    kept = torch.eye(2, dtype=torch.bool, device=value.device)
    out, _ = run(replace(clips, value=value, block_mask=kept, block_size=(q_len, kv_len)))
    first = Inputs(clips.query[:, :, :128], clips.key[:, :, :kv_len], value[:, :, :kv_len])
    expected = oracle(first).out
    return error_in_per_cent(out[:, :, :128], expected), error_limit("clip", first, expected)


def check_that_huge_keys_spoil_no_other_block(run: Run, inputs: Inputs, size: float) -> None:
    """The first 64 rows keep every block but the second, which only the other rows see.

    Its keys come in opposite pairs, and so leave the mean of K as it is.
    """
    key = inputs.key.clone()
    key[:, :, 64:128] = size * torch.cat([key[:, :, :32], -key[:, :, :32]], dim=2)
    kept = key.new_ones(2, math.ceil(key.size(2) / 64), dtype=torch.bool)
    kept[0, 1] = False
    inputs = replace(inputs, key=key, block_mask=kept, block_size=(64, 64))
    _assert_rows_close(run(inputs)[0][:, :, :64], oracle(inputs).out[:, :, :64])


def _garbage(like: Tensor) -> Tensor:
    """Rows of NaN, of either infinity, of the largest number, and of an ordinary one."""
    kinds = like.new_tensor([math.nan, math.inf, -math.inf, torch.finfo(like.dtype).max, 30])
    return kinds[torch.arange(like.size(2), device=like.device) % len(kinds), None]


def _used_keys(inputs: Inputs, heads: int) -> Tensor:
    """Whether some query sees a key, as [B, heads, Lk, 1]."""
    batch, q_heads, _, _ = inputs.query.shape
    kv_len = inputs.key.size(2)
    used = inputs.key.new_ones(batch, q_heads, 1, kv_len, dtype=torch.bool)
    if inputs.attn_mask is not None:
        used &= inputs.attn_mask
    if inputs.block_mask is not None:
        columns = inputs.block_mask.any(-2, keepdim=True)
        used &= columns.repeat_interleave(inputs.block_size[1], dim=-1)[..., :kv_len]
    return used.unflatten(1, (heads, -1)).any(2).mT


def check_that_unused_keys_change_nothing(run: Run, inputs: Inputs) -> None:
    key, value = (
        each.where(_used_keys(inputs, each.size(1)), _garbage(each))
        for each in (inputs.key, inputs.value)
    )
    assert key.isnan().any() and value.isnan().any()
    assert_same_bits(run(replace(inputs, key=key, value=value)), run(inputs))


def check_that_rows_of_padding_change_nothing(run: Run, inputs: Inputs) -> None:
    """Every third query holds garbage, so each of the others shares a warp with some."""
    is_real = torch.arange(inputs.query.size(2), device=inputs.query.device) % 3 != 0
    padded = replace(inputs, query=inputs.query.where(is_real[:, None], _garbage(inputs.query)))
    for actual, expected in zip(run(padded), run(inputs), strict=True):
        assert_same_bits(actual[:, :, is_real], expected[:, :, is_real])


def check_that_it_reaches_the_output(run: Run, inputs: Inputs, planted: float) -> None:
    """Plants a NaN or an infinity in q, k and v of the first three heads, and none in the fourth.

    The call must have no mask on its fifth key.
    """
    tensors = [each.clone() for each in (inputs.query, inputs.key, inputs.value)]
    for head, tensor in enumerate(tensors):
        tensor[0, head, 4, 77] = planted
    query, key, value = tensors
    out, lse = run(replace(inputs, query=query, key=key, value=value))

    # It spoils a row, a head, and a channel of every row.
    spoilt = torch.zeros_like(out, dtype=torch.bool)
    spoilt[0, 0, 4] = spoilt[0, 1] = spoilt[0, 2, :, 77] = True
    assert torch.equal(out.isnan(), spoilt)
    assert torch.equal(lse.isnan(), spoilt.all(-1))
    clean, _ = run(inputs)
    assert_same_bits(out[~spoilt], clean[~spoilt])


def check_that_it_stays_in_its_blocks(run: Run, inputs: Inputs) -> None:
    """What is not finite gets into no mean or scale of its head. The blocks must be whole tiles."""

    def with_planted(planted: float) -> Inputs:
        key, value = inputs.key.clone(), inputs.value.clone()
        key[:, 0, 4, 77] = value[:, -1, 2 * inputs.block_size[1] + 4, 77] = planted
        return replace(inputs, key=key, value=value)

    expected = oracle(with_planted(math.nan)).out
    assert expected.isnan().any()
    for planted in (math.nan, math.inf):
        _assert_rows_close(run(with_planted(planted))[0], expected)


def check_that_constant_channels_are_exact(run: Run, inputs: Inputs) -> None:
    """Zero is one of the constants. Every row must have keys."""
    value = inputs.value.clone()
    constants = value.new_tensor([0, 1, -0.3, 1000, 1e-3])
    value[..., : len(constants)] = constants
    out, _ = run(replace(inputs, value=value))
    assert (out[..., : len(constants)] == constants).all()


def check_that_large_means_cost_no_precision(run: Run, inputs: Inputs) -> None:
    """For fp16, which has the bits for both the mean and the rest."""
    mean = 40
    inputs = replace(inputs, key=inputs.key + mean, value=inputs.value + mean)
    _assert_rows_close(run(inputs)[0] - mean, oracle(inputs).out - mean)


def check_that_opposite_values_cancel(run: Run, inputs: Inputs) -> None:
    """Rounding is symmetric about zero, and would not be if a tiny mean were taken out of V.

    The bias of shifted values does not average out, and so shows in normal inputs only at tens of
    thousands of keys. Here every key has the same weight, and each but the last has its opposite.
    """
    keys = inputs.key.size(2) // 2
    half = inputs.value[:, :, :keys] - inputs.value[:, :, keys : 2 * keys]
    value = torch.cat([half, -half, half[:, :, :1]], dim=2)
    key = inputs.key.new_zeros(*inputs.key.shape[:2], *value.shape[2:])
    inputs = replace(inputs, key=key, value=value)
    _assert_rows_close(run(inputs)[0], oracle(inputs).out)


def check_that_one_sign_is_not_enough_to_centre(run: Run, inputs: Inputs) -> None:
    """Every value has its channel's sign, but those that the rows see lie far from its mean."""
    seen = inputs.key.size(2) // 2
    query, key, value = inputs.query.clone(), inputs.key.clone(), inputs.value.abs() + 0.5
    query[..., 0], key[:, :, :seen, 0], key[:, :, seen:, 0] = 16, 6, -6
    value[:, :, seen:] += 1000
    value[..., ::2] *= -1
    inputs = Inputs(query, key, value)
    _assert_rows_close(run(inputs)[0], oracle(inputs).out)
