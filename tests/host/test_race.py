"""The self-check's race against SDPA, on simulated clocks, and what the drop-in makes of it."""

import itertools
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import b200_attn
from b200_attn import _torch
from b200_attn._kernels import devices, tuning_file
from b200_attn._selfcheck import race
from tests.support.plan import TUNINGS
from tests.support.tensors import qkv

KERNEL = "attention_bf16_d128"
REASON = f"SDPA was faster than sm_100a/{KERNEL} on this GPU"


def outcome(monkeypatch, ratio, disturb):
    """`disturb(milliseconds, index)` is what the race's call of that index is seen to take."""
    counter = itertools.count()
    monkeypatch.setattr(
        race, "time_each", lambda runs: [disturb(run(), next(counter)) for run in runs]
    )
    ticks = itertools.count(step=0.2)
    monkeypatch.setattr(race, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    return race.compare(lambda: ratio, lambda: 1.0)


@pytest.mark.parametrize(("ratio", "is_lost"), [(0.8, False), (1.03, False), (1.1, True)])
def test_a_clock_that_changes_at_any_time_changes_no_verdict(monkeypatch, ratio, is_lost):
    for change, (before, after) in itertools.product(range(80), [(4, 1), (1, 1.3)]):

        def clock(milliseconds, index, change=change, before=before, after=after):
            return milliseconds * (before if index < change else after)

        assert outcome(monkeypatch, ratio, clock).is_lost == is_lost


@pytest.mark.parametrize(
    ("ratio", "share", "is_lost"),
    [*((1.0, share, False) for share in (0.2, 0.5, 0.8, 1.0)), (1.1, 0.2, True)],
)
def test_other_work_on_the_gpu_changes_no_verdict(monkeypatch, ratio, share, is_lost):
    chance = random.Random(0)

    def interrupt(milliseconds, index):
        return milliseconds + (chance.uniform(1, 20) if chance.random() < share else 0)

    assert {outcome(monkeypatch, ratio, interrupt).is_lost for _ in range(100)} == {is_lost}


def test_an_open_race_is_run_again(monkeypatch):
    chance = random.Random(0)

    def busy_at_first(milliseconds, index):
        return milliseconds + chance.uniform(0, 20) * (index < 80)

    assert outcome(monkeypatch, 1.1, busy_at_first).is_lost


@pytest.fixture
def slow_b200(simulated_gpu):
    simulated_gpu.arch, simulated_gpu.times = 100, {KERNEL: 1.2}
    return simulated_gpu


def inputs(length=300, **options):
    return qkv(1, 1, length, length, 128, **options)


def test_the_patch_leaves_a_slower_kernels_calls_to_sdpa_and_says_so_once(slow_b200):
    slow_b200.times["attention_fp16_d128"] = 1.2
    tensors = inputs()
    expected = F.scaled_dot_product_attention(*tensors)
    with b200_attn.patch(), pytest.warns(UserWarning, match="b200_attn tune` may help") as caught:
        for _ in range(2):
            assert torch.equal(F.scaled_dot_product_attention(*tensors), expected)
        assert b200_attn.stats(reset=True).reasons == {REASON: 2}
        F.scaled_dot_product_attention(*inputs(dtype=torch.float16))
        F.scaled_dot_product_attention(*tensors, torch.ones(1, 300, dtype=torch.bool))
    assert len(caught) == 1
    assert b200_attn.stats().kernels == {f"sm_100a/{KERNEL}_masked": 1}
    assert b200_attn.explain(*tensors, patched=True).reason == REASON


def test_attention_and_strict_mode_keep_a_slower_kernel(slow_b200):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        b200_attn.attention(*inputs())
        with b200_attn.strict():
            b200_attn.sdpa(*inputs())
    assert b200_attn.stats().kernels == {f"sm_100a/{KERNEL}": 2}
    slow_b200.times.clear()  # too late: the verdict came before the first launch
    with pytest.warns(UserWarning, match="tune"):
        b200_attn.sdpa(*inputs())
    assert b200_attn.stats().reasons == {REASON: 1}


def test_a_faster_alternative_wins_back_the_calls_that_it_takes(slow_b200):
    tuning_file.store(devices.supported_gpu(torch.device("cpu")), torch.bfloat16, TUNINGS["pairs"])
    assert b200_attn.explain(*inputs(), patched=True).kernel == f"sm_100a/{KERNEL}_pairs"
    with pytest.warns(UserWarning, match="tune"):
        assert b200_attn.explain(*inputs(), is_causal=True, patched=True).reason == REASON


@pytest.mark.filterwarnings("ignore:b200_attn")
@pytest.mark.parametrize("is_slower", [False, True])
def test_one_compiled_graph_obeys_the_race_at_every_length(slow_b200, is_slower):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return graph

    if not is_slower:
        slow_b200.times.clear()
    torch.compiler.reset()
    compiled = torch.compile(b200_attn.sdpa, backend=backend, fullgraph=True, dynamic=True)
    for length in (300, 70, 600):
        compiled(*inputs(length))
    assert len(graphs) == 1
    assert b200_attn.stats().served == (0 if is_slower else 3)


def test_a_check_that_was_short_of_memory_still_races_before_the_first_launch(slow_b200):
    def no_memory_once(inputs, out, lse):
        del slow_b200.spoil
        raise torch.OutOfMemoryError

    slow_b200.spoil = no_memory_once
    with pytest.warns(UserWarning, match="tune"):
        for _ in range(2):
            b200_attn.sdpa(*inputs())
    assert b200_attn.stats().served == 0


def test_an_invalid_call_starts_no_race(slow_b200):
    query, key, value = inputs()
    with pytest.raises(ValueError, match="value"):
        b200_attn.sdpa(query, key, value[:, :, 1:])
    assert slow_b200.launches == []


def test_sdpas_math_backend_is_not_raced(slow_b200):
    with sdpa_kernel(SDPBackend.MATH):
        b200_attn.attention(*inputs())
    assert b200_attn.explain(*inputs(), patched=True)


def test_an_error_of_sdpas_is_not_laid_on_the_kernel(slow_b200, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    monkeypatch.setattr(_torch, "sdpa", broken)
    assert b200_attn.explain(*inputs(), patched=True)
