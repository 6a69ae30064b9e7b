"""diffusers' models with and without a patch: bf16, published widths, random weights."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import diffusers
import torch
from torch import Tensor

import b200_attn
from b200_attn import _C
from b200_attn._core import sparsity
from b200_attn._selfcheck import errors
from b200_attn.integrations import diffusers_hunyuan_video15
from benchmarks.harness import EIGHT_BIT, EXACT, SDPA, Row, Run
from tests.support import denoisers
from tests.support.oracle import relative_l2

# The model, its options, and the speed-up that it should reach.
STEPS = {
    "Wan 1.3B, 480p": ("Wan", {}, 1.10),
    "HunyuanVideo, 35K tokens": ("HunyuanVideo", {"latent": (17, 68, 120)}, 1.20),
    "HunyuanVideo 1.5, 480p": ("HunyuanVideo 1.5", {}, 3.0),
}
PATCHES: dict[str, dict[str, str] | None] = {
    SDPA: None,
    EXACT: {},
    EIGHT_BIT: {"precision": EIGHT_BIT},
    "sparse": {"sparse": "sol"},
    "both": {"sparse": "sol", "precision": EIGHT_BIT},
}
SCHEDULE_TARGETS = {"sparse": 2.0, "both": 2.4}
WAN_14B_BLOCKS, TIMED_BLOCKS = 40, 3


def steps(run: Run) -> None:
    """One eager step of two blocks."""
    for label, (name, options, target) in STEPS.items():
        with run.row(label) as row:
            denoiser = denoisers.build(name, run.device, published=not run.is_tiny, **options)
            ours = {"patch": copy.deepcopy(denoiser)}
            if name == "HunyuanVideo 1.5":
                ours["processor"] = copy.deepcopy(denoiser)
                diffusers_hunyuan_video15.install(ours["processor"].model)
            stock = denoiser.step().double()
            with b200_attn.patch(ours["patch"].model):
                for way, each in ours.items():
                    b200_attn.stats(reset=True)
                    distance = relative_l2(each.step(), stock)
                    row.expect(distance <= denoisers.TOLERANCE, f"{way} is {distance:.2e} off")
                    served = b200_attn.stats().served
                    row.expect(served == each.attention_calls, f"{way} served {served} calls")
                row.ms = run.race(
                    {way: each.step for way, each in {SDPA: denoiser, **ours}.items()}
                )
            row.at_least("the speed-up", row.ms[SDPA] / min(row.ms[way] for way in ours), target)


def schedule(run: Run, is_compiled: bool = False) -> None:
    """Wan 14B's denoising loop at 720p, projected from a few blocks.

    The first block stays dense under a sparse patch. So the measured time of the others is counted
    as often as the real model has them.
    """
    pipeline = _wan(run, heads=40, ffn=13_824, blocks=TIMED_BLOCKS)
    if is_compiled:
        torch._dynamo.config.recompile_limit = 32  # one graph for stock, and up to four a patch
        pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
    generate = _generator(run, pipeline, height=720, width=1280)
    missing = (WAN_14B_BLOCKS - TIMED_BLOCKS) / (TIMED_BLOCKS - 1)
    stock_ms = None
    for name in PATCHES:
        with run.row(name, strict=False) as row, _patched(pipeline, name):
            _warm_up(row, name, generate)
            with _timing_later_blocks(pipeline.transformer) as spans:
                measured = _time(row, name, generate, 5, TIMED_BLOCKS, "latent")
            later = sum(start.elapsed_time(end) for start, end in spans)
            row.ms = {"measured": measured, "projected": measured + missing * later}
            if name == SDPA:
                stock_ms = row.ms["projected"]
            elif stock_ms and name in SCHEDULE_TARGETS:
                row.at_least("the speed-up", stock_ms / row.ms["projected"], SCHEDULE_TARGETS[name])


def compiled_schedule(run: Run) -> None:
    schedule(run, is_compiled=True)


def generation(run: Run) -> None:
    """All of Wan 1.3B at 480p for four steps, as when distilled, and the VAE's decoding."""
    blocks = run.sized(30, tiny=2)
    with torch.device(run.device):
        vae = diffusers.AutoencoderKLWan(**run.sized({}, tiny={"base_dim": 2, "num_res_blocks": 1}))
    pipeline = _wan(run, heads=12, ffn=8960, blocks=blocks, vae=_in_bf16(vae))
    generate = _generator(run, pipeline, height=480, width=832)
    generate(1, "pt")  # cuDNN plans the VAE's convolutions
    decode, starts = vae.decode, []

    def timed_decode(*args: Any, **kwargs: Any) -> Any:
        errors.wait_for(run.device)
        starts.append(time.perf_counter())
        return decode(*args, **kwargs)

    vae.decode = timed_decode
    for name in PATCHES:
        with run.row(name, strict=False) as row, _patched(pipeline, name):
            _warm_up(row, name, generate)
            whole = _time(row, name, generate, 4, blocks, "pt")
            row.ms = {"whole": whole, "decoding": 1000 * (time.perf_counter() - starts[-1])}


