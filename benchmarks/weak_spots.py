"""Inputs that an attention kernel finds hard, under `patch()` and with stock SDPA."""

import torch

from benchmarks import harness, patched
from benchmarks.awkward import Awkward
from benchmarks.table import print_table

LEAST_SPEEDUP = 0.97
ROWS = [
    Awkward(1, 16, 8192, 8192, 128, scores="sink"),
    Awkward(1, 16, 8192, 8193, 128, scores="q x 12"),
    Awkward(1, 16, 8192, 8192, 128, scores="q x 30"),
    Awkward(1, 16, 4096, 4096, 64, mask="bias per head"),
    Awkward(2, 24, 4096, 226, 128, mask="bias"),
    Awkward(16, 16, 512, 512, 64, mask="keys, -10000", kept=0.1),
    Awkward(16, 32, 256, 2048, 64, torch.float16),
    # LTX-2's cross-attention, as diffusers and ComfyUI pad it
    Awkward(2, 32, 6144, 1024, 128, mask="keys, -10000", kept=0.1),
    Awkward(2, 32, 6144, 1024, 128, mask="keys, lowest", kept=0.1),
    Awkward(2, 32, 6144, 1024, 128, mask="keys, bool", kept=0.1),
]


def main() -> None:
    options = harness.make_parser(__doc__).parse_args()
    with harness.running("weak_spots", options, strict=False) as benchmark:
        rows = benchmark.results["rows"] = {}
        for call in ROWS:
            inputs = call.inputs()
            patched.warm_up(inputs)
            rows[str(call)] = patched.summary(benchmark.race(str(call), patched.contenders(inputs)))
        print_table(
            [
                {
                    "[B, H, Lq, Lk, D]": label,
                    "patched us": f"{row['us'][patched.PATCHED]:.1f}",
                    "SDPA us": f"{row['us'][patched.STOCK]:.1f}",
                    "speed-up": f"{row['speedup']:.2f}x",
                    "served by": "SDPA" if row["left_to_sdpa"] else "the kernel",
                    f"at least {LEAST_SPEEDUP}x": "met"
                    if row["speedup"] >= LEAST_SPEEDUP
                    else "MISSED",
                }
                for label, row in rows.items()
            ]
        )


if __name__ == "__main__":
    main()
