"""A seeded sweep of awkward calls, under `patch()` and with stock SDPA.

cuDNN plans each shape anew, which takes far longer than timing it. So several processes share the
shapes and warm up together, and then take turns on the GPU. A quick race that comes out close or
lost is run again with longer turns, and that second reading counts.
"""

import argparse
import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from statistics import geometric_mean
from threading import Barrier

import torch

from b200_attn._cli import timing
from benchmarks import awkward, harness, patched
from benchmarks.awkward import Awkward
from benchmarks.table import print_table

LEAST_SPEEDUP = 0.95
_CLOSE = 0.98
_LONGER_TURNS = 6

# The ranges of a length. Each is as likely as another, so most calls lie near the patch's limits.
_Q_LENS = ((1, 128), (129, 512), (513, 1024), (1025, 2048), (2049, 4096), (4097, 8192))
_KV_LENS = ((1, 128), (129, 512), (513, 1024), (1025, 2048), (2049, 8192))
_SCORES = (2**21, 2**30)  # of a call: from a few microseconds to a millisecond
_MAX_ROWS = 2**20  # of q or of k


def draw_decoding(rng: random.Random) -> Awkward:
    """A step of a language model with grouped heads, such as one that rewrites a prompt."""
    kv_len = int(2 ** rng.uniform(6, 15))
    batch = min(rng.choice((1, 1, 4, 64)), 2**16 // kv_len)
    sizes = batch, rng.choice((16, 32, 64)), rng.choice((1, 1, 4)), kv_len, rng.choice((64, 128))
    return Awkward(*sizes, mask=rng.choice((None, "keys, bool")), group=rng.choice((4, 8)))


def draw(rng: random.Random) -> Awkward:
    if rng.random() < 0.1:
        return draw_decoding(rng)

    def length(ranges: tuple[tuple[int, int], ...]) -> int:
        unit = rng.choice((1, 1, 16, 64))
        return math.ceil(rng.randint(*rng.choice(ranges)) / unit) * unit

    q_len = length(_Q_LENS)
    kv_len = q_len if rng.random() < 0.4 else length(_KV_LENS)
    scores = math.exp(rng.uniform(*map(math.log, _SCORES)))
    all_heads = min(scores / (q_len * kv_len), _MAX_ROWS / max(q_len, kv_len))
    heads = rng.choice([each for each in (4, 8, 12, 16, 24, 32, 40) if each <= max(all_heads, 4)])
    mask = rng.choice(awkward.MASKS) if rng.random() < 0.5 else None
    is_padding = mask is not None and mask.startswith(("keys", "dense padding"))
    return Awkward(
        batch=max(1, int(all_heads / heads)),
        heads=heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=rng.choice((64, 128)),
        dtype=rng.choice((torch.bfloat16, torch.float16)),
        mask=mask,
        kept=rng.uniform(0.05, 1) if is_padding else 1.0,
        scores=rng.choice(awkward.SCORES) if rng.random() < 0.5 else None,
        causal=mask is None and rng.random() < 0.35,
        group=4 if rng.random() < 0.2 else 1,
    )


def measure(call: Awkward, options: argparse.Namespace) -> dict:
    inputs = call.inputs()
    graphs = patched.contenders(inputs)
    row = patched.summary(timing.race(graphs, rounds=options.rounds, turn_ms=options.turn_ms))
    if row["speedup"] < _CLOSE:
        turn_ms = _LONGER_TURNS * options.turn_ms
        row = patched.summary(timing.race(graphs, rounds=options.rounds, turn_ms=turn_ms))
    return {**vars(call), "dtype": str(call.dtype), "label": str(call), **row}


def measure_share(
    calls: list[Awkward], options: argparse.Namespace, warm: Barrier, gpu: AbstractContextManager
) -> list[dict]:
    """Runs in a process of its own."""
    torch.manual_seed(options.seed)
    try:
        for call in calls:
            patched.warm_up(call.inputs())
            torch.cuda.empty_cache()
        torch.cuda.synchronize()
    finally:
        warm.wait()
    with gpu:
        rows = [measure(call, options) for call in calls]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return rows


def report(rows: list[dict]) -> None:
    served = [row["speedup"] for row in rows if not row["left_to_sdpa"]]
    below = sum(row["speedup"] < LEAST_SPEEDUP for row in rows)
    print_table(
        [
            {
                "The slowest of [B, H, Lq, Lk, D]": row["label"],
                "patched us": f"{row['us'][patched.PATCHED]:.1f}",
                "speed-up": f"{row['speedup']:.3f}x",
                "served by": "SDPA" if row["left_to_sdpa"] else "the kernel",
            }
            for row in sorted(rows, key=lambda row: row["speedup"])[: max(below, 10)]
        ]
    )
    verdict = "MISSED" if below else "met"
    print(f"{below} of {len(rows)} calls are below {LEAST_SPEEDUP}x: {verdict}")
    print(f"{1 - len(served) / len(rows):.0%} are left to SDPA.")
    print(f"The others are {geometric_mean(served):.2f}x SDPA, as a geometric mean.")


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--calls", type=int, default=320)
    parser.add_argument("--seed", type=int, default=2, help="the rule was set on seeds 0 and 1")
    parser.add_argument("--processes", type=int, default=12)
    parser.set_defaults(turn_ms=2.0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    calls = [draw(rng) for _ in range(options.calls)]

    count, context = options.processes, multiprocessing.get_context("spawn")
    with (
        harness.running("sweep", options, strict=False) as benchmark,
        context.Manager() as manager,
        ProcessPoolExecutor(count, context) as pool,
    ):
        shared = options, manager.Barrier(count), manager.Lock()
        shares = [pool.submit(measure_share, calls[i::count], *shared) for i in range(count)]
        rows = benchmark.results["rows"] = [row for share in shares for row in share.result()]
        benchmark.results["seed"] = options.seed
        report(rows)


if __name__ == "__main__":
    main()
