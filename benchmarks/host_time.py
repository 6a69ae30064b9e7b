"""The host's time for one small call, served or declined, beside default SDPA's."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F

import b200_attn
from benchmarks import harness
from benchmarks.shapes import Shape
from benchmarks.table import against_limit, print_table
from tests.support.oracle import Inputs

SHAPE = Shape("small", 1, 16, 2048, 1024)  # among the smallest that a patch serves
LIMIT = 2.0  # times SDPA's
# Few enough that the driver's launch queue never fills, which would make the host wait for the GPU.
_CALLS_PER_READING = 200
_READINGS_PER_ROUND = 10


class Timed(torch.nn.Module):
    """Gives the microseconds per call. A model's `forward` likewise makes many calls."""

    def forward(self, inputs: Inputs, attend: Callable | None = None) -> float:
        attend = attend or F.scaled_dot_product_attention
        tensors = inputs.query, inputs.key, inputs.value, inputs.attn_mask
        attend(*tensors)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_PER_READING):
            attend(*tensors)
        return (time.perf_counter() - start) / _CALLS_PER_READING * 1e6


def reading(contender: str, inputs: Inputs) -> float:
    timed = Timed()
    with contextlib.ExitStack() as stack:
        if contender.startswith("patch"):
            stack.enter_context(b200_attn.patch(timed if contender == "patch(model)" else None))
        return timed(inputs, b200_attn.attention if contender == "attention" else None)


def host_microseconds(contenders: list[str], inputs: Inputs, readings: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(readings):
        for name in shuffler.sample(contenders, len(contenders)):
            times[name].append(reading(name, inputs))
    return {name: statistics.median(each) for name, each in times.items()}


def served_calls() -> dict[str, Inputs]:
    plain = SHAPE.inputs()
    key_mask = torch.arange(SHAPE.kv_len, device="cuda").view(1, 1, 1, -1) < 1000
    return {"no mask": plain, "key mask": replace(plain, attn_mask=key_mask)}


def declined_calls() -> dict[str, Inputs]:
    """By a word of the reason."""
    plain = SHAPE.inputs()
    tensors = plain.query, plain.key, plain.value
    return {
        "head size": replace(SHAPE, head_dim=72).inputs(),
        "dtype": Inputs(*(each.float() for each in tensors)),
        "faster": replace(SHAPE, q_len=256).inputs(),
    }


def table_rows(name: str, times: Mapping[str, float]) -> list[dict[str, str]]:
    return [
        {
            f"Microseconds near {list(SHAPE.sizes)}": name,
            "through": contender,
            "b200_attn": f"{ours:.1f}",
            "SDPA": f"{times['SDPA']:.1f}",
            "ratio": f"{ours / times['SDPA']:.2f}x",
            "target": against_limit(ours / times["SDPA"], LIMIT),
        }
        for contender, ours in times.items()
        if contender != "SDPA"
    ]


def main() -> None:
    options = harness.make_parser(__doc__).parse_args()
    readings = options.rounds * _READINGS_PER_ROUND
    patched = ["SDPA", "patch()", "patch(model)"]
    with harness.running("host_time", options, strict=False) as benchmark:
        results = benchmark.results["microseconds"] = {}
        rows = []
        for name, inputs in served_calls().items():
            with b200_attn.strict():
                harness.checked(inputs)
            assert b200_attn.explain(**inputs.arguments(), patched=True)
            results[name] = host_microseconds(["attention", *patched], inputs, readings)
            rows += table_rows(f"served: {name}", results[name])
        for word, inputs in declined_calls().items():
            assert word in b200_attn.explain(**inputs.arguments(), patched=True).reason
            results[word] = host_microseconds(patched, inputs, readings)
            rows += table_rows(f"declined: {word}", results[word])
        print_table(rows)


if __name__ == "__main__":
    main()
