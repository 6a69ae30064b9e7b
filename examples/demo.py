"""Runs attention at a video model's shape, checks it against float64, and times it beside SDPA.

With no GPU it runs the B200's kernel in the PTX interpreter instead. It needs a built checkout.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import b200_attn
from b200_attn._cli import bench, timing
from b200_attn._kernels import devices, table
from b200_attn._selfcheck import probes

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # tests/ is not installed
from tests.support import oracle, video_inputs

SMALL = bench.Shape("A small one", 1, 2, 500, 700, 128)
B200 = 100
TOLERANCE = probes.ROW_TOLERANCE[torch.bfloat16]


def check(shape: bench.Shape, query: Tensor, key: Tensor, value: Tensor) -> None:
    print(f"Shape      {shape.name}: bf16 {list(query.shape)}")
    print(f"Call       {b200_attn.explain(query, key, value)}")
    judge(b200_attn.attention(query, key, value), query, key, value)


def judge(out: Tensor, query: Tensor, key: Tensor, value: Tensor) -> None:
    error = probes.sampled_error(out, query, key, value, causal=False)
    print(f"Error      {error:.1e} against float64, worst sampled row (limit {TOLERANCE:.1e})")
    if not error <= TOLERANCE:
        sys.exit("The result is WRONG. Please report it, with `python -m b200_attn check`.")


def timed(calls: Mapping[str, Callable[[], Tensor]]) -> dict[str, float]:
    with tqdm(total=len(calls) * timing.ROUNDS, desc="Timing", leave=False, disable=None) as bar:
        return timing.race(calls, on_turn=bar.update)


def race(shape: bench.Shape, *tensors: Tensor) -> None:
    functions = {"b200_attn": b200_attn.attention, "SDPA": F.scaled_dot_product_attention}
    times = timed({name: partial(function, *tensors) for name, function in functions.items()})
    for name, ms in times.items():
        print(f"{name:<10} {ms:.2f} ms, {shape.tflops(ms):.0f} TFLOP/s")
    print(f"Speed-up   {times['SDPA'] / times['b200_attn']:.2f}x")


def approximate(shape: bench.Shape, device: torch.device) -> None:
    """Sol-Attn relies on a video's locality, so it would make nothing of plain noise."""
    tensors = video_inputs.video(shape.heads, shape.q_len, frame=(30, 52), device=str(device))
    exact = partial(b200_attn.attention, *tensors)
    calls = {
        "Exact": exact,
        "8 bits": partial(exact, precision="8bit"),
        "Sol": partial(exact, sparse=b200_attn.Sol()),
        "Both": partial(exact, sparse=b200_attn.Sol(), precision="8bit"),
    }
    print("\nThe approximations, on synthetic video-like inputs. A real model's will differ.")
    expected, times = exact().double(), timed(calls)
    for name, ms in times.items():
        difference = oracle.relative_l2(calls[name](), expected)
        gain = f", {times['Exact'] / ms:.2f}x exact, and {difference:.1%} from its result"
        print(f"{name:<10} {ms:.2f} ms{'' if name == 'Exact' else gain}")


def interpret(shape: bench.Shape) -> None:
    """The real launch plan, and the PTX from which the build made the B200's machine code."""
    from tests.support import interpreter

    if not any(kernel.arch == B200 for kernel in table.KERNELS):
        sys.exit(f"This build has no kernels for sm_{B200}a, so there is nothing to interpret.")
    print("The B200's kernel runs on the CPU, in our PTX interpreter.")
    print("Compiling the interpreter takes about a minute, the first time.\n", flush=True)
    tensors = shape.tensors(torch.device("cpu"))
    call = interpreter.plan_inputs(oracle.Inputs(*tensors), arch=B200)
    print(f"Shape      bf16 {list(call.query.shape)}, with {shape.kv_len} keys")
    print(f"Kernel     {table.name(call.kernel)}", flush=True)
    interpreter.run_plan(call, arch=B200)
    judge(call.out, *tensors)
    print("\nIt was interpreted, and not timed. This says nothing of its speed on a B200.")


def main() -> None:
    gpu = torch.device("cuda", 0)
    if (reason := devices.device_reason(gpu)) is not None:
        print(f"There is no supported GPU here: {reason}.")
        interpret(SMALL)
        return

    print(f"GPU        {torch.cuda.get_device_name(gpu)}")
    inputs = bench.WAN.tensors(gpu)
    with b200_attn.strict():  # a fallback must not pass for the kernel
        check(bench.WAN, *inputs)
        race(bench.WAN, *inputs)
        approximate(bench.WAN, gpu)


if __name__ == "__main__":
    main()
