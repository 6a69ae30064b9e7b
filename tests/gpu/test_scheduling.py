"""Work is handed out at run time, and no bit may show who ran what.

Every call here has many waves, so its workers draw tickets from a counter.
"""

import math
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.support.gpu import assert_same_bits, normal, run, run_and_check
from tests.support.oracle import sample_rows

pytestmark = pytest.mark.gpu

_LENGTH, _HEADS = 4100, 26
_KINDS = ["dense", "causal", "split", "masked", "blocks_64", "blocks", "blocks_256", "packed"]


def fill_blocks(block_mask):
    """Each row of blocks gets a density of its own, mostly a low one."""
    density = torch.rand(*block_mask.shape[:-1], 1, device="cuda") ** 3
    return block_mask.copy_(torch.rand(block_mask.shape, device="cuda") < density)


def fill_offsets(offsets, total):
    offsets.copy_(torch.randint(total, offsets.shape, device="cuda").sort().values)
    offsets[0], offsets[-1] = 0, total
    return offsets


def refill(inputs, overflows):
    """New values and masks in the same tensors.

    `overflows` has tiles of every third head tried again, and items of every sixth redone.
    """
    for tensor in (inputs.query, inputs.key, inputs.value):
        tensor.normal_()
    if overflows:
        inputs.key[:, ::3, 5::1000] *= 100
        inputs.value[:, ::6, 5::1000] *= 1e22
    if inputs.block_mask is not None:
        fill_blocks(inputs.block_mask)
    if inputs.cu_seq_q is not None:
        fill_offsets(inputs.cu_seq_q, inputs.query.size(2))
        fill_offsets(inputs.cu_seq_k, inputs.key.size(2))
    return inputs


def many_waves(kind, overflows=False):
    if kind == "split":  # one item is left over after two waves
        sm_count = torch.cuda.get_device_properties().multi_processor_count
        return refill(normal(1, 2 * sm_count + 1, 128, _LENGTH), overflows)
    inputs = normal(1, _HEADS, _LENGTH, _LENGTH, is_causal=kind == "causal")
    if kind == "masked":
        chunks = torch.arange(_LENGTH, device="cuda") // 600
        inputs = replace(inputs, attn_mask=chunks <= chunks.unsqueeze(-1))
    if kind.startswith("blocks"):
        side = {"blocks_64": 64, "blocks": 128, "blocks_256": 256}[kind]
        count = math.ceil(_LENGTH / side)
        mask = torch.empty(_HEADS, count, count, dtype=torch.bool, device="cuda")
        inputs = replace(inputs, block_mask=mask, block_size=(side, side))
    if kind == "packed":
        cu_seq_q, cu_seq_k = torch.empty(2, 7, dtype=torch.int32, device="cuda")
        inputs = replace(inputs, cu_seq_q=cu_seq_q, cu_seq_k=cu_seq_k)
    return refill(inputs, overflows)


def capture(inputs):
    run(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, run(inputs)


def spoil(results):
    """So that what a later call leaves unwritten is not right by chance."""
    for result in results:
        result.fill_(math.nan)


each_kind = pytest.mark.parametrize("kind", _KINDS)


@each_kind
@pytest.mark.parametrize("overflows", [False, True], ids=["mild", "redo"])
def test_beside_kernels_that_hold_sms(kind, overflows):
    """The held SMs come free before the call, at several points in it, and after it."""
    inputs = many_waves(kind, overflows)
    run_and_check(inputs, rows=sample_rows(inputs.query.size(2), "cuda", count=16))
    expected = run(inputs)
    streams = [torch.cuda.Stream() for _ in range(4)]
    for cycles in (100_000, 300_000, 600_000, 5_000_000):
        torch.cuda._sleep(3_000_000)  # lets the host queue everything before any of it starts
        for index, stream in enumerate(streams, start=1):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles * index // len(streams))
        torch.cuda._sleep(20_000)  # lets those take their SMs
        actual = run(inputs)
        torch.cuda.synchronize()
        assert all(map(torch.equal, actual, expected))
        spoil(actual)


@pytest.mark.huge
def test_on_many_streams_at_once():
    problems = [many_waves(kind, overflows=index % 2 == 0) for index, kind in enumerate(_KINDS)]
    problems += problems[:1]  # two streams with the very same call
    expected = [run(inputs) for inputs in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda._sleep(30_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    results = [[] for _ in problems]
    for _ in range(3):
        for stream, inputs, repeats in zip(streams, problems, results, strict=True):
            with torch.cuda.stream(stream):
                repeats.append(run(inputs))
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert_same_bits(repeats, [wanted] * len(repeats))


@each_kind
def test_graph_replays_follow_new_values_masks_and_offsets(kind):
    inputs = many_waves(kind)
    graph, captured = capture(inputs)
    for overflows in (False, True, False):
        refill(inputs, overflows)
        graph.replay()
        spoil(captured)
        graph.replay()
        assert all(map(torch.equal, captured, run(inputs)))


@pytest.mark.parametrize("kinds", [("dense", "dense"), ("blocks", "packed"), ("causal", "masked")])
def test_two_graphs_replay_at_the_same_time(kinds):
    problems = [many_waves(kind, overflows=index == 0) for index, kind in enumerate(kinds)]
    expected = [run(inputs) for inputs in problems]
    graphs, captured = zip(*map(capture, problems), strict=True)
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(4):
        for results in captured:
            spoil(results)
        torch.cuda._sleep(3_000_000)
        for stream, graph in zip(streams, graphs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.replay()
                graph.replay()
        torch.cuda.synchronize()
        assert_same_bits(list(captured), expected)


@pytest.mark.huge
@pytest.mark.parametrize("side", [64, 128, 256])
def test_a_block_sparse_video(side):
    length, heads = 75_600, 5
    count = math.ceil(length / side)
    mask = fill_blocks(torch.empty(heads, count, count, dtype=torch.bool, device="cuda"))
    inputs = normal(1, heads, length, length, block_mask=mask, block_size=(side, side))
    inputs.query.mul_(2)
    inputs.value.add_(1)
    run_and_check(inputs, rows=sample_rows(length, "cuda", count=256))


@pytest.mark.huge
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_packed_videos(is_causal):
    lengths = [32_760, 77, 0, 18_001, 20_280]
    ends = list(accumulate(lengths))
    offsets = torch.tensor([0, *ends], dtype=torch.int32, device="cuda")
    corner = {"is_causal": is_causal, "lower_right": is_causal}
    inputs = normal(1, 5, ends[-1], ends[-1], cu_seq_q=offsets, cu_seq_k=offsets, **corner)
    inputs.value.add_(1)
    borders = offsets[1:-1].long()
    rows = torch.cat([sample_rows(ends[-1], "cuda", count=256), borders - 1, borders])
    run_and_check(inputs, rows=rows)
