"""The same bits every time: on any stream, from any thread, and under CUDA graphs."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support.cases import VARIANTS
from tests.support.gpu import (
    assert_same_bits,
    build,
    in_several_waves,
    normal,
    run,
    run_module,
)

pytestmark = pytest.mark.gpu

# Between them these use every kernel and every kind of scratch memory.
_MIXED_CASES = [
    "ragged-bf16_d128",
    "split_long-fp16_d64",
    "jump_split_with_mask-bf16_d128",
    "overflow_split_past_hole-bf16_d128",
    "padding_dense-bf16_d64",
    "blocks_split-bf16_d128",
    "packed_70_sequences-bf16_d128",
    "mask_blocks_100-bf16_d64",
]


def varied(variant, kind):
    """Enough work for several waves, or, in "few tiles", less than one."""
    shape = (1, 3, 1500, 12_000) if kind == "few tiles" else (2, 13, 4100, 4100)
    inputs = normal(*shape, variant.head_dim, variant.dtype, is_causal=kind == "causal")
    if kind == "hostile":
        inputs.key[:, ::3, 100] *= 100  # for second tries
        inputs.value[:, ::4, 200] = torch.finfo(variant.dtype).max  # and in bf16 for redos
    if kind == "masked":
        blocks = torch.rand(41, 41, device="cuda") < 0.5
        mask = blocks.repeat_interleave(100, dim=0).repeat_interleave(100, dim=1)
        inputs = replace(inputs, attn_mask=mask)
    return inputs


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "hostile", "few tiles"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_repeatable(variant, kind):
    inputs = varied(variant, kind)
    first = run(inputs)
    for _ in range(10):
        again = run(inputs)
        assert all(map(torch.equal, again, first))
        for result in again:
            result.fill_(math.nan)  # the allocator will hand this memory to a later call


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
@pytest.mark.parametrize("name", _MIXED_CASES)
def test_scratch_memory_needs_no_initial_value(name, byte):
    inputs = build(name)
    expected = run(inputs)
    torch.cuda.empty_cache()
    # Blocks of both of the allocator's size classes, which it keeps when they are freed.
    sizes = [2**27] + [2**19] * 32 + [2**10] * 256
    dirty = [torch.full((size,), byte, dtype=torch.uint8, device="cuda") for size in sizes]
    del dirty
    assert_same_bits(run(inputs), expected)


def test_back_to_back_calls_see_each_others_output():
    """A launch may overlap the one before it, but must not read until that one has finished."""
    inputs = normal(1, 3, 3000, 3000, scale=1.0)

    def chain(between_calls):
        value = inputs.value
        for _ in range(6):
            value, _ = run(replace(inputs, value=value))
            between_calls()
        return value

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)  # lets the host queue every launch before the first one starts
    assert_same_bits(chain(lambda: None), expected)


@pytest.mark.parametrize("name", _MIXED_CASES)
def test_runs_on_the_current_stream(name):
    inputs = build(name)
    expected = run(inputs)
    late = replace(inputs, value=torch.zeros_like(inputs.value))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would read the zeros
        late.value.copy_(inputs.value)
        actual = run(late)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_first_cuda_action_of_a_new_thread():
    inputs = build("jump_split_with_mask-bf16_d128")
    expected = run(inputs)
    run(inputs)  # leaves free blocks behind, so that the allocator does not bind a context for us
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run, inputs).result(), expected)


def test_concurrent_threads_and_streams():
    problems = [build(name) for name in _MIXED_CASES]
    problems += [in_several_waves(problems[0]), in_several_waves(problems[-1])]
    expected = [run(inputs) for inputs in problems]
    torch.cuda.synchronize()

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run(inputs) for _ in range(8)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert_same_bits(repeats, [wanted] * len(repeats))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    inputs = normal(1, 2, 300, 3000)
    moved = {name: getattr(inputs, name).to("cuda:1") for name in ("query", "key", "value")}
    actual = run(replace(inputs, **moved))
    assert torch.cuda.current_device() == 0
    assert_same_bits([result.to("cuda:0") for result in actual], run(inputs))


@pytest.mark.parametrize(
    ("shape", "mask_rows"),
    [
        pytest.param((1, 4, 1000, 1000), 1, id="key_mask"),
        pytest.param((1, 4, 1000, 1000), 1000, id="dense_mask"),
        pytest.param((1, 1, 200, 9000), None, id="split"),
        pytest.param((3, 25, 1000, 1000), None, id="several_waves"),
    ],
)
def test_graph_replays_follow_new_values(shape, mask_rows):
    kv_len = shape[3]
    mask = (
        torch.ones(1, 1, mask_rows, kv_len, dtype=torch.bool, device="cuda") if mask_rows else None
    )
    inputs = normal(*shape, attn_mask=mask)
    run(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(inputs)

    # The second replay overflows and is redone, of which the later ones must keep no trace.
    for kept_keys, size in ((300, 1), (900, 100), (0, 1), (kv_len, 1)):
        for tensor in (inputs.query, inputs.key, inputs.value):
            tensor.normal_()
        inputs.key[:, :, 5] *= size
        inputs.value[:, :, 5] *= float(size) ** 18
        if mask is not None:
            mask.copy_(torch.arange(kv_len, device="cuda") < kept_keys)
        graph.replay()
        assert_same_bits(captured, run(inputs))


def test_graph_capture_as_the_first_call_of_a_process(monkeypatch):
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", "0")  # on Blackwell it would ask for a warm-up
    assert "replayed" in run_module("tests.gpu.capture_first")
