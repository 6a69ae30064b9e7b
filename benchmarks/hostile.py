"""What hostile input and real activations cost, beside normal input of the same shape.

The kernels keep no running maximum. They try a tile again if P leaves its range, and in bf16 redo a
work item if its O overflows.
"""

import sys
from dataclasses import replace

import torch

from benchmarks import harness
from benchmarks.shapes import Shape
from benchmarks.table import against_limit, print_table
from tests.support.activations import ActivationsUnavailableError, real_inputs
from tests.support.cases.case import TILE
from tests.support.oracle import Inputs

SHAPE = Shape("hostile", 1, 16, 16_384, 16_384)
HOSTILE_LIMIT = 2.2
REAL_LIMIT = 1.0


def steered(plain: Inputs, per_query: torch.Tensor | float, per_key: torch.Tensor) -> Inputs:
    """Adds per_query[i] * per_key[j] to the unscaled scores, and leaves the rest normal."""
    query, key = plain.query.clone(), plain.key.clone()
    query[..., 0], key[..., 0] = per_query, per_key
    return replace(plain, query=query, key=key)


def hostile_inputs(plain: Inputs) -> dict[str, Inputs]:
    """Keys are walked from the last, so key 0 comes when the reference has long been fixed."""
    index = torch.arange(SHAPE.q_len, device="cuda")
    return {
        "a huge score in every 128th row": steered(plain, 4096 * (index % TILE == 0), index == 0),
        "scores that climb by 8 bits a tile": steered(plain, 64.0, -(index // TILE)),
        # As many second tries as there can be: a careful tile follows each, and then a plain one.
        "scores that climb by 130 bits every second tile": steered(
            plain, 1024.0, -(index // (2 * TILE))
        ),
        # Every item is redone, and P is as dense, and draws as much power, as ever.
        "values of 1e37": replace(plain, value=plain.value.abs() * 1e37),
    }


def real_pairs() -> dict[str, tuple[Inputs, Inputs]]:
    """Real inputs, repeated until they fill the GPU, each with normal ones of the same strides."""
    pairs = {}
    for name, head_dim, repeats in (("images", 64, (32, 1, 1, 1)), ("frames", 128, (1, 1, 12, 1))):
        real = real_inputs(torch.bfloat16, head_dim, "cuda")
        tensors = [tensor.repeat(repeats) for tensor in (real.query, real.key, real.value)]
        pairs[f"real activations, repeated as {name}"] = (
            Inputs(*tensors, scale=real.scale),
            Inputs(*map(torch.randn_like, tensors)),
        )
    return pairs


def compare(
    benchmark: harness.Benchmark, normal: Inputs, others: dict[str, Inputs], limit: float
) -> list[dict]:
    calls = {name: harness.checked(each) for name, each in {"normal": normal, **others}.items()}
    times = benchmark.race("inputs", calls)
    shape = list(normal.query.shape)
    return [
        {
            "name": name,
            "shape": shape,
            "ms": times[name],
            "normal_ms": times["normal"],
            "limit": limit,
        }
        for name in others
    ]


def main() -> None:
    options = harness.make_parser(__doc__).parse_args()
    with harness.running("hostile", options) as benchmark:
        plain = SHAPE.inputs()
        rows = benchmark.results["rows"] = compare(
            benchmark, plain, hostile_inputs(plain), HOSTILE_LIMIT
        )
        try:
            for name, (real, normal) in real_pairs().items():
                rows += compare(benchmark, normal, {name: real}, REAL_LIMIT)
        except ActivationsUnavailableError as error:
            print(f"Real activations are left out: {error}", file=sys.stderr)
        print_table(
            [
                {
                    "Input": row["name"],
                    "shape": row["shape"],
                    "ms": f"{row['ms']:.3f}",
                    "normal ms": f"{row['normal_ms']:.3f}",
                    "ratio": f"{row['ms'] / row['normal_ms']:.3f}x",
                    "target": against_limit(row["ms"] / row["normal_ms"], row["limit"]),
                }
                for row in rows
            ]
        )


if __name__ == "__main__":
    main()
