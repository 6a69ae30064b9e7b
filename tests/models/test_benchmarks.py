"""Every benchmark at tiny sizes, with the launch and the clock simulated, and the report."""

import contextlib
import itertools
import json
import shutil
from importlib.util import find_spec

import pytest
import torch

from b200_attn._cli import timing
from b200_attn._core import sparsity
from b200_attn._selfcheck import admission
from benchmarks import __main__ as command
from benchmarks import models, report
from tests.support.launcher import ROOT


class Event:
    """A millisecond passes between any two."""

    clock = itertools.count()

    def __init__(self, enable_timing): ...

    def synchronize(self): ...

    def record(self):
        self.time = next(self.clock)

    def elapsed_time(self, end):
        return end.time - self.time


class Graph:
    def replay(self): ...


def call_each_once(calls, **options):
    for call in calls.values():
        call()
    return dict.fromkeys(calls, 1.0)


@pytest.fixture
def measure(pinned_gpu, monkeypatch, tmp_path):
    def round_as_8_bits(inputs, out, lse):
        if "_8bit" in pinned_gpu.kernels[-1]:
            out.mul_(1.01)

    pinned_gpu.spoil = round_as_8_bits
    memory = {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 2**20}
    for name, stand_in in {
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": contextlib.nullcontext,
        "synchronize": lambda: None,
        "reset_peak_memory_stats": lambda: None,
        "memory_stats": lambda: memory,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda *packed: None)
    monkeypatch.setattr(timing, "race", call_each_once)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", 8)
    monkeypatch.setenv(admission.SWITCH, "0")

    def measure(*names, least_tflops=0, **settings):
        path = tmp_path / "figures.json"
        tiny = {"device": torch.device("cpu"), "is_tiny": True}
        command.measure(names, path, least_tflops, **tiny, **settings)
        return json.loads(path.read_text())

    return measure


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs" / "performance.md", tmp_path / "docs")
    (tmp_path / "README.md").write_text("<!-- figures: headlines -->\n<!-- end of figures -->\n")
    return tmp_path


def faults(figures):
    rows = [(name, *row) for name, each in figures.items() for row in each["rows"].items()]
    return {(name, label): row["faults"] for name, label, row in rows if row["faults"]}


def test_every_section_runs_and_fills_its_part_of_the_docs(measure, checkout, monkeypatch):
    monkeypatch.setattr(models, "STEPS", {"Wan": ("Wan", {}, 1)})  # the others take seconds
    left_out = {"compiled_schedule", "training_sweep"} | (
        set() if find_spec("peft") else {"training"}
    )
    figures = measure(*(name for name in command.SECTIONS if name not in left_out))
    assert faults(figures) == {}
    assert all(section["rows"] for section in figures.values())
    assert "FlexAttention" in figures["sparse_peers"]["rows"]["64 x 64, top 12.5%"]["ms"]

    report.publish(figures, checkout)
    pages = [(checkout / page).read_text() for page in report.PAGES]
    assert "| 8 bits and sparse | 1.00x |" in pages[0]
    assert pages[1].count("-->\n<!-- end") == ("training" in left_out)
    assert (checkout / report.CHART).stat().st_size > 0


def test_a_wrong_result_is_a_fault_that_is_not_published(measure, pinned_gpu, checkout):
    pinned_gpu.spoil = lambda inputs, out, lse: out.mul_(1.1 if inputs.is_causal else 1)
    figures = measure("dense")
    assert list(faults(figures)) == [("dense", "Causal, 8K")]
    report.publish(figures, checkout)
    page = (checkout / "docs" / "performance.md").read_text()
    assert "Causal, 8K" not in page
    assert "Geometric mean of these 10" in page


def test_exact_results_do_not_pass_for_8_bits(measure, pinned_gpu):
    pinned_gpu.is_pinned = False
    assert "the exact kernel ran" in faults(measure("sol"))["sol", "Sol-Attn"][0]


def test_a_section_survives_the_failure_of_another_and_joins_the_file(measure, monkeypatch):
    measure("host_time")
    monkeypatch.setattr("benchmarks.kernels.dense", lambda run: 1 / 0)
    figures = measure("dense", "eight_bit")
    assert list(figures) == ["host_time", "dense", "eight_bit"]
    assert list(faults(figures)) == [("dense", "The section")]


def test_a_slow_gpu_stops_the_run(measure, pinned_gpu):
    with pytest.raises(SystemExit, match="throttled"):
        measure("dense", least_tflops=400)
    assert not pinned_gpu.launches


def test_only_the_right_peers_of_a_module_race(measure, monkeypatch, tmp_path):
    (tmp_path / "my_peers.py").write_text(
        "from functools import partial\n"
        "import b200_attn\n"
        "def contenders(q, k, v, block_mask):\n"
        "    dense = partial(b200_attn.attention, q, k, v)\n"
        "    return {'wrong': dense, 'right': partial(dense, block_mask=block_mask, block_size=64)}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("benchmarks.sparse._flex", lambda *arguments: 1 / 0)
    (row,) = measure("sparse_peers", sparse_peers="my_peers")["sparse_peers"]["rows"].values()
    assert list(row["ms"]) == ["b200_attn", "right"]
