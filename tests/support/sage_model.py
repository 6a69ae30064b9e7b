"""SageAttention 2's roundings in plain torch, which set the limits on the error of 8 bits.

Its error depends on the inputs and on their length, so the model gives a limit where no figure has
been recorded. It has Sage's quantisation, and exact sums, and so errs if anything on the low side.
"""

import torch
from torch import Tensor

from tests.support.oracle import Inputs

_TILE = 128
_LARGEST_E4M3 = 448.0


def sage_model(inputs: Inputs) -> Tensor:
    """For an unmasked call with a multiple of 16 rows, and of 128 keys."""
    query, key, value = (each.double() for each in (inputs.query, inputs.key, inputs.value))
    # What one thread holds shares a scale: two rows of Q, and two keys in every eight of a tile.
    query = _as_int8(query.unflatten(2, (-1, 2, 8)), shared=(3, 5)).flatten(2, 4)
    key = key - key.mean(2, keepdim=True)
    key = _as_int8(key.unflatten(2, (-1, 16, 4, 2)), shared=(3, 5, 6)).flatten(2, 5)
    largest = value.abs().amax(2, keepdim=True)
    value = _as_e4m3(value / largest) * largest

    scores = (query @ key.mT * query.size(-1) ** -0.5).unflatten(-1, (-1, _TILE))
    maxima = scores.amax(-1, keepdim=True).cummax(-2).values
    p, weights = (scores - maxima).exp(), (maxima - maxima[..., -1:, :]).exp()
    return (_as_e4m3(p) * weights).flatten(-2) @ value / (p * weights).sum((-2, -1))[..., None]


def _as_int8(values: Tensor, shared: tuple[int, ...]) -> Tensor:
    step = values.abs().amax(shared, keepdim=True) / 127
    return (values / step).round() * step


def _as_e4m3(values: Tensor) -> Tensor:
    """Of values between -1 and 1."""
    return (values * _LARGEST_E4M3).float().to(torch.float8_e4m3fn).double() / _LARGEST_E4M3
