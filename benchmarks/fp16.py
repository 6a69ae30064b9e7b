"""fp16 beside bf16, each with inputs drawn in its own type, and beside SDPA in fp16.

Values cast from bf16 would have fewer bits set, draw less power, and read about 6% faster.
"""

import torch

from benchmarks import baselines, harness
from benchmarks.shapes import Shape
from benchmarks.table import against_limit, print_table
from tests.support.gpu import normal
from tests.support.oracle import oracle, relative_l2, sample_rows

# Each with the limit on fp16's time over bf16's.
ROWS = [
    (Shape("Wan 1.3B, 480p", 1, 12, 32_760, 32_760), 1.11),
    (Shape("CogVideoX 5B", 1, 48, 17_776, 17_776, head_dim=64), 1.07),
]


def measure(benchmark: harness.Benchmark, shape: Shape) -> dict:
    inputs = normal(*shape.sizes, dtype=torch.float16)
    in_fp16 = {"fp16": harness.checked(inputs), "SDPA": baselines.sdpa(inputs)}
    rows = sample_rows(shape.q_len, inputs.query.device)
    expected = oracle(inputs, rows).out
    return {
        "error": {
            name: relative_l2(call()[:, :, rows], expected) for name, call in in_fp16.items()
        },
        "ms": benchmark.race(shape.name, {**in_fp16, "bf16": harness.checked(shape.inputs())}),
    }


def main() -> None:
    with harness.running("fp16", harness.make_parser(__doc__).parse_args()) as benchmark:
        table = []
        for shape, limit in ROWS:
            row = benchmark.results[shape.name] = measure(benchmark, shape)
            ratio = row["ms"]["fp16"] / row["ms"]["bf16"]
            table.append(
                {
                    "TFLOP/s": f"{shape.name}: {shape.sizes}",
                    **{name: f"{shape.tflops(ms):.0f}" for name, ms in row["ms"].items()},
                    "fp16's time over bf16's": f"{ratio:.3f}x",
                    "target": against_limit(ratio, limit),
                    "our error": f"{row['error']['fp16']:.2e}",
                    "SDPA's": f"{row['error']['SDPA']:.2e}",
                }
            )
        print_table(table)


if __name__ == "__main__":
    main()
