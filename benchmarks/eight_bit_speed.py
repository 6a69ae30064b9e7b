"""The speed and memory of precision="8bit", preparation included, beside the exact call.

rows:   long sequences, also with q x 3, which makes the largest score keep changing
sparse: a block mask of density 0.43
memory: what a call allocates beyond its output
peers:  the rows again, beside SageAttention and FlashAttention-3's FP8 where they are installed

A wrong output, or an exact kernel where 8 bits are due, fails the run after all has been timed.
"""

import argparse
import sys
from functools import partial
from statistics import geometric_mean

import torch

from b200_attn._cli import timing
from benchmarks import baselines, harness, sparse
from benchmarks.baselines import EIGHT_BIT, EIGHT_BIT_PEERS, EXACT, FA3_FP8, SAGE, Call
from benchmarks.shapes import SHAPES, Shape
from benchmarks.table import against_limit, against_target, print_table
from tests.support import eight_bit_inputs
from tests.support.gpu import peak_beyond_results
from tests.support.oracle import Inputs, oracle, relative_l2, sample_rows

SHAPES_BY_NAME = {shape.name: shape for shape in SHAPES}
WAN = SHAPES_BY_NAME["Wan 1.3B, 480p"]
LONG_SHAPES = [
    SHAPES_BY_NAME["FA4 paper, 16K"],
    WAN,
    SHAPES_BY_NAME["Wan 14B, 720p, 1 of 8 ranks"],
]
SHARP_ROW = f"{WAN.name}, q x 3"
# Each row's shape, and its kind of input.
ROWS = {**{shape.name: (shape, "normal") for shape in LONG_SHAPES}, SHARP_ROW: (WAN, "q x 3")}
BLOCK_MASK = "tiles of 6x8x8, window 3x4x3"

# Speed-ups over the exact call, except for that over Sage's.
MEAN_TARGET, SAGE_TARGET, SHARP_TARGET, SPARSE_TARGET = 1.35, 1.3, 1.15, 1.25
MEMORY_LIMIT = 0.6  # of the size of q, k and v
# On the relative L2 error, which is about 4% on these inputs. eight_bit_error.py has the targets.
TOLERANCE = 0.06
SHORT_TURN_MS = 15.0


def draw(shape: Shape, kind: str = "normal") -> Inputs:
    sizes = {"batch": shape.batch, "heads": shape.heads, "device": "cuda"}
    return eight_bit_inputs.draw(kind, shape.q_len, shape.kv_len, **sizes)


def block_sparse_inputs() -> Inputs:
    return sparse.patterns(draw(sparse.SHAPE))[BLOCK_MASK]


def sampled_error(inputs: Inputs, out: torch.Tensor) -> float:
    rows = sample_rows(inputs.query.size(2), inputs.query.device)
    return relative_l2(out[:, :, rows], oracle(inputs, rows).out)


def checked_calls(
    benchmark: harness.Benchmark, label: str, inputs: Inputs
) -> tuple[dict[str, Call], dict]:
    """Our two calls, and the kernel and the error of the 8-bit one."""
    harness.checked(inputs)  # the exact call
    calls = baselines.our_precisions(inputs)
    out, kernel = baselines.with_kernel_name(calls[EIGHT_BIT])
    error = sampled_error(inputs, out)
    if not error <= TOLERANCE:
        benchmark.results["faults"].append(f"{label}: an error of {error:.2%}")
    if EIGHT_BIT not in kernel:
        benchmark.results["faults"].append(f"{label}: served by {kernel}")
    return calls, {"kernel": kernel, "error": error}


def speed_up(row: dict, over: str = EXACT) -> float:
    return row["ms"][over] / row["ms"][EIGHT_BIT]


def cells(row: dict) -> dict[str, str]:
    return {
        **{f"{name} ms": f"{ms:.3f}" for name, ms in row["ms"].items()},
        "speed-up": f"{speed_up(row):.3f}x",
        "error": f"{row['error']:.2%}",
        "kernel": row["kernel"],
    }


def rates(label: str, row: dict) -> dict[str, str]:
    shape, _ = ROWS[label]
    return {f"{name} TFLOP/s": f"{shape.tflops(ms):.0f}" for name, ms in row["ms"].items()}


def time_rows(benchmark: harness.Benchmark) -> None:
    rows = benchmark.results["rows"] = {}
    for label, (shape, kind) in ROWS.items():
        calls, facts = checked_calls(benchmark, label, draw(shape, kind))
        rows[label] = {**facts, "ms": benchmark.race(label, calls)}
    mean = geometric_mean(speed_up(rows[shape.name]) for shape in LONG_SHAPES)
    table = {label: {**rates(label, row), **cells(row)} for label, row in rows.items()}
    table[SHARP_ROW]["target"] = against_target(speed_up(rows[SHARP_ROW]), SHARP_TARGET)
    table["Geometric mean, without q x 3"] = {
        "speed-up": f"{mean:.3f}x",
        "target": against_target(mean, MEAN_TARGET),
    }
    print_table([{"Row": label, **row} for label, row in table.items()])