Generate = Callable[[int, str], Tensor]  # from the number of steps and the type of output


def _in_bf16(model: torch.nn.Module) -> Any:
    return torch.nn.Module.to(model.eval(), torch.bfloat16)  # diffusers' override warns


def _wan(run: Run, heads: int, ffn: int, blocks: int, vae: Any = None) -> Any:
    heads, ffn, text = run.sized((heads, ffn, 4096), tiny=(1, 16, 16))
    with torch.device(run.device):
        model = diffusers.WanTransformer3DModel(
            num_attention_heads=heads, ffn_dim=ffn, text_dim=text, num_layers=blocks
        )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, transformer=_in_bf16(model))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _generator(run: Run, pipeline: Any, **frame: int) -> Generate:
    tiny = {"height": 32, "width": 32, "num_frames": 5}
    size = run.sized({**frame, "num_frames": 81}, tiny=tiny)
    prompt = torch.randn(run.sized((1, 512, 4096), tiny=(1, 2, 16)), device=run.device).bfloat16()

    def generate(steps: int, output_type: str) -> Tensor:
        options = {"prompt_embeds": prompt, "guidance_scale": 1.0, "output_type": output_type}
        generator = torch.Generator(run.device).manual_seed(0)
        return pipeline(**size, **options, num_inference_steps=steps, generator=generator).frames

    return generate


def _patched(pipeline: Any, name: str) -> contextlib.AbstractContextManager:
    options = PATCHES[name]
    return contextlib.nullcontext() if options is None else b200_attn.patch(pipeline, **options)


def _asks(name: str, option: str) -> bool:
    return option in (PATCHES[name] or {})


def _warm_up(row: Row, name: str, generate: Generate) -> None:
    """Runs every kind of step once, and notes the share of the blocks that sparse calls keep."""
    forward, densities = _C.forward, []

    def recording(query: Tensor, *rest: Any) -> Any:
        # With Sol-Attn's setting a block_mask is written. The self-check's calls are short.
        if rest[-1] is not None and query.size(2) >= sparsity.LEAST_TOKENS:
            blocks = -(-query.size(2) // 64)
            kept = query.new_zeros(*query.shape[:2], blocks, blocks, dtype=torch.bool)
            forward(query, *rest[:7], kept, 64, 64, *rest[10:])
            densities.append(kept.float().mean().item())
        return forward(query, *rest)

    with mock.patch.object(_C, "forward", recording):
        generate(2 if _asks(name, "sparse") else 1, "latent")
    if densities:
        row.facts["density"] = sum(densities) / len(densities)


def _time(
    row: Row, name: str, generate: Generate, steps: int, blocks: int, output_type: str
) -> float:
    """Milliseconds by the wall clock. It is a fault unless just the right kernels ran."""
    b200_attn.stats(reset=True)
    torch.cuda.synchronize()
    start = time.perf_counter()
    row.expect(generate(steps, output_type).isfinite().all(), "the output is not finite")
    elapsed = 1000 * (time.perf_counter() - start)
    stats = b200_attn.stats()
    in_8_bits = sum(calls for kernel, calls in stats.kernels.items() if EIGHT_BIT in kernel)
    row.facts |= {"steps": steps, "kernels": stats.kernels}
    # Cross-attention has so few keys that it stays exact. One step and one block stay dense.
    sparse = (steps - 1) * (blocks - 1) * _asks(name, "sparse")
    row.expect(stats.served == 2 * steps * blocks * (name != SDPA), f"{stats.served} were served")
    row.expect(stats.sparse == sparse, f"{stats.sparse} calls were sparse, and not {sparse}")
    row.expect(in_8_bits >= steps * blocks * _asks(name, "precision"), f"{in_8_bits} had 8 bits")
    return elapsed


@contextlib.contextmanager
def _timing_later_blocks(model: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Gives the events before and after all blocks but the first, for each step."""
    spans = []

    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    class Marked(torch.nn.ModuleList):  # a hook on a compiled block would be compiled with it
        def __iter__(self) -> Iterator[torch.nn.Module]:
            first, *others = self.children()
            yield first
            start = mark()
            yield from others
            spans.append((start, mark()))

    blocks, model.blocks = model.blocks, Marked(model.blocks.children())
    try:
        yield spans
    finally:
        model.blocks = blocks
