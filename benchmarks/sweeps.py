"""Seeded random calls near the points where a kernel, or 8 bits, begin to pay.

They are replayed from CUDA graphs, as when the host runs ahead in a model.
"""

import bisect
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median

import torch

import b200_attn
from b200_attn import _C
from b200_attn._kernels import devices, table
from b200_attn._selfcheck import race
from benchmarks import harness, shapes
from benchmarks.harness import EIGHT_BIT, EXACT, SDPA, Call, Run
from benchmarks.shapes import BLOCKS, SCATTERED, Shape
from tests.support.oracle import Inputs

PATCHED = "patch"
CALLS, SHORT_CALLS, EIGHT_BIT_CALLS = 320, 24, 240
_CALLS_PER_GRAPH = 4

# The ranges of a length. Each is as likely as another, so most calls lie near the patch's limits.
_Q_LENS = ((1, 128), (129, 512), (513, 1024), (1025, 2048), (2049, 4096), (4097, 8192))
_KV_LENS = ((1, 128), (129, 512), (513, 1024), (1025, 2048), (2049, 8192))
_SCORES = (2**21, 2**30)  # of a call: from a few microseconds to a millisecond
_BLOCK_SIZES = ((128, 128), (128, 128), (64, 64), (256, 256), (384, 384), (128, 64))
_MOST_KEYS = 2**18


def sweep(run: Run) -> None:
    """SDPA with and without a patch. Where the patch declines, the kernel races too."""
    for index, shape in enumerate(_awkward_calls(run)):
        _race_patch(run, index, shape)


def short_sweep(run: Run) -> None:
    """The first calls of `sweep` that a patch serves. The others replay SDPA's own kernel."""

    def is_served(shape: Shape) -> bool:
        return bool(b200_attn.explain(**run.inputs(shape).arguments(), patched=True))

    for index, shape in enumerate(islice(filter(is_served, _awkward_calls(run)), SHORT_CALLS)):
        _race_patch(run, index, shape)


def eight_bit_sweep(run: Run) -> None:
    """Calls with little more than the fewest keys for which the plan grants 8 bits.

    The precisions alternate replay by replay, as attention does with a model's other layers. That
    is harder on 8 bits than a long turn, in which their lower power buys them a higher clock.
    """
    rng, gpu = random.Random(run.seed), devices.supported_gpu(run.device)
    for index in range(run.sized(EIGHT_BIT_CALLS, tiny=4)):
        shape = _draw_near_eight_bits(rng, gpu)
        with run.row(f"{index}: {shape}") as row:
            inputs = run.inputs(shape)
            exact = row.checked(inputs)
            calls = {EXACT: exact, EIGHT_BIT: partial(exact, precision=EIGHT_BIT)}
            row.facts["left_exact"] = torch.equal(exact(), calls[EIGHT_BIT]())
            if not row.facts["left_exact"]:
                row.checked(inputs, EIGHT_BIT)
            graphs = [_as_graph(call) for call in calls.values()]
            (once_ms,) = race.time_each(graphs[:1])
            times = race.time_each(graphs * run.sized(max(5, round(40 / once_ms)), tiny=1))
            row.ms = {name: median(times[i::2]) / _CALLS_PER_GRAPH for i, name in enumerate(calls)}
            if not row.facts["left_exact"]:
                row.at_least("the speed-up", row.ms[EXACT] / row.ms[EIGHT_BIT], 1)


def _race_patch(run: Run, index: int, shape: Shape) -> None:
    with run.row(f"{index}: {shape}", strict=False) as row:
        inputs = run.inputs(shape)
        stock = harness.sdpa(inputs)
        stock()  # cuDNN cannot plan inside a graph
        graphs = {SDPA: _as_graph(stock)}
        row.facts["is_served"] = bool(b200_attn.explain(**inputs.arguments(), patched=True))
        with b200_attn.strict():
            kernel = row.checked(inputs)
            if not row.facts["is_served"]:
                graphs["kernel"] = _as_graph(kernel)
        with b200_attn.patch():
            graphs[PATCHED] = _as_graph(stock)
        times = run.race(graphs, 2.0)
        if times[SDPA] / times[PATCHED] < 0.98:  # close or lost: a longer reading counts
            times = run.race(graphs, 12.0)
        row.ms = {name: ms / _CALLS_PER_GRAPH for name, ms in times.items()}
        row.at_least("the speed-up", times[SDPA] / times[PATCHED], 0.95)


def _as_graph(call: Call) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_PER_GRAPH):
            call()
    return graph.replay