def time_block_mask(benchmark: harness.Benchmark) -> None:
    inputs = block_sparse_inputs()
    calls, facts = checked_calls(benchmark, BLOCK_MASK, inputs)
    row = benchmark.results["sparse"] = {**facts, "ms": benchmark.race(BLOCK_MASK, calls)}
    density = f"{inputs.block_mask.float().mean().item():.3f}"
    target = against_target(speed_up(row), SPARSE_TARGET)
    print_table([{"block_mask": BLOCK_MASK, "density": density, **cells(row), "target": target}])


def measure_memory(benchmark: harness.Benchmark) -> None:
    makers = {shape.name: partial(draw, shape) for shape in LONG_SHAPES}
    rows = benchmark.results["memory"] = {}
    for label, make in {**makers, BLOCK_MASK: block_sparse_inputs}.items():
        inputs = make()
        calls, _ = checked_calls(benchmark, label, inputs)
        extra = peak_beyond_results(calls[EIGHT_BIT])
        size = inputs.query.nbytes + inputs.key.nbytes + inputs.value.nbytes
        rows[label] = {"mib": extra / harness.MIB, "share": extra / size}
    print_table(
        [
            {
                "Extra memory": label,
                "MiB": f"{row['mib']:.1f}",
                "over q, k and v": f"{row['share']:.3f}",
                "target": against_limit(row["share"], MEMORY_LIMIT),
            }
            for label, row in rows.items()
        ]
    )


def race_peers(benchmark: harness.Benchmark, label: str, inputs: Inputs) -> dict | None:
    calls = baselines.eight_bit_peers(inputs, benchmark.options.peers)
    if not calls:
        return None
    row = {"errors": {name: sampled_error(inputs, call()) for name, call in calls.items()}}
    our_calls, _ = checked_calls(benchmark, label, inputs)
    row["ms"] = benchmark.race(label, {EIGHT_BIT: our_calls[EIGHT_BIT], **calls})
    if FA3_FP8 in calls:
        quantise = {"quantising": partial(baselines.quantise_for_fa3, inputs)}
        row["fa3_quantising_ms"] = timing.race(quantise, turn_ms=SHORT_TURN_MS)["quantising"]
    return row


def peer_cells(label: str, row: dict) -> dict[str, str]:
    found = rates(label, row)
    for peer, error in row["errors"].items():
        found[f"vs {peer}"] = f"{speed_up(row, over=peer):.3f}x"
        found[f"{peer}'s error"] = f"{error:.2%}"
    if FA3_FP8 in row["ms"]:
        found["FA3's time in quantising"] = f"{row['fa3_quantising_ms'] / row['ms'][FA3_FP8]:.1%}"
    return found


def time_peers(benchmark: harness.Benchmark) -> None:
    rows = benchmark.results["peers"] = {}
    for label, (shape, kind) in ROWS.items():
        if row := race_peers(benchmark, label, draw(shape, kind)):
            rows[label] = row
    if not rows:
        return
    means = {}
    for peer in benchmark.options.peers:
        if all(shape.name in rows and peer in rows[shape.name]["ms"] for shape in LONG_SHAPES):
            mean = geometric_mean(speed_up(rows[shape.name], over=peer) for shape in LONG_SHAPES)
            means[f"vs {peer}"] = f"{mean:.3f}x"
            if peer == SAGE:
                means["target, vs Sage"] = against_target(mean, SAGE_TARGET)
    table = [{"Row": label, **peer_cells(label, row)} for label, row in rows.items()]
    print_table([*table, {"Row": "Geometric mean, without q x 3", **means}])


# The peers come last, because a fault in a kernel of theirs would end all work on the GPU.
PARTS = {
    "rows": time_rows,
    "sparse": time_block_mask,
    "memory": measure_memory,
    "peers": time_peers,
}


def parse_options() -> argparse.Namespace:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--peers", nargs="*", default=EIGHT_BIT_PEERS, choices=EIGHT_BIT_PEERS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with harness.running("eight_bit_speed", options) as benchmark:
        faults = benchmark.results["faults"] = []
        for part in options.parts:
            PARTS[part](benchmark)
    if faults:
        sys.exit("\n".join(["These figures do not count:", *dict.fromkeys(faults)]))


if __name__ == "__main__":
    main()
