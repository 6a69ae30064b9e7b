"""A seeded sweep of the calls for which 8 bits only just pay, or only just do not.

Each has little more than the fewest keys for which the plan grants 8 bits. Under a mask the GPU may
still choose the exact kernel, and the sweep shows what that choice has cost. The calls are replayed
from CUDA graphs, so that the host's time does not hide the GPU's. The two precisions alternate
replay by replay, as attention does with a model's other layers. They then meet the same clock,
which is harder on 8 bits than a long turn, where their lower power buys them a higher one.
"""

import bisect
import math
import random
import sys
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

import torch

from b200_attn import _C
from b200_attn._kernels import devices, table
from b200_attn._pattern import count_blocks
from b200_attn._selfcheck import race
from benchmarks import baselines, harness, patched
from benchmarks.baselines import EIGHT_BIT, EXACT
from benchmarks.eight_bit_speed import TOLERANCE, sampled_error
from benchmarks.table import against_target, print_table
from tests.support.gpu import normal
from tests.support.oracle import Inputs

LEAST_SPEEDUP = 1.0  # of a call that 8 bits serve

NONE, PADDING, SCATTERED, BLOCKS = "no mask", "padded keys", "scattered keys", "blocks"
_BLOCK_SIZES = ((128, 128), (128, 128), (64, 64), (256, 256), (384, 384), (128, 64))
_MOST_KEYS = 2**18
_MOST_ROWS = 2**21  # of q or of k


