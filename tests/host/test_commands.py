"""`python -m b200_attn` and the demo, with faults injected and GPU timing simulated."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from b200_attn._cli import bench, check, child, timing
from b200_attn._kernels import table
from b200_attn._selfcheck import race
from examples import demo
from tests.support import planted
from tests.support.launcher import ROOT

CPU = torch.device("cpu")
SMALL = bench.Shape("small", 1, 2, 100, 130, 64)


def faulty(device, variants):
    """Runs in the child. The head size picks the fault."""
    for variant in variants:
        yield "first"
        if variant.head_dim == 2:
            raise RuntimeError("illegal memory access\nand advice on debugging")
        yield variant.head_dim != 1


def pretend_table(monkeypatch, head_dims):
    """Hopper has these variants. The table also holds another GPU's variant, and a helper."""
    variants = [table.Features(torch.bfloat16, size, table.Masking.NONE, 0) for size in head_dims]
    kernels = [SimpleNamespace(arch=90, name=f"attention_bf16_d{size}") for size in head_dims]
    others = [SimpleNamespace(arch=100, name="attention"), SimpleNamespace(arch=90, name="helper")]
    monkeypatch.setattr(table, "KERNELS", kernels + others)
    monkeypatch.setattr(table, "VARIANTS", dict(enumerate([*variants, variants[0]])))


def test_check_reports_every_variant_whatever_befalls_the_others(
    simulated_gpu, monkeypatch, capsys
):
    pretend_table(monkeypatch, (64, 1, 2, 128))
    monkeypatch.setattr(check, "_check_each", faulty)
    assert not check.check_all(CPU, 300)
    report, limits, summary = capsys.readouterr().out.split("\n\n")
    assert "1.2e-02 in bfloat16 and 2.0e-03 in float16" in limits
    assert "1.0e-03 for its LSE" in limits
    assert [" ".join(line.split()) for line in report.splitlines()] == [
        *("FAILED sm_90a/attention_bf16_d1", "first"),
        *("FAILED sm_90a/attention_bf16_d2", "first", "RuntimeError: illegal memory access"),
    ]
    assert summary.startswith("2 of 4 variants passed.")


@pytest.fixture
def check_here(simulated_gpu, monkeypatch, capsys):
    """Checks the first variant and its alternatives in bf16, with no child. Gives the report."""
    monkeypatch.setattr(child, "run", planted.in_this_process)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 200 * 2**20)
    everything = table.variants_of
    kind = torch.bfloat16, 128, table.Masking.NONE
    monkeypatch.setattr(
        table,
        "variants_of",
        lambda arch: {
            index: each
            for index, each in everything(arch).items()
            if each[:3] == kind and each.precision == "exact"
        },
    )
    return lambda verbose=False: (check.check_all(CPU, 1, verbose), capsys.readouterr().out)


def test_check_runs_each_alternative_and_flags_a_wrong_one(simulated_gpu, check_here):
    def spoil(inputs, out, lse):
        if simulated_gpu.kernels[-1].endswith("single") and inputs.is_causal:
            out.neg_()

    simulated_gpu.spoil = spoil
    passed, report = check_here(verbose=True)
    assert not passed
    assert "ok     sm_90a/attention_bf16_d128\n" in report
    assert "FAILED sm_90a/attention_bf16_d128_single\n" in report
    assert report.count("<- WRONG") == 3
    assert report.count("video size, twice") == report.count("s and 200 MiB") == 2


@pytest.mark.parametrize(
    ("arch", "ratio", "remark"),
    [(90, 1.3, "TOO SLOW"), (100, 1.3, "tune` may help"), (100, 2.0, "TOO SLOW")],
)
def test_check_fails_a_build_that_is_much_too_slow(simulated_gpu, check_here, arch, ratio, remark):
    simulated_gpu.arch, simulated_gpu.times = arch, {"attention_bf16_d128": ratio}
    passed, report = check_here()
    assert passed == (remark != "TOO SLOW")
    assert report.count(remark) == 1


def test_check_is_short_when_all_is_well(check_here):
    passed, report = check_here()
    assert passed and report.startswith("2 of 2 variants passed.") and report.count("\n") == 1


def test_help_opens_with_an_example_and_integrations_are_attributes():
    program = "import b200_attn; help(b200_attn); b200_attn.integrations.flash_attn4.__all__"
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "b200_attn.patch(pipe)" in "".join(lines.splitlines()[:12])


def test_check_does_not_fail_a_build_for_a_busy_gpu(check_here, monkeypatch):
    monkeypatch.setattr(race, "compare", lambda ours, theirs: race.Outcome(0.3, 4.0))
    passed, report = check_here()
    assert passed
    assert "is the GPU busy?" in report


@pytest.mark.parametrize("command", [["-m", "b200_attn", "check"], [demo.__file__]])
def test_without_a_gpu_they_say_so(command):
    root = os.path.dirname(os.path.dirname(demo.__file__))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": root}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert "torch sees no NVIDIA GPU" in done.stdout, done.stderr
    assert done.returncode == (2 if "check" in command else 0)


@pytest.fixture
def every_call_takes_300_ms(monkeypatch):
    monkeypatch.setattr(timing, "_elapsed_ms", lambda run, calls: 300.0 * calls)


@pytest.mark.usefixtures("every_call_takes_300_ms")
def test_demo_names_the_kernel_and_fails_on_a_wrong_result(simulated_gpu, capsys):
    demo.check(SMALL, *SMALL.tensors(CPU))
    demo.race(SMALL, *SMALL.tensors(CPU))
    report = capsys.readouterr().out
    assert "served by sm_90a/attention_bf16_d64" in report
    assert "Speed-up   1.00x" in report
    simulated_gpu.spoil = lambda inputs, out, lse: out.neg_()
    with pytest.raises(SystemExit, match="WRONG"):
        demo.check(SMALL, *SMALL.tensors(CPU))