def _awkward_calls(run: Run) -> Iterator[Shape]:
    rng = random.Random(run.seed)
    for _ in range(run.sized(CALLS, tiny=4)):
        yield _draw_decoding(rng) if rng.random() < 0.1 else _draw_awkward(rng)


def _spread(rng: random.Random, least: float, most: float) -> float:
    return math.exp(rng.uniform(math.log(least), math.log(most)))


def _draw_decoding(rng: random.Random) -> Shape:
    """A step of a language model with grouped heads, such as one that rewrites a prompt."""
    kv_len = int(2 ** rng.uniform(6, 15))
    batch = min(rng.choice((1, 1, 4, 64)), 2**16 // kv_len)
    sizes = batch, rng.choice((16, 32, 64)), rng.choice((1, 1, 4)), kv_len, rng.choice((64, 128))
    return Shape(*sizes, mask=rng.choice((None, "keys, bool")), group=rng.choice((4, 8)))


def _draw_awkward(rng: random.Random) -> Shape:
    def length(ranges: tuple[tuple[int, int], ...]) -> int:
        unit = rng.choice((1, 1, 16, 64))
        return math.ceil(rng.randint(*rng.choice(ranges)) / unit) * unit

    q_len = length(_Q_LENS)
    kv_len = q_len if rng.random() < 0.4 else length(_KV_LENS)
    all_heads = min(_spread(rng, *_SCORES) / (q_len * kv_len), 2**20 / max(q_len, kv_len))
    heads = rng.choice([each for each in (4, 8, 12, 16, 24, 32, 40) if each <= max(all_heads, 4)])
    mask = rng.choice(shapes.MASKS) if rng.random() < 0.5 else None
    is_padding = mask is not None and mask.startswith(("keys", "dense padding"))
    return Shape(
        batch=max(1, int(all_heads / heads)),
        heads=heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=rng.choice((64, 128)),
        dtype=rng.choice((torch.bfloat16, torch.float16)),
        mask=mask,
        kept=rng.uniform(0.05, 1) if is_padding else 1.0,
        scores=rng.choice(shapes.SCORES) if rng.random() < 0.5 else None,
        causal=mask is None and rng.random() < 0.35,
        group=4 if rng.random() < 0.2 else 1,
    )


def _draw_near_eight_bits(rng: random.Random, gpu: devices.Gpu) -> Shape:
    while True:
        heads = rng.choice((1, 2, 3, 5, 8, 12, 16, 24, 32, 40))
        group = rng.choice([1] * 6 + [each for each in (2, 4, 8, 32) if heads % each == 0])
        mask = rng.choice((None, None, "keys, bool", SCATTERED, BLOCKS, BLOCKS))
        # The GPU's threshold is a little below a quarter of the tiles, or half of the keys.
        near = (0.15, 0.35) if mask == BLOCKS else (0.35, 0.65)
        shape = Shape(
            batch=rng.choice((1, 1, 2, 4)),
            heads=heads,
            q_len=int(_spread(rng, 128, 120_000)),
            kv_len=0,
            dtype=rng.choice((torch.bfloat16, torch.bfloat16, torch.float16)),
            mask=mask,
            kept=_spread(rng, *(near if rng.random() < 0.7 else (0.03, 0.35))),
            group=group,
            block_size=rng.choice(_BLOCK_SIZES),
        )
        is_enough = partial(_may_get_eight_bits, shape, gpu)
        fewest = bisect.bisect_left(range(_MOST_KEYS), True, key=is_enough)
        if fewest < _MOST_KEYS and shape.batch * heads * max(shape.q_len, fewest / group) <= 2**21:
            kv_len = int(fewest * _spread(rng, 1, 1.1))
            return replace(shape, kv_len=kv_len, kept=shape.kept if mask else 1.0)


def _may_get_eight_bits(shape: Shape, gpu: devices.Gpu, kv_len: int) -> bool:
    def outline(*sizes: int, dtype: torch.dtype = shape.dtype) -> torch.Tensor:
        return torch.empty(sizes, dtype=dtype, device="meta")

    key = outline(shape.batch, shape.heads // shape.group, kv_len, shape.head_dim)
    inputs = Inputs(outline(shape.batch, shape.heads, shape.q_len, shape.head_dim), key, key)
    if shape.mask == BLOCKS:
        inputs = replace(inputs, block_mask=outline(dtype=torch.bool), block_size=shape.block_size)
    elif shape.mask is not None:
        inputs = replace(inputs, attn_mask=outline(kv_len, dtype=torch.bool))
    preferences = table.DEFAULT, True, False, None
    index = _C.choose_kernel(gpu.arch, gpu.sm_count, *inputs.op_arguments(), *preferences)
    return table.VARIANTS[index].precision == EIGHT_BIT