@dataclass(frozen=True)
class Draft:
    """The sizes of a call, and its kind of mask."""

    batch: int
    heads: int
    group: int  # query heads for each head of K and V
    q_len: int
    kv_len: int
    dtype: torch.dtype
    mask: str
    kept: float  # the share of the keys, or of the blocks
    block_size: tuple[int, int]

    def __str__(self) -> str:
        sizes = [self.batch, self.heads, self.q_len, self.kv_len]
        words = [f"{sizes} {table.dtype_name(self.dtype)}"]
        if self.group > 1:
            words.append(f"groups of {self.group}")
        if self.mask != NONE:
            kind = "blocks of {}x{}".format(*self.block_size) if self.mask == BLOCKS else self.mask
            words.append(f"{kind}, {self.kept:.2f} kept")
        return ", ".join(words)

    def may_get_eight_bits(self, gpu: devices.Gpu) -> bool:
        def outline(*sizes: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            return torch.empty(sizes, dtype=dtype, device="meta")

        key = outline(self.batch, self.heads // self.group, self.kv_len, 128)
        inputs = Inputs(outline(self.batch, self.heads, self.q_len, 128), key, key)
        if self.mask == BLOCKS:
            inputs = replace(
                inputs, block_mask=outline(dtype=torch.bool), block_size=self.block_size
            )
        elif self.mask != NONE:
            inputs = replace(inputs, attn_mask=outline(self.kv_len, dtype=torch.bool))
        preferences = table.DEFAULT, True, False, None
        index = _C.choose_kernel(gpu.arch, gpu.sm_count, *inputs.op_arguments(), *preferences)
        return table.VARIANTS[index].precision == EIGHT_BIT

    def inputs(self) -> Inputs:
        query = normal(self.batch, self.heads, self.q_len, 1, dtype=self.dtype).query
        shared = normal(self.batch, self.heads // self.group, 1, self.kv_len, dtype=self.dtype)
        inputs = replace(shared, query=query, enable_gqa=self.group > 1)
        if self.mask == BLOCKS:
            counts = map(count_blocks, (self.q_len, self.kv_len), self.block_size)
            kept = torch.rand(self.heads, *counts, device="cuda") < self.kept
            return replace(inputs, block_mask=kept, block_size=self.block_size)
        if self.mask == NONE:
            return inputs
        ranks = torch.rand(1, self.kv_len, device="cuda")
        if self.mask == PADDING:
            ranks = ranks.sort().values
        return replace(inputs, attn_mask=ranks < self.kept)


def draw(rng: random.Random, gpu: devices.Gpu) -> Draft:
    def spread(least: float, most: float) -> float:
        return math.exp(rng.uniform(math.log(least), math.log(most)))

    while True:
        heads = rng.choice((1, 2, 3, 5, 8, 12, 16, 24, 32, 40))
        group = rng.choice([1] * 6 + [each for each in (2, 4, 8, 32) if heads % each == 0])
        mask = rng.choice((NONE, NONE, PADDING, SCATTERED, BLOCKS, BLOCKS))
        # The GPU's threshold is a little below a quarter of the tiles, or half of the keys.
        near = (0.15, 0.35) if mask == BLOCKS else (0.35, 0.65)
        draft = Draft(
            batch=rng.choice((1, 1, 2, 4)),
            heads=heads,
            group=group,
            q_len=int(spread(128, 120_000)),
            kv_len=0,
            dtype=rng.choice((torch.bfloat16, torch.bfloat16, torch.float16)),
            mask=mask,
            kept=spread(*near) if rng.random() < 0.7 else spread(0.03, 0.35),
            block_size=rng.choice(_BLOCK_SIZES),
        )
        fewest = _fewest_keys(draft, gpu)
        rows = draft.batch * heads * max(draft.q_len, fewest / group)
        if fewest < _MOST_KEYS and rows <= _MOST_ROWS:
            return replace(draft, kv_len=int(fewest * spread(1, 1.1)))


def _fewest_keys(draft: Draft, gpu: devices.Gpu) -> int:
    def is_enough(kv_len: int) -> bool:
        return replace(draft, kv_len=kv_len).may_get_eight_bits(gpu)

    return bisect.bisect_left(range(_MOST_KEYS), True, key=is_enough)


def measure(draft: Draft, benchmark: harness.Benchmark) -> dict:
    inputs, options = draft.inputs(), benchmark.options
    calls = baselines.our_precisions(inputs)
    out, kernel = baselines.with_kernel_name(calls[EIGHT_BIT])
    if EIGHT_BIT in kernel:
        is_right = sampled_error(inputs, out) <= TOLERANCE
    else:
        is_right = torch.equal(out, calls[EXACT]())
    graphs = {name: patched.as_graph(call) for name, call in calls.items()}
    (once_ms,) = race.time_each([graphs[EXACT]])
    rounds = max(options.rounds, round(options.turn_ms / once_ms))
    times = race.time_each([*graphs.values()] * rounds)
    replays = {name: median(times[i :: len(graphs)]) for i, name in enumerate(graphs)}
    return {
        "label": str(draft),
        "kernel": kernel,
        "is_right": is_right,
        "us": {name: 1000 * ms / patched.CALLS_PER_GRAPH for name, ms in replays.items()},
        "speedup": replays[EXACT] / replays[EIGHT_BIT],
    }


def report(title: str, rows: list[dict]) -> None:
    print_table(
        [
            {
                f"The slowest of {len(rows)} {title}, [B, H, Lq, Lk]": row["label"],
                **{f"{name} us": f"{us:.0f}" for name, us in row["us"].items()},
                "speed-up": f"{row['speedup']:.3f}x",
            }
            for row in sorted(rows, key=lambda row: row["speedup"])[:8]
        ]
    )
    print(f"Their geometric mean is {geometric_mean(row['speedup'] for row in rows):.3f}x.\n")


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--calls", type=int, default=240)
    parser.add_argument("--seed", type=int, default=2, help="the rule was set on 0 and 1")
    parser.set_defaults(rounds=5, turn_ms=40.0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with harness.running("eight_bit_sweep", options) as benchmark:
        gpu = devices.supported_gpu(torch.device("cuda", 0))
        benchmark.results["seed"] = options.seed
        rows = benchmark.results["rows"] = []
        rows.extend(measure(draw(rng, gpu), benchmark) for _ in range(options.calls))

    served = [row for row in rows if EIGHT_BIT in row["kernel"]]
    if too_sparse := [row for row in rows if EIGHT_BIT not in row["kernel"]]:
        report("that the GPU left exact", too_sparse)
    if served:
        report("in 8 bits", served)
        print(against_target(min(row["speedup"] for row in served), LEAST_SPEEDUP))
    if wrong := [row["label"] for row in rows if not row["is_right"]]:
        sys.exit("\n".join(["These calls were wrong:", *wrong]))


if __name__ == "__main__":
    main()
