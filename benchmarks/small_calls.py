"""Small and awkward calls beside default SDPA, with and without the host's time.

Each is timed twice. Called back to back it costs the longer of the host's time and the GPU's.
Replayed from a CUDA graph it costs the GPU's alone, as in a model whose host runs ahead.
"""

from dataclasses import replace

import torch

import b200_attn
from benchmarks import baselines, harness, patched
from benchmarks.baselines import OURS
from benchmarks.shapes import Shape
from benchmarks.table import print_table
from tests.support.oracle import Inputs

NONE, KEYS, DENSE = "none", "keys", "dense"

# B, H, Lq, Lk, D and the masks to try. cuDNN plans each anew, which takes most of the run's time.
GRID = [
    # Few queries, as in decoding
    (1, 32, 1, 4096, 128, [NONE]),
    (32, 32, 1, 1024, 128, [NONE, KEYS]),
    (8, 32, 16, 2048, 128, [NONE]),
    (8, 32, 64, 2048, 128, [NONE]),
    (8, 32, 128, 2048, 128, [NONE]),
    # Few keys, as in cross-attention to a short prompt
    (2, 24, 16_384, 4, 128, [NONE]),
    (2, 24, 16_384, 32, 128, [NONE]),
    (2, 20, 16_384, 77, 64, [NONE, KEYS]),
    (2, 24, 16_384, 128, 128, [NONE, KEYS]),
    (1, 40, 16_384, 257, 128, [NONE]),
    # Many short sequences, as in temporal and windowed attention
    (2048, 8, 16, 16, 64, [NONE]),
    (512, 8, 64, 64, 64, [NONE, DENSE]),
    (256, 8, 128, 128, 128, [NONE]),
    (64, 12, 197, 197, 64, [NONE]),
    (64, 16, 257, 257, 64, [NONE]),
    (32, 12, 512, 512, 64, [NONE, KEYS]),
    # Too little work to fill the GPU
    (1, 12, 77, 77, 64, [NONE]),
    (1, 8, 256, 256, 128, [NONE]),
    (1, 8, 1024, 1024, 128, [NONE]),
    (1, 64, 512, 512, 64, [DENSE]),
    # HunyuanVideo's text refiner, and LTX-2's audio
    (1, 24, 256, 256, 128, [DENSE]),
    (2, 32, 126, 126, 64, [NONE]),
    (2, 32, 126, 1024, 64, [KEYS]),
    (2, 32, 126, 6144, 64, [NONE]),
    (2, 32, 6144, 126, 64, [NONE]),
]


def with_mask(inputs: Inputs, kind: str) -> Inputs:
    q_len, kv_len, device = inputs.query.size(2), inputs.key.size(2), inputs.query.device
    if kind == KEYS:
        keep = torch.arange(kv_len, device=device) < kv_len * 3 // 4
        return replace(inputs, attn_mask=keep.view(1, 1, 1, kv_len))
    if kind == DENSE:
        return replace(inputs, attn_mask=torch.rand(1, 1, q_len, kv_len, device=device) < 0.75)
    return inputs


def measure(benchmark: harness.Benchmark, label: str, inputs: Inputs) -> dict:
    with b200_attn.strict():
        calls = {OURS: harness.checked(inputs), "SDPA": baselines.sdpa(inputs)}
        eager = benchmark.race(label, calls)
        graphs = {name: patched.as_graph(call) for name, call in calls.items()}
        replayed = benchmark.race(label, graphs)
    return {
        "eager_us": {name: 1000 * ms for name, ms in eager.items()},
        "graph_us": {name: 1000 * ms / patched.CALLS_PER_GRAPH for name, ms in replayed.items()},
        "left_to_sdpa": not b200_attn.explain(**inputs.arguments(), patched=True),
    }


def table_row(label: str, row: dict) -> dict[str, str]:
    cells = {"B,H,Lq,Lk,D and mask": label}
    for kind in ("eager", "graph"):
        times = row[f"{kind}_us"]
        cells[f"{kind} us"] = f"{times[OURS]:.1f}"
        cells[f"SDPA {kind} us"] = f"{times['SDPA']:.1f}"
        cells[f"{kind} speed-up"] = f"{times['SDPA'] / times[OURS]:.2f}x"
    return {**cells, "patch uses": "SDPA" if row["left_to_sdpa"] else OURS}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.set_defaults(turn_ms=8.0)  # it looks for gaps far wider than the clock's drift
    with harness.running("small_calls", parser.parse_args(), strict=False) as benchmark:
        rows = benchmark.results["rows"] = {}
        for *sizes, masks in GRID:
            name = ",".join(map(str, sizes))
            inputs = Shape(name, *sizes).inputs()
            for mask in masks:
                label = f"{name} {mask}"
                rows[label] = measure(benchmark, label, with_mask(inputs, mask))
        print_table([table_row(label, row) for label, row in rows.items()])


if __name__ == "__main__":
    main()
