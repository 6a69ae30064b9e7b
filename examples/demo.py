"""Runs attention at a video model's shape, checks it against float64, and times it beside SDPA."""

import sys

import torch
import torch.nn.functional as F
from tqdm import tqdm

import b200_attn
from b200_attn._cli import bench, timing
from b200_attn._kernels import devices
from b200_attn._selfcheck import probes

SMALL = bench.Shape("A small one", 1, 4, 512, 512, 128)
TOLERANCE = probes.ROW_TOLERANCE[torch.bfloat16]


def check(shape: bench.Shape, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    print(f"Shape      {shape.name}: bf16 {list(query.shape)}")
    print(f"Call       {b200_attn.explain(query, key, value)}")
    out = b200_attn.attention(query, key, value)
    error = probes.sampled_error(out, query, key, value, causal=False)
    print(f"Error      {error:.1e} against float64, worst sampled row (limit {TOLERANCE:.1e})")
    if not error <= TOLERANCE:
        sys.exit("The result is WRONG. Please report it, with `python -m b200_attn check`.")


def race(shape: bench.Shape, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    contenders = {
        "b200_attn": lambda: b200_attn.attention(query, key, value),
        "SDPA": lambda: F.scaled_dot_product_attention(query, key, value),
    }
    with tqdm(
        total=len(contenders) * timing.ROUNDS, desc="Timing", leave=False, disable=None
    ) as progress:
        times = timing.race(contenders, on_turn=progress.update)
    for name, ms in times.items():
        print(f"{name:<10} {ms:.2f} ms, {shape.tflops(ms):.0f} TFLOP/s")
    print(f"Speed-up   {times['SDPA'] / times['b200_attn']:.2f}x")


def main() -> None:
    gpu = torch.device("cuda", 0)
    if (reason := devices.device_reason(gpu)) is not None:
        print(f"There is no supported GPU here: {reason}.")
        print("No b200_attn kernel runs and nothing is timed. This is the fallback, on the CPU.\n")
        check(SMALL, *SMALL.tensors(torch.device("cpu")))
        return

    print(f"GPU        {torch.cuda.get_device_name(gpu)}")
    inputs = bench.WAN.tensors(gpu)
    with b200_attn.strict():  # a fallback must not pass for the kernel
        check(bench.WAN, *inputs)
        race(bench.WAN, *inputs)


if __name__ == "__main__":
    main()
