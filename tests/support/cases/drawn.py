"""Random block masks, offsets, padding and score ranges, which seeded tests add to their inputs.

`choices` is a `random.Random`.
"""

import math
from dataclasses import replace

import torch

from tests.support.cases.masks import encode
from tests.support.cases.packed import offsets_tensor

_BLOCK_SIDES = (64, 128, 128, 128, 192, 256, 256, 384)
# In bits: around the ends of P's range in fp16 and in bf16, and far beyond both.
_STEP_HEIGHTS = ((6, 24), (80, 135), (135, 1000))


def add_block_mask(choices, draw, inputs):
    """In any shape that broadcasts and any order, with rows of very unequal density."""
    size = choices.choice(_BLOCK_SIDES), choices.choice(_BLOCK_SIDES)
    lengths = inputs.query.size(2), inputs.key.size(2)
    blocks = (math.ceil(length / side) for length, side in zip(lengths, size, strict=True))
    shape = [choices.choice([n, n, n, 1]) for n in (*inputs.query.shape[:2], *blocks)]
    kept = draw.coin(*shape, heads=choices.choice([0.1, 0.5, 0.9]))
    kept |= draw.coin(*shape[:3], 1, heads=0.15)
    order = tuple(choices.sample(range(4), 4))
    mask = torch.empty_permuted(shape, order, dtype=torch.bool, device=draw.device).copy_(kept)
    return replace(inputs, block_mask=mask, block_size=size)


def cut_into_sequences(choices, draw, inputs):
    """Cuts the first sample. One time in four, rows are left over and offsets are unused."""
    count = choices.choice([1, 2, 3, 5, 9, 40])
    are_all_used = choices.random() < 0.75

    def offsets(total):
        if not are_all_used:
            used = sorted(choices.randint(0, total) for _ in range(choices.randint(0, count + 1)))
            return used + [choices.choice([0, -1])] * (count + 1 - len(used))
        places = [choices.randint(0, total) for _ in range(count)]  # some twice: empty sequences
        places += range(0, total, 128)
        return [0, *sorted(choices.choices(places, k=count - 1)), total]

    return replace(
        inputs,
        query=inputs.query[:1],
        key=inputs.key[:1],
        value=inputs.value[:1],
        lower_right=inputs.is_causal,
        cu_seq_q=offsets_tensor(draw, offsets(inputs.query.size(2))),
        cu_seq_k=offsets_tensor(draw, offsets(inputs.key.size(2))),
    )


def add_steps(choices, draw, inputs):
    """Runs of keys score far above or below the rest in some rows, as sinks, jumps and drops do."""
    query, key = inputs.query / 8, inputs.key.clone()
    query[..., :3] = key[..., :3] = 0
    kv_len = key.size(2)
    for feature in range(3):
        first = choices.choice([0, choices.randrange(kv_len), kv_len - 1])
        key[:, :, first : first + choices.choice([1, 4, 100, 300]), feature] = 1
        height = choices.uniform(*choices.choice(_STEP_HEIGHTS)) * choices.choice([1, 1, -1])
        rows = draw.coin(*query.shape[:3], heads=choices.choice([0.01, 0.5, 1]))
        query[..., feature] = height * rows
    return replace(inputs, query=query, key=key, scale=math.log(2))


def widen_scores(choices, draw, inputs):
    """Each row gets its own spread, so flat rows share a warp with those that one key wins."""
    widest = choices.choice([3, 12, 30])
    spreads = 1 + (widest - 1) * draw.normal(*inputs.query.shape[:3], 1).abs().clamp(max=1)
    return replace(inputs, query=inputs.query * spreads, scale=None)


def add_finite_padding(choices, draw, inputs):
    """Each sample keeps a span of keys. A row with nothing but padding must average it."""
    batch, _, q_len, _ = inputs.query.shape
    kv_len = inputs.key.size(2)
    keys = draw.arange(kv_len)

    def span():
        first = choices.choice([0, choices.randrange(kv_len)])
        return (keys >= first) & (keys < first + choices.randint(0, kv_len // 2 + 1))

    kept = torch.stack([span() for _ in range(batch)])[:, None, None]
    if choices.random() < 0.6:
        kept = kept & draw.coin(q_len, 1, heads=choices.choice([0.5, 0.99]))
    if draw.dtype == torch.float16:  # beside -10000, fp32 rounds a score beyond fp16's tolerance
        form, fill = "fp32", "lowest"
    else:
        form, fill = choices.choice(["additive", "fp32"]), choices.choice([-10_000.0, "lowest"])
    return replace(inputs, attn_mask=encode(kept, form, draw.dtype, fill))
