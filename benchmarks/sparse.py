"""Sparse calls, with their planning and preparation, beside the dense call.

Efficiency is the density times the dense call's time, over the call's own.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from b200_attn import masks
from benchmarks import baselines, harness
from benchmarks.shapes import Shape
from benchmarks.table import against_limit, against_target, print_table
from tests.support.gpu import extra_bytes
from tests.support.oracle import Inputs
from tests.support.video_inputs import top_k, video

LATENT = (18, 32, 56)
SHAPE = Shape("block-sparse", 1, 12, math.prod(LATENT), math.prod(LATENT))
CHUNKED = Shape("block-causal", 1, 12, 32_760, 32_760)
CHUNK = 4680
LARGE = Shape("large", 1, 40, 75_600, 75_600)
BLOCK = 128

DENSE = "dense"
LIMIT = 1.15  # on the time, over density x the dense time
CHUNKED_LIMIT = 0.68  # on the time, over the dense time
MEMORY_LIMIT_MIB = 256
# By heads, length and frame: the block size and density of each row, and its least efficiency.
TOP_K_ROWS = {
    (12, 32_768, (30, 52)): [
        ((64, 64), 0.125, 0.78),
        ((64, 128), 0.125, 0.78),
        ((128, 64), 0.125, 0.85),
        ((64, 64), 0.05, 0.72),
        ((64, 64), 0.25, 0.78),
    ],
    (6, 75_600, (45, 80)): [((64, 64), 0.125, 0.72)],
}
RANDOM_LISTS_TARGET = 0.64
KEY_MASK_LIMIT = 1.05  # on the time, over that with no such mask
EIGHT_BIT_TARGET = 1.25


def random_blocks(shape: Shape, density: float | Tensor, size: int = BLOCK) -> Tensor:
    """A mask for each head, with the diagonal. `density` broadcasts to [heads, rows, 1]."""
    count = math.ceil(shape.q_len / size)
    drawn = torch.rand(shape.heads, count, count, device="cuda") < density
    return drawn | torch.eye(count, dtype=torch.bool, device="cuda")


def patterns(dense: Inputs) -> dict[str, Inputs]:
    def sliding(tile: tuple[int, int, int], window: tuple[int, int, int]) -> Inputs:
        tiles = masks.sliding_tiles(LATENT, tile, window, device="cuda")
        return replace(dense, block_mask=tiles.block_mask, block_size=(math.prod(tile),) * 2)

    def drawn(density: float | Tensor) -> Inputs:
        return replace(dense, block_mask=random_blocks(SHAPE, density))

    by_head = torch.logspace(-2, 0, SHAPE.heads, device="cuda").view(-1, 1, 1)
    by_row = torch.full((SHAPE.q_len // BLOCK, 1), 0.05, device="cuda")
    by_row[-12:] = 1
    return {
        "tiles of 6x8x8, window 1x3x3": sliding((6, 8, 8), (1, 3, 3)),
        "tiles of 2x8x8, window 3x3x3": sliding((2, 8, 8), (3, 3, 3)),
        "tiles of 6x8x8, window 3x4x3": sliding((6, 8, 8), (3, 4, 3)),
        "random for each head": drawn(0.12),
        "heads from 1% up to 100%": drawn(by_head),
        "rows of 5%, the last 12 of 100%": drawn(by_row),
    }


def time_patterns(benchmark: harness.Benchmark) -> None:
    dense = SHAPE.inputs()
    inputs = patterns(dense)
    calls = {name: harness.checked(each) for name, each in {DENSE: dense, **inputs}.items()}
    times = benchmark.results["ms"] = benchmark.race("block masks", calls)
    densities = benchmark.results["density"] = {
        name: each.block_mask.float().mean().item() for name, each in inputs.items()
    }
    rows = []
    for name, density in densities.items():
        ratio = times[name] / (density * times[DENSE])
        rows.append(
            {
                "block_mask": name,
                "density": f"{density:.3f}",
                "ms": f"{times[name]:.3f}",
                "vs density x dense": f"{ratio:.3f}x",
                "target": against_limit(ratio, LIMIT),
            }
        )
    print(f"{list(dense.query.shape)}, where the dense call takes {times[DENSE]:.3f} ms\n")
    print_table(rows)


def time_top_k(benchmark: harness.Benchmark) -> None:
    rows = benchmark.results["top_k"] = []
    for (heads, length, frame), settings in TOP_K_ROWS.items():
        dense = Inputs(*video(heads, length, frame))
        contenders = {}
        for size, density, target in settings:
            kept = top_k(dense.query, dense.key, density, size)
            contenders[f"{size[0]} x {size[1]}, {density}"] = kept, size, target
        if length == 32_768:
            noise = torch.randn_like(dense.query), torch.randn_like(dense.key)
            kept = top_k(*noise, 0.125, (64, 64))
            contenders["64 x 64, 0.125, random lists"] = kept, (64, 64), RANDOM_LISTS_TARGET
        calls = {
            name: harness.checked(replace(dense, block_mask=kept, block_size=size))
            for name, (kept, size, _) in contenders.items()
        }
        times = benchmark.race(f"{length} tokens", {DENSE: harness.checked(dense), **calls})
        for name, (kept, _, target) in contenders.items():
            density = kept.float().mean().item()
            efficiency = density * times[DENSE] / times[name]
            rows.append(
                {
                    "Blocks and density": name,
                    "Shape": str(list(dense.query.shape)),
                    "dense ms": f"{times[DENSE]:.3f}",
                    "ms": f"{times[name]:.3f}",
                    "TFLOP/s": f"{density * 4 * heads * length**2 * 128 / times[name] / 1e9:.0f}",
                    "efficiency": f"{efficiency:.3f}",
                    "target": against_target(efficiency, target),
                }
            )
    print_table(rows)


def time_additions(benchmark: harness.Benchmark) -> None:
    """A mask of keys that leaves a quarter of the blocks ragged, as VSA's cubes do, and 8 bits."""
    dense = Inputs(*video(12, 32_768, (30, 52)))
    eighth, quarter = (
        replace(
            dense, block_mask=top_k(dense.query, dense.key, each, (64, 64)), block_size=(64, 64)
        )
        for each in (0.125, 0.25)
    )
    sizes = torch.where(torch.rand(512, 1, device="cuda") < 0.27, 32, 64)
    live = (torch.arange(64, device="cuda") < sizes).view(1, 1, 1, -1)
    calls = {
        "plain": harness.checked(eighth),
        "ragged": harness.checked(replace(eighth, attn_mask=live)),
        **baselines.our_precisions(quarter),
    }
    _, kernel = baselines.with_kernel_name(calls[baselines.EIGHT_BIT])
    times = benchmark.results["additions_ms"] = benchmark.race("additions", calls)
    cost = times["ragged"] / times["plain"]
    gain = times[baselines.EXACT] / times[baselines.EIGHT_BIT]
    print(f"A mask of keys takes {cost:.3f}x the time ({against_limit(cost, KEY_MASK_LIMIT)})")
    print(f"At density 0.25, {kernel} is {gain:.3f}x ({against_target(gain, EIGHT_BIT_TARGET)})")


