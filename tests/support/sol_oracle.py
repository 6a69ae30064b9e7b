"""Sol-Attn in float64, from its formulas: the `diag` threshold and the row tail.

It shares nothing with the package. Routing and attention are apart, as rounding can flip a block
at the threshold: compare masks where the margin is not small, and outputs under one mask.

The one rounding is that of the keys' block means to the keys' dtype. NVIDIA's kernel routes by the
rounded means and puts them in the tail, so they are part of the function.

`q` is [B, Hq, L, D], and `k` and `v` are [B, Hk, L, D]. `keys` is a bool mask that broadcasts to
[B, Hq, L]. A key that it masks is never read, but its query counts like any other.
"""

import math
from itertools import product

import torch
from torch import Tensor

BLOCK = 64
# NVIDIA adds 1e-6 to the variance of scores in base-2 units. Ours are in natural units.
_VARIANCE_FLOOR = 1e-6 * math.log(2) ** 2


def routing(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    sinks: range | None = None,
    keys: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Which key blocks each query block keeps, and by what margin, both [B, Hq, N, N].

    The margin is the score's height above the threshold, in standard deviations. It is +inf where a
    fixed rule keeps the block, and -inf where the block has no live key, whatever the rules say.
    """
    batch, heads, length, width = q.shape
    scale = width**-0.5 if scale is None else scale
    tokens = torch.arange(length, device=q.device)
    blocks = torch.arange(math.ceil(length / BLOCK), device=q.device)
    is_sink = torch.zeros_like(blocks, dtype=torch.bool)
    is_sink[[token // BLOCK for token in sinks or () if 0 <= token < length]] = True
    fixed = ((blocks[:, None] - blocks).abs() <= 1) | is_sink | is_sink[:, None]

    margin = q.new_full((batch, heads, *fixed.shape), -math.inf, dtype=torch.float64)
    for b, h, kv_head, live in _heads(q, k, keys):
        _, _, q_means = _pool(q[b, h], tokens)
        js, _, k_means = _pool(k[b, kv_head], live)
        k_means = k_means.to(k.dtype).double()
        scores = scale * q_means @ k_means.T
        # Every block with a live key weighs the same, and the variance is the population's.
        k_variance = (k_means - k_means.mean(0)).square().mean(0)
        sigma = (scale**2 * q_means.square() @ k_variance + _VARIANCE_FLOOR).sqrt()[:, None]
        threshold = scores.mean(1, keepdim=True) + tau * sigma
        margin[b, h][:, js] = ((scores - threshold) / sigma).masked_fill(fixed[:, js], math.inf)
    return margin > 0, margin


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: Tensor,
    *,
    scale: float | None = None,
    keys: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the natural-log LSE. A row with no live key gives zeros and -inf.

    One softmax covers the live keys of the kept blocks and, for each dropped block, its mean key
    and mean value, counted once for each of its live keys.
    """
    scale = q.size(-1) ** -0.5 if scale is None else scale
    out = q.new_zeros((*q.shape[:-1], v.size(-1)), dtype=torch.float64)
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float64)
    for b, h, kv_head, live in _heads(q, k, keys):
        key, value = k[b, kv_head].double(), v[b, kv_head].double()
        js, counts, k_means = _pool(key, live)
        k_means = k_means.to(k.dtype).double()
        _, _, v_means = _pool(value, live)
        for i, keeps in enumerate(kept[b, h]):
            rows = slice(i * BLOCK, (i + 1) * BLOCK)
            query = scale * q[b, h, rows].double()
            exact, dropped = live[keeps[live // BLOCK]], ~keeps[js]
            tail = query @ k_means[dropped].T + counts[dropped].log()
            logits = torch.cat([query @ key[exact].T, tail], dim=1)
            out[b, h, rows] = logits.softmax(1) @ torch.cat([value[exact], v_means[dropped]])
            lse[b, h, rows] = logits.logsumexp(1)
    return out, lse


def _heads(q: Tensor, k: Tensor, keys: Tensor | None):
    """Each batch and query head that has a live key, its head of keys, and the live positions."""
    batch, heads, length, _ = q.shape
    assert k.size(2) == length and heads % k.size(1) == 0, f"q is {q.shape}, k is {k.shape}"
    if keys is None:
        keys = q.new_ones(length, dtype=torch.bool)
    for b, h in product(range(batch), range(heads)):
        live = keys.expand(batch, heads, length)[b, h].nonzero()[:, 0]
        if len(live):
            yield b, h, h // (heads // k.size(1)), live


def _pool(x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The blocks that hold any of these rows of `x`, how many each holds, and their means."""
    blocks, counts = (positions // BLOCK).unique_consecutive(return_counts=True)
    groups = x[positions].double().split(counts.tolist())
    return blocks, counts.double(), torch.stack([each.sum(0) / len(each) for each in groups])
