"""Counts the Blackwell softmax loop's machine code, and prints the cycle budget of one tile.

It needs no GPU, and measures nothing: these are counts, divided by published rates.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from benchmarks.report import markdown
from tests.support import sass
from tests.support.cases.case import TILE

# Per SM and clock on a B200, from the FlashAttention-4 paper.
_FLOPS = 8192
_EXPONENTIALS = 16
_SHARED_BYTES = 128
_ELEMENT_BYTES = 2
_QUERY_TILES = 2  # of a CTA, which share each tile of K and V


def cycle_budget(trip: sass.Trip, head_dim: int) -> dict[str, int]:
    """The cycles for which one tile of scores keeps each part of an SM busy."""
    operand_cycles = TILE * head_dim * _ELEMENT_BYTES // _SHARED_BYTES
    return {
        "Tensor cores, QK and PV": 2 * 2 * TILE * TILE * head_dim // _FLOPS,
        "Exponential unit": TILE * sum(each.opcode == "MUFU" for each in trip) // _EXPONENTIALS,
        "Shared memory, reads of Q, K and V by the MMAs": 3 * operand_cycles,
        "Shared memory, writes of K and V by TMA": 2 * operand_cycles // _QUERY_TILES,
        # A tile has four softmax warps, and the SM has four schedulers.
        "Issue slots of the softmax": len(trip),
    }


def print_opcodes(trips: dict[str, sass.Trip]) -> None:
    counts = {
        kind: Counter(each.name if each.opcode == "MUFU" else each.opcode for each in trip)
        for kind, trip in trips.items()
    }
    heading = "Instructions per thread and tile"
    rows = [
        {heading: opcode, **{kind: count[opcode] for kind, count in counts.items()}}
        for opcode, _ in sum(counts.values(), Counter()).most_common()
    ]
    total = {heading: "Total", **{kind: len(trip) for kind, trip in trips.items()}}
    print(markdown([*rows, total]), end="\n\n")


def print_budget(trips: dict[str, sass.Trip], head_dim: int) -> None:
    budgets = {kind: cycle_budget(trip, head_dim) for kind, trip in trips.items()}
    rows = [
        {"Cycles per SM and tile": part, **{kind: budgets[kind][part] for kind in budgets}}
        for part in next(iter(budgets.values()))
    ]
    print(markdown(rows), end="\n\n")


def built_cubin(arch: int, kernel: str) -> bytes:
    if (cubin := sass.built_cubin(arch, kernel)) is None:
        sys.exit(f"This build of b200_attn has no kernels for sm_{arch}a.")
    return cubin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=(100, 103), default=100)
    parser.add_argument("--dtype", choices=("bf16", "fp16"), default="bf16")
    parser.add_argument("--head-dim", type=int, choices=(64, 128), default=128)
    parser.add_argument("--masked", action="store_true", help="the kernel that takes a mask")
    parser.add_argument("--cubin", type=Path, help="read this file in place of the package's")
    parser.add_argument("--listing", action="store_true", help="print the instructions too")
    options = parser.parse_args()

    kernel = f"attention_{options.dtype}_d{options.head_dim}{'_masked' * options.masked}"
    cubin = options.cubin.read_bytes() if options.cubin else built_cubin(options.arch, kernel)
    try:
        trips = sass.softmax_trips(sass.disassemble(cubin), scores=TILE)
    except FileNotFoundError as error:
        sys.exit(str(error))
    if not trips:
        sys.exit(f"No loop in this kernel exponentiates and packs {TILE} scores per thread.")

    print(options.cubin or f"sm_{options.arch}a/{kernel}")
    print("A plain tile keeps the row's reference, and a careful one takes the maximum.\n")
    if options.listing:
        for kind, trip in trips.items():
            print(*(f"{kind}: {each.name} {each.operands}" for each in trip), "", sep="\n")
    print_opcodes(trips)
    print_budget(trips, options.head_dim)
    if options.head_dim == 128 and not options.masked:
        for kind, trip in trips.items():
            print(f"{kind}: {len(trip)} instructions, of at most {sass.B200_LOOP_LIMITS[kind]}")


if __name__ == "__main__":
    main()
