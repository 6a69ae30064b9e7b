"""Wan 14B's denoising loop at 720p, with stock SDPA and under `patch(pipe, sparse="sol")`.

bf16, published widths, random weights, a few blocks, no guidance. One block of these few is the
dense first layer, against one of 40 in the real model. So the last columns count the other blocks'
measured time as often as the real model has them. Random weights do not route as real ones do: see
the density.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import diffusers
import torch

import b200_attn
from b200_attn import _C
from b200_attn._core import sparsity
from benchmarks import harness
from benchmarks.baselines import EIGHT_BIT, EXACT
from benchmarks.table import against_target, print_table

DEVICE = "cuda"
WIDTHS = {"num_attention_heads": 40, "ffn_dim": 13_824}
VIDEO = {"height": 720, "width": 1280, "num_frames": 81}
REAL_BLOCKS = 40
TARGETS = {EXACT: 2.0, EIGHT_BIT: 2.4}


def build(blocks: int) -> tuple[Any, Callable[[int], torch.Tensor]]:
    with torch.device(DEVICE):
        model = diffusers.WanTransformer3DModel(**WIDTHS, num_layers=blocks)
        prompt = torch.randn(1, 512, 4096).bfloat16()
    torch.nn.Module.to(model.eval(), torch.bfloat16)  # diffusers' override warns
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer=model)
    pipeline.set_progress_bar_config(disable=True)

    def generate(steps: int) -> torch.Tensor:
        options = {"prompt_embeds": prompt, "guidance_scale": 1.0, "output_type": "latent"}
        generator = torch.Generator(DEVICE).manual_seed(0)
        return pipeline(**VIDEO, **options, num_inference_steps=steps, generator=generator).frames

    return pipeline, generate


def densities(run: Callable[[], object]) -> list[float]:
    """The share of the blocks that each sparse call of a run keeps."""
    forward, found = _C.forward, []

    def recording(query: torch.Tensor, *rest: Any) -> Any:
        # With Sol-Attn's setting a block_mask is written. The self-check's calls are short.
        if rest[-1] is not None and query.size(2) >= sparsity.LEAST_TOKENS:
            blocks = -(-query.size(2) // 64)
            kept = query.new_empty(*query.shape[:2], blocks, blocks, dtype=torch.bool)
            forward(query, *rest[:7], kept, 64, 64, *rest[10:])
            found.append(kept.float().mean().item())
        return forward(query, *rest)

    with mock.patch.object(_C, "forward", recording):
        run()
    return found


def timed(run: Callable[[], torch.Tensor], model: Any) -> dict[str, float]:
    """The seconds of a run, and those that it would take with `REAL_BLOCKS`."""
    events = []

    def mark() -> None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    class Marked(torch.nn.ModuleList):  # a hook on a compiled block would be compiled with it
        def __iter__(self) -> Iterator[torch.nn.Module]:
            first, *others = self.children()
            yield first
            mark()
            yield from others
            mark()

    blocks = model.blocks = Marked(model.blocks.children())
    torch.cuda.synchronize()
    start = time.perf_counter()
    assert run().isfinite().all()
    seconds = time.perf_counter() - start
    model.blocks = torch.nn.ModuleList(blocks.children())
    others = sum(a.elapsed_time(b) for a, b in zip(events[::2], events[1::2], strict=True)) / 1000
    missing = (REAL_BLOCKS - len(blocks)) / (len(blocks) - 1)
    return {"s": seconds, "s with all blocks": seconds + missing * others}


def measure(options: Any) -> dict[str, dict[str, float]]:
    pipeline, generate = build(options.blocks)
    if options.compiled:
        torch._dynamo.config.recompile_limit = 16  # one graph for stock, and four for each patch
        pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
    rows = {}
    for name in ("SDPA", *TARGETS):
        with contextlib.ExitStack() as stack:
            if name != "SDPA":
                stack.enter_context(b200_attn.patch(pipeline, sparse="sol", precision=name))
            kept = densities(lambda: generate(1 if name == "SDPA" else 2))  # noqa: B023
            b200_attn.stats(reset=True)
            rows[name] = timed(lambda: generate(options.steps), pipeline.transformer)
        if name != "SDPA":
            print(f"{name}\n{b200_attn.stats()}\n")
            sparse_steps = options.steps + -options.steps // 5
            assert b200_attn.stats().sparse == sparse_steps * (options.blocks - 1)
            rows[name]["density"] = sum(kept) / len(kept)
    return rows


def table_row(name: str, row: dict[str, float], stock: dict[str, float]) -> dict[str, object]:
    speed_up = stock["s with all blocks"] / row["s with all blocks"]
    return {
        "Wan 14B, 720p": name if row is stock else f"Sol-Attn, {name}",
        "density": "" if row is stock else f"{row['density']:.3f}",
        "s": f"{row['s']:.2f}",
        "speed-up": f"{stock['s'] / row['s']:.2f}x",
        f"s for {REAL_BLOCKS} blocks": f"{row['s with all blocks']:.1f}",
        f"speed-up for {REAL_BLOCKS}": f"{speed_up:.2f}x",
        "target": "" if row is stock else against_target(speed_up, TARGETS[name]),
    }


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument(
        "--blocks", type=int, default=3, choices=range(2, REAL_BLOCKS + 1), metavar="N"
    )
    parser.add_argument("--steps", type=int, default=10, help="of which the first fifth is dense")
    parser.add_argument("--compiled", action="store_true", help="compile the blocks")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    with harness.running("sparse_schedule", options) as benchmark:
        rows = benchmark.results["rows"] = measure(options)
        print_table([table_row(name, row, rows["SDPA"]) for name, row in rows.items()])


if __name__ == "__main__":
    main()
