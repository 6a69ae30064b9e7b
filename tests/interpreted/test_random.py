"""Seeded random shapes, masks, offsets, score ranges, SM counts and schedules against float64."""

import random
from dataclasses import replace

import pytest
import torch

from tests.interpreted import eight_bit
from tests.interpreted.checks import check_schedules, seed_of
from tests.interpreted.kernels import ALTERNATIVES, aimed_at
from tests.interpreted.sampling import run
from tests.support import eight_bit_cases, eight_bit_checks
from tests.support.cases import VARIANTS, Draw
from tests.support.cases.drawn import (
    add_block_mask,
    add_finite_padding,
    add_steps,
    cut_into_sequences,
    widen_scores,
)
from tests.support.cases.masks import FORMS, encode
from tests.support.cases.shapes import grouped
from tests.support.interpreter import ARCHITECTURES

_SM_COUNTS = (1, 2, 3, 4, 7, 132, 148)


def random_length(choices, most):
    near_a_tile_edge = 64 * choices.randint(1, most // 64) + choices.randint(-1, 1)
    return choices.choice([choices.randint(1, most), near_a_tile_edge])


def random_inputs(choices, draw):
    heads = choices.choice([1, 2, 3, 4])
    divisors = [count for count in range(1, heads + 1) if heads % count == 0]
    return grouped(
        draw,
        heads,
        choices.choice(divisors),
        choices.choice(divisors),
        q_len=random_length(choices, 600),
        kv_len=random_length(choices, choices.choice([600, 2400])),
        batch=choices.randint(1, 2),
        is_causal=choices.random() < 0.3,
        scale=choices.choice([None, choices.uniform(-1, 1)]),
        lower_right=choices.random() < 0.5,
    )


def random_mask(choices, draw, inputs):
    """Blocks that are empty, full or speckled, in any shape that broadcasts and any order."""
    full_shape = (*inputs.query.shape[:3], inputs.key.size(2))
    shape = [choices.choice([size, size, 1]) for size in full_shape]
    block = choices.choice([16, 100, 128, 256, 512])
    rows, keys = (draw.arange(size) // block for size in shape[2:])
    blocks = (*shape[:2], *(size // block + 1 for size in shape[2:]))
    kept, speckled = (
        draw.coin(*blocks, heads=share)[:, :, rows.unsqueeze(-1), keys] for share in (0.6, 0.3)
    )
    mask = encode(kept ^ (speckled & draw.coin(*shape)), choices.choice(FORMS), draw.dtype)
    if mask.is_floating_point() and choices.random() < 0.5:
        mask += draw.normal(*shape, dtype=mask.dtype) * speckled
    order = choices.choice([range(4), choices.sample(range(4), 4)])
    return torch.empty_permuted(shape, tuple(order), dtype=mask.dtype).copy_(mask)


def check_on_a_random_gpu(choices, inputs, **options):
    check_schedules(
        inputs,
        sm_count=choices.choice(_SM_COUNTS),
        schedules=["random"],
        late_clusters=choices.randint(0, 1),
        **options,
    )


# Of six. Hopper's kernels get more of them on a GPU, and sm_103a differs only in its softmax.
_SAMPLED_EXAMPLES = {90: 1, 100: 3, 103: 1}


@pytest.mark.parametrize(
    ("example", "arch"),
    [
        run(n, arch, is_sampled=n < _SAMPLED_EXAMPLES[arch])
        for n in range(6)
        for arch in ARCHITECTURES
    ],
)
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("kind", ["unmasked", "masked", "blocks", "packed"])
def test_random(kind, example, variant, arch):
    seed = seed_of(kind, example, str(variant), arch)
    choices, draw = random.Random(seed), Draw(variant, "cpu", seed)
    inputs = random_inputs(choices, draw)
    if kind == "masked" or (kind == "blocks" and choices.random() < 0.3):
        inputs = replace(inputs, attn_mask=random_mask(choices, draw, inputs))
    if kind == "blocks":
        inputs = add_block_mask(choices, draw, inputs)
    if kind == "packed":
        inputs = cut_into_sequences(choices, draw, inputs)
    check_on_a_random_gpu(choices, inputs, arch=arch, seed=seed)


def strained_inputs(strain, choices, draw):
    inputs = random_inputs(choices, draw)
    if strain == "padding":
        inputs = add_finite_padding(choices, draw, inputs)
    else:
        inputs = {"steps": add_steps, "wide": widen_scores}[strain](choices, draw, inputs)
        if choices.random() < 0.3:
            inputs = replace(inputs, attn_mask=random_mask(choices, draw, inputs))
    if choices.random() < 0.2:
        return add_block_mask(choices, draw, inputs)
    if inputs.attn_mask is None and choices.random() < 0.2:
        return cut_into_sequences(choices, draw, inputs)
    return inputs


@pytest.mark.parametrize(
    ("example", "arch"),
    [run(n, arch, is_sampled=n < 1) for n in range(6) for arch in ARCHITECTURES],
)
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("strain", ["steps", "wide", "padding"])
def test_random_ranges(strain, example, variant, arch):
    """These reach second tries in both types, and the tiles of padding that may be left out."""
    seed = seed_of(strain, example, str(variant), arch)
    choices, draw = random.Random(seed), Draw(variant, "cpu", seed)
    check_on_a_random_gpu(choices, strained_inputs(strain, choices, draw), arch=arch, seed=seed)


@pytest.mark.parametrize("kernel", [run(each, is_sampled=each.is_sampled) for each in ALTERNATIVES])
@pytest.mark.parametrize("example", [run(n, is_sampled=n < 1) for n in range(4)])
def test_random_on_an_alternative(example, kernel):
    seed = seed_of(example, str(kernel))
    choices, draw = random.Random(seed), Draw(kernel.variant, "cpu", seed)
    inputs = random_inputs(choices, draw)
    if "pairs" in kernel.tuning:
        inputs = replace(inputs, is_causal=False)
    elif choices.random() < 0.3:
        inputs = cut_into_sequences(choices, draw, inputs)
    check_on_a_random_gpu(choices, aimed_at(kernel, inputs), seed=seed, **kernel.options)


def random_eight_bit_inputs(choices, draw):
    heads = choices.choice([(1, 1, 1), (3, 3, 3), (2, 1, 1), (4, 2, 1), (2, 1, 2)])
    batch, q_len = choices.randint(1, 2), random_length(choices, 600)
    kv_len = random_length(choices, choices.choice([600, 2400]))
    inputs = eight_bit_cases.structured(draw, q_len, kv_len, batch, heads)
    if choices.random() < 0.5:
        mask_heads = 1 if inputs.enable_gqa else choices.choice([1, heads[0]])
        run_length = choices.choice([1, 50, 128, 300])
        runs = draw.coin(choices.choice([1, batch]), mask_heads, 1, kv_len, heads=0.7)
        inputs = replace(inputs, attn_mask=runs[..., draw.arange(kv_len) // run_length])
    return add_block_mask(choices, draw, inputs) if choices.random() < 0.5 else inputs


@eight_bit.each_architecture
@pytest.mark.parametrize("variant", eight_bit_cases.VARIANTS, ids=str)
@pytest.mark.parametrize("example", [run(n, is_sampled=n < 3) for n in range(12)])
def test_random_in_eight_bits(example, variant, arch):
    seed = seed_of("8bit", example, str(variant), arch)
    choices, draw = random.Random(seed), Draw(variant, "cpu", seed)
    inputs = random_eight_bit_inputs(choices, draw)
    result = eight_bit.run(
        inputs,
        arch,
        sm_count=choices.choice(_SM_COUNTS),
        schedule="random",
        seed=seed,
        late_clusters=choices.randint(0, 1),
    )
    eight_bit_checks.check_result(inputs, *result)
