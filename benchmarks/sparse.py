"""Sparse calls, with their planning and preparation, beside our dense call and other libraries.

Efficiency is the density times the dense call's time, over the call's own.
"""

import importlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import b200_attn
from b200_attn import masks
from benchmarks import harness
from benchmarks.harness import EIGHT_BIT, EXACT, LONG_TURN_MS, MIB, OURS, SDPA, Call, Row, Run
from benchmarks.shapes import BLOCKS, WAN, Shape
from tests.support import gpu, oracle, sol_oracle, video_inputs
from tests.support.oracle import Inputs

DENSE = "dense"
SOL = {EXACT: "sparse", EIGHT_BIT: "both"}
SOL_TARGETS = {EXACT: 3.3, EIGHT_BIT: 4.0}  # times our exact dense call
# Heads, tokens, and the rows and columns of a frame.
VIDEO_480P, VIDEO_720P = (12, 32_768, (30, 52)), (6, 75_600, (45, 80))
# The block size, the density, and the least efficiency.
TOP_K = [
    ((64, 64), 0.125, 0.78),
    ((64, 128), 0.125, 0.78),
    ((128, 64), 0.125, 0.85),
    ((64, 64), 0.05, 0.72),
    ((64, 64), 0.25, 0.78),
]
LATENT = (18, 32, 56)
# The tile and the window.
SLIDING = [((6, 8, 8), (1, 3, 3)), ((2, 8, 8), (3, 3, 3)), ((6, 8, 8), (3, 4, 3))]
_TURN_MS = 200.0  # a sparse call draws less power than the dense one, so the clock must settle


def sol(run: Run) -> None:
    with run.row("Sol-Attn") as row:
        inputs = _video(run, *VIDEO_480P)
        kept, _ = sol_oracle.routing(inputs.query, inputs.key, tau=1.0)
        last_head = (each[:, -1:] for each in (inputs.query, inputs.key, inputs.value, kept))
        expected, _ = sol_oracle.attention(*last_head)
        calls = {SDPA: harness.sdpa(inputs)}
        limits = {
            EXACT: oracle.ROW_TOLERANCE[torch.bfloat16],
            EIGHT_BIT: harness.EIGHT_BIT_TOLERANCE,
        }
        for precision, name in SOL.items():
            calls[precision] = row.checked(inputs, precision)
            calls[name] = partial(calls[precision], sparse=b200_attn.Sol(tau=1.0))
            # The median, since rounding may flip a block at the threshold in some rows.
            error = oracle.row_errors(calls[name]()[:, -1:], expected).median().item()
            row.expect(error <= limits[precision], f"{name} is {error:.2e} from its formulas")
        row.expect_eight_bits(calls[SOL[EIGHT_BIT]](), calls[SOL[EXACT]]())
        row.facts["density"] = _density(kept)
        row.ms = run.race(calls, LONG_TURN_MS)
        for precision, name in SOL.items():
            row.at_least(
                f"{name}, over dense", row.ms[EXACT] / row.ms[name], SOL_TARGETS[precision]
            )


def blocks(run: Run) -> None:
    with run.row("top-k") as row:
        video = _video(run, *VIDEO_480P)
        masked = {
            f"{size[0]} x {size[1]}, top {density:.1%}": (_top_k(video, density, size), target)
            for size, density, target in TOP_K
        }
        noise = Inputs(*map(torch.randn_like, (video.query, video.key, video.value)))
        at_random = replace(_top_k(video), block_mask=_top_k(noise).block_mask)
        _race_masks(run, row, video, {**masked, "64 x 64, random": (at_random, 0.64)})
    with run.row("top-k at 720p") as row:
        video = _video(run, *VIDEO_720P)
        _race_masks(run, row, video, {"64 x 64, top 12.5%, at 720p": (_top_k(video), 0.72)})
    with run.row("large blocks") as row:
        latent = run.sized(LATENT, tiny=(6, 8, 8))
        length = math.prod(latent)
        plain = Shape(1, run.sized(12, tiny=1), length, length).inputs(run.device)
        masked = {name: (each, 1 / 1.15) for name, each in _large_blocks(plain, latent).items()}
        _race_masks(run, row, plain, masked)
    with run.row("additions") as row:
        _additions(run, row)
    with run.row("block-causal attn_mask") as row:
        plain = run.inputs(WAN)
        chunk = torch.arange(plain.query.size(2), device=run.device) // 4680
        causal = replace(plain, attn_mask=chunk <= chunk[:, None])
        row.ms = run.race({DENSE: row.checked(plain), OURS: row.checked(causal)}, _TURN_MS)
        row.at_most("the time over dense", row.ms[OURS] / row.ms[DENSE], 0.68)
    with run.row("memory") as row:
        large = Shape(1, 40, 75_600, 75_600, mask=BLOCKS, kept=0.1, block_size=(64, 64))
        row.facts["mib"] = gpu.peak_beyond_results(row.checked(run.inputs(large))) / MIB
        row.at_most("MiB beyond the output", row.facts["mib"], 256)


