"""A masked 8-bit call goes to the exact kernel if it keeps too little."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import b200_attn
from tests.gpu.test_precision_api import BLOCKS, HEADS, LENGTH, counts, eight_bit
from tests.support.duals import DUALS, thresholds
from tests.support.gpu import architecture, assert_same_bits, in_several_waves, normal, run_pinned

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("has_eight_bits")]

SPARSE, DENSE = 0.03, 0.5  # at LENGTH, 8 bits pay from about a tenth


@pytest.mark.memcheck
@pytest.mark.parametrize("outcome", ["8bit", "exact"])
@pytest.mark.parametrize("enlarge", [replace, in_several_waves])
@pytest.mark.parametrize("case", DUALS, ids=str)
def test_it_gives_the_bits_of_the_chosen_kernel(case, enlarge, outcome):
    inputs = enlarge(case.build("cuda"))
    density = thresholds(inputs, architecture())[outcome]
    either, _ = run_pinned(inputs, precision="8bit", least_density=density)
    assert_same_bits(either, run_pinned(inputs, precision=outcome)[0])


def blocks(density):
    return {"block_mask": torch.rand(HEADS, BLOCKS, BLOCKS, device="cuda") < density}


def keys(density):
    return {"attn_mask": torch.arange(LENGTH, device="cuda")[None] < density * LENGTH}


def long_inputs(**mask):
    return normal(1, HEADS, LENGTH, LENGTH, **mask)


def expected(inputs, density):
    return run_pinned(inputs, precision="exact" if density == SPARSE else "8bit")[0][0]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("mask", [blocks, keys])
def test_the_mask_decides_with_no_wait(mask, is_compiled):
    torch.compiler.reset()
    attend = torch.compile(eight_bit, fullgraph=True) if is_compiled else eight_bit
    densities = SPARSE, DENSE, SPARSE
    calls = [long_inputs(**mask(density)) for density in densities]
    attend(**calls[0].arguments())
    counts()
    torch.cuda._sleep(2 * 10**9)  # cycles
    (slept := torch.cuda.Event()).record()
    results = [attend(**inputs.arguments()) for inputs in calls]
    assert not slept.query()
    assert counts() == (3, 0)
    assert_same_bits(results, list(map(expected, calls, densities)))


def test_a_cuda_graph_chooses_anew_at_each_replay():
    inputs, graph = long_inputs(**blocks(SPARSE)), torch.cuda.CUDAGraph()
    eight_bit(**inputs.arguments())
    counts()
    with torch.cuda.graph(graph):
        out = eight_bit(**inputs.arguments())
        with ThreadPoolExecutor(1) as pool:  # a wait for the GPU would spoil the capture
            assert pool.submit(b200_attn.stats).result().served == 1
    for density in (DENSE, SPARSE, DENSE):
        inputs.block_mask.copy_(blocks(density)["block_mask"])
        graph.replay()
        assert_same_bits(out, expected(inputs, density))


def test_two_streams_choose_apart():
    calls = {density: long_inputs(**blocks(density)) for density in (SPARSE, DENSE)}
    streams, results = {density: torch.cuda.Stream() for density in calls}, {}
    torch.cuda.synchronize()
    for _ in range(5):
        for density, inputs in calls.items():
            with torch.cuda.stream(streams[density]):
                results[density] = eight_bit(**inputs.arguments())
    torch.cuda.synchronize()
    for density, inputs in calls.items():
        assert_same_bits(results[density], expected(inputs, density))
