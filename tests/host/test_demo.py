"""The demo's interpreted kernel, and its approximations with the launch simulated."""

import re

import pytest
import torch

from b200_attn._cli import bench, timing
from examples import demo
from tests.support import interpreter


def test_with_no_gpu_it_interprets_the_b200s_kernel(monkeypatch, capsys):
    monkeypatch.setattr(demo.devices, "device_reason", lambda device: "there is none")
    demo.main()
    printed = capsys.readouterr().out
    assert "sm_100a/attention_bf16_d128" in printed
    assert 0 < float(re.search(r"Error +(\S+)", printed)[1]) <= demo.TOLERANCE
    assert "interpreted, and not timed" in printed


def test_a_wrong_interpreted_result_fails(monkeypatch):
    monkeypatch.setattr(interpreter, "run_plan", lambda call, arch: call.out.zero_())
    with pytest.raises(SystemExit, match="WRONG"):
        demo.interpret(demo.SMALL)


def test_each_approximation_has_its_time_and_difference(pinned_gpu, monkeypatch, capsys):
    times = {"Exact": 8.0, "8 bits": 4.0, "Sol": 2.0, "Both": 1.0}
    monkeypatch.setattr(timing, "race", lambda calls, on_turn: times)
    pinned_gpu.spoil = lambda inputs, out, lse: out.mul_(1 + ("8bit" in pinned_gpu.kernels[-1]))
    demo.approximate(bench.Shape("small", 1, 1, 640, 640, 128), torch.device("cpu"))
    printed = capsys.readouterr().out
    assert "8 bits     4.00 ms, 2.00x exact, and 100.0% from" in printed
    assert float(re.search(r"Sol +2.00 ms, 4.00x exact, and (\S+)%", printed)[1]) > 0