def sparse_peers(run: Run) -> None:
    """The peers plan their masks beforehand, untimed. Our call plans its own each time."""
    with run.row("64 x 64, top 12.5%") as row:
        inputs = _top_k(_video(run, *VIDEO_480P))
        arguments = inputs.query, inputs.key, inputs.value, inputs.block_mask
        makers = {"FlexAttention": _flex}
        if (module := run.sparse_peers) is not None:
            makers[module] = lambda *args: importlib.import_module(module).contenders(*args)
        calls = {OURS: row.checked(inputs)}
        for source, make in makers.items():
            try:
                found = make(*arguments)
                errors = harness.sampled_errors(inputs, found)
            except Exception as error:  # another's compiler or kernel raises anything
                harness.note(f"{source} is left out: {error!r}")
                continue
            for name, distance in errors.items():
                if distance <= oracle.ROW_TOLERANCE[torch.bfloat16]:
                    calls[name] = found[name]
                else:
                    harness.note(f"{name} is left out: its error is {distance:.2e}")
        flops = 4 * inputs.query.numel() * inputs.key.size(2)
        row.facts["flops"] = flops * _density(inputs.block_mask)
        row.ms = run.race(calls, LONG_TURN_MS)
        if others := [ms for name, ms in row.ms.items() if name != OURS]:
            row.at_least("the speed-up over the fastest peer", min(others) / row.ms[OURS], 1)


def _flex(query: Tensor, key: Tensor, value: Tensor, kept: Tensor) -> dict[str, Call]:
    """Every kept block is given as a full one, which the compiled kernel does not mask."""
    counts = kept.sum(-1, dtype=torch.int32)
    indices = kept.int().argsort(dim=-1, descending=True, stable=True).int()
    block_mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts),
        torch.zeros_like(indices),
        counts,
        indices,
        BLOCK_SIZE=64,
        mask_mod=lambda batch, head, row, column: kept[batch, head, row // 64, column // 64],
    )
    tile = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4}  # its default tile exceeds a block
    options = {"block_mask": block_mask, "kernel_options": tile}
    compiled = torch.compile(flex_attention, dynamic=False)
    return {"FlexAttention": partial(compiled, query, key, value, **options)}


def _race_masks(
    run: Run, row: Row, plain: Inputs, masked: Mapping[str, tuple[Inputs, float]]
) -> None:
    """Each masked call comes with its least efficiency."""
    calls = {name: row.checked(inputs) for name, (inputs, _) in masked.items()}
    row.ms = run.race({DENSE: row.checked(plain), **calls}, _TURN_MS)
    row.facts = {"density": {}, "efficiency": {}}
    for name, (inputs, target) in masked.items():
        density = row.facts["density"][name] = _density(inputs.block_mask)
        efficiency = row.facts["efficiency"][name] = density * row.ms[DENSE] / row.ms[name]
        row.at_least(f"the efficiency of {name}", efficiency, target)


def _additions(run: Run, row: Row) -> None:
    """A mask of keys that leaves a quarter of the blocks ragged, as VSA's cubes do, and 8 bits."""
    video = _video(run, *VIDEO_480P)
    eighth, quarter = _top_k(video), _top_k(video, 0.25)
    is_ragged = torch.rand(video.key.size(2) // 64, 1, device=run.device) < 0.27
    live = torch.arange(64, device=run.device) < torch.where(is_ragged, 32, 64)
    calls = {
        "plain": row.checked(eighth),
        "ragged": row.checked(replace(eighth, attn_mask=live.view(1, 1, 1, -1))),
        **{precision: row.checked(quarter, precision) for precision in (EXACT, EIGHT_BIT)},
    }
    row.ms = run.race(calls, _TURN_MS)
    row.at_most("the time with a mask of keys", row.ms["ragged"] / row.ms["plain"], 1.05)
    row.at_least("the speed-up of 8 bits at 25%", row.ms[EXACT] / row.ms[EIGHT_BIT], 1.25)


def _large_blocks(plain: Inputs, latent: tuple[int, int, int]) -> dict[str, Inputs]:
    _, heads, length, _ = plain.query.shape
    device, count = plain.query.device, length // 128
    found = {}
    for tile, window in SLIDING:
        kept = masks.sliding_tiles(latent, tile, window, device=device).block_mask
        size = math.prod(tile)
        name = f"tiles of {tile}, window {window}"
        found[name] = replace(plain, block_mask=kept, block_size=(size, size))
    by_row = torch.full((count, 1), 0.05, device=device)
    by_row[-12:] = 1
    densities = {
        "random for each head": 0.12,
        "heads from 1% up to 100%": torch.logspace(-2, 0, heads, device=device).view(-1, 1, 1),
        "rows of 5%, the last 12 of 100%": by_row,
    }
    diagonal = torch.eye(count, dtype=torch.bool, device=device)
    for name, density in densities.items():
        drawn = torch.rand(heads, count, count, device=device) < density
        found[name] = replace(plain, block_mask=drawn | diagonal)
    return found


def _video(run: Run, heads: int, length: int, frame: tuple[int, int]) -> Inputs:
    sizes = run.sized((heads, length), tiny=(1, 640))
    return Inputs(*video_inputs.video(*sizes, frame, device=str(run.device)))


def _top_k(video: Inputs, density: float = 0.125, size: tuple[int, int] = (64, 64)) -> Inputs:
    kept = video_inputs.top_k(video.query, video.key, density, size)
    return replace(video, block_mask=kept, block_size=size)


def _density(block_mask: Tensor) -> float:
    return block_mask.float().mean().item()
