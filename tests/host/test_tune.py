"""`python -m b200_attn tune`, on a simulated GPU with a simulated clock."""

import random
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from b200_attn._cli import bench, child, timing, tune
from b200_attn._kernels import devices, table, tuning_file
from tests.support import planted
from tests.support.plan import TUNINGS
from tests.support.simulated_gpu import SimulatedGpu

CPU = torch.device("cpu")
BF16 = torch.bfloat16


def simulate_timing(monkeypatch, gpu):
    """SDPA takes 10 ms, and a kernel takes that times its entry in `gpu.times`."""

    def readings(contenders, rounds):
        contenders["own"]()
        return {"own": [10 * gpu.times.get(gpu.kernels[-1], 1)] * rounds, "sdpa": [10] * rounds}

    monkeypatch.setattr(timing, "readings", readings)
    monkeypatch.setattr(tune, "SHAPE", bench.Shape("small", 1, 2, 300, 130, 128))


@pytest.fixture
def gpu(simulated_gpu, monkeypatch):
    simulate_timing(monkeypatch, simulated_gpu)
    monkeypatch.setattr(child, "run", planted.in_this_process)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    return simulated_gpu


def stored(dtype=BF16):
    """The name of the tuning that a new process would prefer."""
    return table.TUNING_NAMES[tuning_file.preferred(devices.supported_gpu(CPU), dtype)]


def store(tuning):
    tuning_file.store(devices.supported_gpu(CPU), BF16, TUNINGS[tuning])


def rows(capsys):
    """The report's lines, by their first word."""
    lines = (line.split() for line in capsys.readouterr().out.splitlines() if line)
    return {words[0]: " ".join(words[1:]) for words in lines}


def test_the_fastest_candidate_is_stored(gpu, capsys):
    gpu.arch = 100
    times = {"pairs": 0.9, "paced": 0.8, "polynomial": 2.0}
    gpu.times = {f"attention_fp16_d128_{name}": each for name, each in times.items()}
    assert tune.tune(CPU, torch.float16, 1)
    report = rows(capsys)
    assert report["paced"] == "8.00 0 10.00 1.250x (1.250 to 1.250)"
    assert [report[name].split()[0] for name in ("default", *times)] == [
        "10.00",
        "9.00",
        "8.00",
        "20.00",
    ]
    assert (stored(torch.float16), stored()) == ("paced", "default")


def test_a_new_run_replaces_a_choice_that_no_longer_wins(gpu):
    store("single")
    gpu.times = {"attention_bf16_d128_single": 0.99}
    assert tune.tune(CPU, BF16, 1)
    assert stored() == "default"


def in_the_small_calls(inputs):
    return inputs.is_causal


def under_load(inputs):
    return inputs.query.shape[1:3] == (2, 1016)


def in_the_timed_call(inputs):
    return inputs.key.size(2) == 130


@pytest.mark.parametrize("when", [in_the_small_calls, under_load, in_the_timed_call])
def test_a_wrong_candidate_is_reported_and_not_chosen_however_fast(gpu, capsys, when):
    def spoil(inputs, out, lse):
        if gpu.kernels[-1].endswith("single") and when(inputs):
            out.mul_(1.05)

    store("single")
    gpu.spoil, gpu.times = spoil, {"attention_bf16_d128_single": 0.1}
    assert not tune.tune(CPU, BF16, 1)
    assert rows(capsys)["single"].startswith("FAILED: wrong in")
    assert stored() == "default"


def test_a_wrong_default_is_not_chosen_either(gpu):
    gpu.spoil = lambda inputs, out, lse: gpu.kernels[-1].endswith("single") or out.neg_()
    gpu.times = {"attention_bf16_d128_single": 2.0}
    assert not tune.tune(CPU, BF16, 1)
    assert stored() == "single"
    gpu.spoil = lambda inputs, out, lse: out.neg_()
    assert not tune.tune(CPU, BF16, 1)
    assert list(tuning_file._folder().iterdir()) == []


def test_running_out_of_memory_chooses_nothing(gpu, capsys):
    def spoil(inputs, out, lse):
        if not gpu.kernels[-1].endswith("single"):
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpu.spoil = spoil
    assert not tune.tune(CPU, BF16, 1)
    assert rows(capsys)["default"].startswith("not timed")
    assert not tuning_file._folder().exists()


def test_a_cache_that_cannot_be_written_is_reported(gpu, capsys):
    tuning_file._folder().write_text("")  # permissions would not stop root
    gpu.times = {"attention_bf16_d128_single": 0.5}
    assert not tune.tune(CPU, BF16, 1)
    assert "cannot be written" in capsys.readouterr().out
    assert stored() == "default"


def test_fa4_is_timed_if_it_is_installed_and_runs(gpu, monkeypatch, capsys):
    package = SimpleNamespace(__spec__=ModuleSpec("flash_attn", None), __path__=[])
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.delitem(sys.modules, "flash_attn.cute", raising=False)
    assert tune.tune(CPU, BF16, 1)
    assert rows(capsys)["FA4"].startswith("left out: ModuleNotFoundError")

    shapes = []
    fa4 = SimpleNamespace(flash_attn_func=lambda query, key, value: shapes.append(query.shape))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", fa4)
    assert tune.tune(CPU, BF16, 1)
    assert rows(capsys)["FA4"].startswith("10.00")
    assert shapes == [(1, 300, 2, 128)]


def simulate_in_a_child(monkeypatch):
    gpu = SimulatedGpu()
    gpu.install(monkeypatch)
    simulate_timing(monkeypatch, gpu)


def test_candidates_that_trap_or_hang_in_their_child_are_reported(
    simulated_gpu, monkeypatch, capsys
):
    faults = {"default": planted.trapping, "single": planted.hanging}
    work = partial(planted.try_candidate, faults, simulate_in_a_child)
    monkeypatch.setattr(tune, "_try_candidate", work)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    store("single")
    assert not tune.tune(CPU, BF16, 4)
    report = rows(capsys)
    assert report["default"].startswith("FAILED: RuntimeError")
    assert report["single"] == "FAILED: stopped after 4 s without an answer"
    assert stored() == "default"


def noisy(chance, milliseconds, noise):
    """A child's timing, on a clock of its own."""
    clock = chance.uniform(0.8, 1.2)
    own, sdpa = (
        [each * clock * chance.gauss(1, noise) for _ in range(tune.ROUNDS)]
        for each in (milliseconds, 10)
    )
    return tune.Timing(own, sdpa)


@pytest.mark.parametrize(
    ("milliseconds", "noise", "share"), [(10, 0.01, 0), (10, 0.1, 0), (9.9, 0, 0), (9.6, 0.005, 1)]
)
def test_neither_noise_nor_drift_chooses(milliseconds, noise, share):
    chance = random.Random(0)
    winners = [
        tune.winner({0: noisy(chance, 10, noise), 1: noisy(chance, milliseconds, noise)})
        for _ in range(1000)
    ]
    assert sum(winners) / 1000 == pytest.approx(share, abs=0.01)
