"""Synthetic inputs that show what 8-bit attention gets wrong. Zero-mean noise alone hides much."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tests.support.oracle import Inputs

HEAD_DIM = 128
OUTLIER_CHANNELS = [5, 38, 71, 104]


def draw(
    kind: str,
    q_len: int,
    kv_len: int,
    *,
    batch: int = 1,
    heads: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Inputs:
    """One of `KINDS`, as [B, L, H, D] tensors viewed as [B, H, L, D].

    The values are drawn on the device, so a seed gives the CPU and a GPU different ones.
    """
    generator = torch.Generator(device).manual_seed(seed)
    sizes = [(batch, length, heads, HEAD_DIM) for length in (q_len, kv_len, kv_len)]
    normal = [torch.randn(size, generator=generator, device=device) for size in sizes]
    made = KINDS[kind](Inputs(*(tensor.transpose(1, 2) for tensor in normal)))
    return Inputs(made.query.to(dtype), made.key.to(dtype), made.value.to(dtype))


def _sharp_scores(normal: Inputs) -> Inputs:
    """A few keys hold most of a row's weight, and the largest score keeps changing."""
    return replace(normal, query=normal.query * 3)


def _shifted_values(normal: Inputs) -> Inputs:
    """The sum of PV grows with every key, which a short accumulator cannot follow."""
    return replace(normal, value=normal.value + 1)


def _tail(normal: Inputs, peaks: int) -> Inputs:
    """A few keys hold half the weight, and all the others the rest, which a narrow P loses.

    In the odd channels the peaks' values are about -1 and the tail's about 1, so that a loss shows.
    Each peak is in the middle of its stretch of keys, so that some of the tail comes after it in
    whichever direction a kernel walks.
    """
    query, key, value = normal.query.clone(), normal.key.clone(), normal.value + 1
    kv_len = key.size(2)
    if kv_len <= peaks:
        raise ValueError(f"{peaks} peaks leave no tail among {kv_len} keys")
    at_peaks = [(2 * peak + 1) * kv_len // (2 * peaks) for peak in range(peaks)]
    query_size, lead_nats = 3.0, math.log(kv_len / peaks)
    query[..., 0], key[..., 0] = query_size, 0.0
    key[:, :, at_peaks, 0] = lead_nats * math.sqrt(HEAD_DIM) / query_size
    value[:, :, at_peaks, 1::2] -= 2
    return Inputs(query, key, value)


def _key_outliers(normal: Inputs) -> Inputs:
    """A few channels would set the scale of all: by an offset, and by a spread around it."""
    key = normal.key.clone()
    key[..., OUTLIER_CHANNELS] = 8 * key[..., OUTLIER_CHANNELS] + 32
    return replace(normal, key=key)


def _value_outliers(normal: Inputs) -> Inputs:
    value = normal.value.clone()
    value[..., OUTLIER_CHANNELS] *= 30
    return replace(normal, value=value)


def _unseen_offset(normal: Inputs, offset: float) -> Inputs:
    """The last quarter of the keys is a cluster that no query weighs. Its values have a mean."""
    query, key, value = normal.query.clone(), normal.key.clone(), normal.value.clone()
    others = slice(key.size(2) * 3 // 4, None)
    query[..., 0] = key[..., 0] = 10
    key[:, :, others, 0] = -10
    value[:, :, others] += offset
    return Inputs(query, key, value)


# Each turns standard normal inputs into its own kind.
KINDS: dict[str, Callable[[Inputs], Inputs]] = {
    "normal": lambda normal: normal,
    "q x 3": _sharp_scores,
    "v + 1": _shifted_values,
    "tail": partial(_tail, peaks=64),
    "tail, 8 peaks": partial(_tail, peaks=8),
    "tail, 1 peak": partial(_tail, peaks=1),
    "outliers in k": _key_outliers,
    "outliers in v": _value_outliers,
    "unseen v + 10": partial(_unseen_offset, offset=10),
    "unseen v + 100": partial(_unseen_offset, offset=100),
}