def time_block_causal(benchmark: harness.Benchmark) -> None:
    dense = CHUNKED.inputs()
    chunk = torch.arange(CHUNKED.q_len, device="cuda") // CHUNK
    masked = replace(dense, attn_mask=chunk <= chunk[:, None])
    calls = {DENSE: harness.checked(dense), "masked": harness.checked(masked)}
    times = benchmark.results["block_causal_ms"] = benchmark.race("block-causal", calls)
    ratio = times["masked"] / times[DENSE]
    print(
        f"attn_mask, block-causal in chunks of {CHUNK} at {list(dense.query.shape)}: "
        f"{times['masked']:.2f} ms, {ratio:.3f} of the dense call "
        f"({against_limit(ratio, CHUNKED_LIMIT)})"
    )


def measure_memory(benchmark: harness.Benchmark) -> None:
    inputs = replace(LARGE.inputs(), block_mask=random_blocks(LARGE, 0.1, 64), block_size=(64, 64))
    harness.checked(inputs)
    mib = benchmark.results["extra_mib"] = extra_bytes(inputs) / harness.MIB
    print(
        f"Extra memory at {list(inputs.query.shape)}, with a mask for each head: {mib:.1f} MiB "
        f"({against_limit(mib, MEMORY_LIMIT_MIB)})\n"
    )


def main() -> None:
    with harness.running("sparse", harness.make_parser(__doc__).parse_args()) as benchmark:
        time_top_k(benchmark)
        time_additions(benchmark)
        time_patterns(benchmark)
        time_block_causal(benchmark)
        measure_memory(benchmark)


if __name__ == "__main__":
    main()
