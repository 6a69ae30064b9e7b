"""The error of precision="8bit", beside that of the exact call, SageAttention and FA3's FP8.

It is the relative L2 error against float64 on sampled rows, as a mean over the heads. The inputs
are synthetic ones of 75,776 tokens, and real activations of about 4,096, which
`python -m tests.support.activations --long` captures.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks import baselines, harness
from benchmarks.baselines import EIGHT_BIT, EIGHT_BIT_PEERS, EXACT, SAGE
from benchmarks.table import against_limit, print_table
from tests.support import eight_bit_inputs
from tests.support.activations import ActivationsUnavailableError, long_inputs
from tests.support.eight_bit_checks import RECORDED_LENGTH, RECORDED_SAGE_ERRORS, limit_beside_sage
from tests.support.oracle import Inputs, oracle, sample_rows

# There are as many queries as keys, and real queries are repeated, so that 8 bits pay and the work
# fills the GPU. Otherwise the keys would be split between SMs, and short sums are kinder.
LENGTH, HEADS, REAL_COPIES = RECORDED_LENGTH, 4, 8
SAMPLED_ROWS = 1024
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Sample:
    """Inputs, and the right output for some rows of their first batch entry."""

    inputs: Inputs
    rows: Tensor
    expected: Tensor

    def errors_by_head(self, out: Tensor, channels: Tensor | slice = slice(None)) -> list[float]:
        """In per cent."""
        actual, expected = out[0][:, self.rows][..., channels], self.expected[..., channels]
        errors = (actual.double() - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
        return (100 * errors).tolist()


def make_sample(inputs: Inputs, copies: int = 1) -> Sample:
    rows = sample_rows(inputs.query.size(2), inputs.query.device, SAMPLED_ROWS)
    repeated = replace(inputs, query=inputs.query.repeat(1, 1, copies, 1))
    return Sample(repeated, rows, oracle(inputs, rows).out[0])


def make_samples(dtype: torch.dtype, device: str) -> dict[str, Sample]:
    options = {"heads": HEADS, "dtype": dtype, "device": device}
    samples = {
        kind: make_sample(eight_bit_inputs.draw(kind, LENGTH, LENGTH, **options))
        for kind in eight_bit_inputs.KINDS
    }
    try:
        for name, inputs in long_inputs(dtype, eight_bit_inputs.HEAD_DIM, device).items():
            samples[name] = make_sample(inputs, REAL_COPIES)
    except ActivationsUnavailableError as error:
        print(f"Real activations are left out: {error}", file=sys.stderr)
    return samples


def measure_ours(sample: Sample) -> dict:
    calls = baselines.our_precisions(sample.inputs)
    out, kernel = baselines.with_kernel_name(calls[EIGHT_BIT])
    outputs = {EXACT: calls[EXACT](), EIGHT_BIT: out}
    errors = {name: sample.errors_by_head(each) for name, each in outputs.items()}
    return {"kernel": kernel, "errors_by_head": errors}


def measure_peer(sample: Sample, peer: str) -> dict[str, list[float]]:
    """Empty if it does not run. Padding is not held against it: Sage divides by its scale of 0."""
    calls = baselines.eight_bit_peers(sample.inputs, [peer])
    unpadded = (sample.expected != 0).flatten(0, 1).any(0)
    return {name: sample.errors_by_head(call(), unpadded) for name, call in calls.items()}


def mean_errors(row: dict) -> dict[str, float]:
    return {name: sum(errors) / len(errors) for name, errors in row["errors_by_head"].items()}


def verdict(label: str, row: dict) -> str:
    """An input with no recorded figure is held to Sage's error in this run."""
    errors = mean_errors(row)
    sage_error = RECORDED_SAGE_ERRORS.get(label, errors.get(SAGE))
    if EIGHT_BIT not in row["kernel"]:
        return "MISSED: no 8-bit kernel ran"
    if sage_error is None:
        return "unknown without Sage"
    return against_limit(errors[EIGHT_BIT], round(limit_beside_sage(sage_error), 3))


def table_row(label: str, row: dict) -> dict[str, str]:
    errors = {name: f"{error:.3f}" for name, error in mean_errors(row).items()}
    return {"Error in %": label, **errors, "target": verdict(label, row), "kernel": row["kernel"]}


def measure(samples: dict[str, Sample], peers: Sequence[str], rows: dict[str, dict]) -> None:
    """Fills `rows`. The peers come last, since a fault of theirs would end all work on the GPU."""
    for label, sample in samples.items():
        rows[label] = measure_ours(sample)
        print(f"{label}: {mean_errors(rows[label])[EIGHT_BIT]:.3f}%", file=sys.stderr)
    for peer in peers:
        for label, sample in samples.items():
            rows[label]["errors_by_head"].update(measure_peer(sample, peer))


def parse_options() -> argparse.Namespace:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--dtype", default="bf16", choices=DTYPES)
    parser.add_argument("--peers", nargs="*", default=EIGHT_BIT_PEERS, choices=EIGHT_BIT_PEERS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with harness.running(f"eight_bit_error_{options.dtype}", options) as benchmark:
        rows = benchmark.results["rows"] = {}
        try:
            measure(make_samples(DTYPES[options.dtype], "cuda"), options.peers, rows)
        finally:
            if rows:
                print_table([table_row(label, row) for label, row in rows.items()])


if __name__ == "__main__":
    main()
