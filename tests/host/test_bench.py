"""`python -m b200_attn bench`, with the launch simulated and the other libraries imitated."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from b200_attn import Sol
from b200_attn.__main__ import main
from b200_attn._cli import bench, peers, timing

CPU = torch.device("cpu")
SMALL = bench.Shape("small", 1, 2, 100, 130, 64)
SQUARE = replace(SMALL, q_len=130)


@pytest.fixture(autouse=True)
def _timed_by_place(simulated_gpu, monkeypatch):
    """The contenders take 1, 2, 3 ... ms, and no other library is installed."""
    monkeypatch.setattr(timing, "race", lambda calls: {name: 1 + i for i, name in enumerate(calls)})
    for module in ("flash_attn_interface", "flash_attn.cute", "sageattention"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture
def libraries(monkeypatch):
    def attend(tensors, causal, scale):
        tensors = (each.transpose(1, 2) for each in tensors)
        return F.scaled_dot_product_attention(*tensors, is_causal=causal, scale=scale).transpose(
            1, 2
        )

    def flash_3(q, k, v, softmax_scale=None, causal=False):
        return attend((q, k, v), causal, softmax_scale)

    def flash_4(q, k, v, softmax_scale=None, causal=False):
        return attend((q, k, v), causal, softmax_scale), None

    def sage(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
        assert tensor_layout == "NHD"
        return 1.1 * attend((q, k, v), is_causal, sm_scale)

    modules = {
        "flash_attn_interface": SimpleNamespace(flash_attn_func=flash_3),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=flash_4),
        "sageattention": SimpleNamespace(sageattn=sage),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules


def rows(report):
    """Each other contender's error, and our speed-up over it."""
    found = re.findall(r"^  (\S.*?) +[\d.]+ +\d+ +(\S+) +([\d.]+)x$", report, re.MULTILINE)
    return {name: (float(error), float(speed_up)) for name, error, speed_up in found}


def test_it_names_sdpa_s_backend_and_flags_a_wrong_result(simulated_gpu, capsys):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert bench.bench(CPU, [SMALL])
    report = capsys.readouterr().out
    assert list(rows(report)) == ["SDPA (MATH)"]
    assert report.count("is left out: it is not installed") == 3
    simulated_gpu.spoil = lambda inputs, out, lse: out.neg_()
    assert not bench.bench(CPU, [SMALL])
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("causal", [False, True])
def test_installed_libraries_race_and_show_their_errors(libraries, causal, capsys):
    assert bench.bench(CPU, [replace(SQUARE, causal=causal)])
    found = rows(capsys.readouterr().out)
    assert [found[name][1] for name in peers.NAMES] == [3, 4, 5]
    assert max(found["FA3"][0], found["FA4"][0]) < 0.01
    assert found["Sage"][0] == pytest.approx(0.1, abs=0.02)


def test_a_library_that_cannot_race_is_left_out_with_the_reason(libraries, simulated_gpu, capsys):
    assert bench.bench(CPU, [replace(SMALL, causal=True)])
    assert capsys.readouterr().out.count("its causal mask is not SDPA's") == 3

    libraries["sageattention"].sageattn = lambda *args, **kwargs: 1 / 0
    assert bench.bench(CPU, [SMALL])
    assert "Sage is left out: ZeroDivisionError" in capsys.readouterr().out

    simulated_gpu.arch = 100
    with pytest.raises(peers.LeftOut, match="for Hopper only"):
        peers.load("FA3", simulated_gpu.find_gpu(CPU))


@pytest.mark.parametrize(
    ("kind", "mask_dtype", "rows_of_mask"),
    [
        ("padding", torch.bool, 1),
        ("additive", torch.float16, 1),
        ("dense", torch.bool, 100),
        ("bias", torch.float16, 100),
    ],
)
def test_the_dtype_and_mask_reach_the_kernel_and_sdpa(
    libraries, simulated_gpu, kind, mask_dtype, rows_of_mask, capsys
):
    assert bench.bench(CPU, [SMALL], torch.float16, kind)
    launched = simulated_gpu.launches[-1]
    assert (launched.query.dtype, launched.attn_mask.dtype) == (torch.float16, mask_dtype)
    assert launched.attn_mask.shape == (1, 1, rows_of_mask, 130)
    report = capsys.readouterr().out
    assert f"float16, {kind} mask" in report
    ((sdpa_error, _),) = rows(report).values()
    assert sdpa_error < 0.002


@pytest.mark.parametrize(
    ("head_dim", "factor", "is_right"), [(128, 1.05, True), (128, 1.5, False), (64, 1.05, False)]
)
def test_8_bits_race_the_exact_call_and_are_judged_as_the_kernel_that_ran(
    simulated_gpu, monkeypatch, capsys, head_dim, factor, is_right
):
    shape = bench.Shape("long", 1, 1, 16384, 16384, head_dim)
    simulated_gpu.computes = False
    monkeypatch.setattr(bench._torch, "sdpa", lambda query, *others: query)
    monkeypatch.setattr(bench.probes, "sampled_error", lambda *arguments: factor - 1)
    assert bench.bench(CPU, [shape], precision="8bit") == is_right
    report = capsys.readouterr().out
    assert rows(report)["b200_attn, exact"][1] == 2
    asked, exact = simulated_gpu.kernels
    assert ("8bit" in asked, "8bit" in exact) == (head_dim == 128, False)
    assert f"was asked for 8 bits, and ran sm_90a/{asked}\n" in report


@pytest.mark.parametrize("size", [64, 128])
def test_a_block_density_races_the_dense_calls_and_draws_no_bar_into_a_file(
    simulated_gpu, monkeypatch, capsys, size
):
    monkeypatch.setattr("b200_attn._cli.check.environment", lambda device: "")
    monkeypatch.setattr(torch, "device", lambda *_: CPU)
    flags = ["--shape", "1,2,200,1000,64", "--block-density", "0.25", "--block-size", str(size)]
    assert main(["bench", *flags]) == 0
    report, errors = capsys.readouterr()
    assert f"{256 // size} blocks of {size} keys in each row" in report and not errors
    assert rows(report)["b200_attn, dense"][0] < 0.01
    assert (simulated_gpu.launches[0].block_mask.float().mean(-1) == 0.25).all()


def test_the_flags_reach_bench(monkeypatch):
    calls = []
    monkeypatch.setattr(bench, "bench", lambda device, *rest: calls.append(rest) or True)
    monkeypatch.setattr("b200_attn._cli.check.environment", lambda device: "")
    assert main(["bench", "--dtype", "float16", "--causal", "--shape", "1,2,3,4,64"]) == 0
    custom = bench.Shape("custom", 1, 2, 3, 4, 64, True)
    assert calls.pop() == ([custom], torch.float16, None, "exact")
    assert main(["bench", "--mask", "bias", "--precision", "8bit"]) == 0
    assert calls.pop() == (list(bench.SHAPES[:-1]), torch.bfloat16, "bias", "8bit")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        *(
            (["--shape", shape], "is not B,H,Lq,Lk,D")
            for shape in ("1,2,3", "1,2,3,4,32", "0,2,3,4,64", "a,2,3,4,64")
        ),
        (["--block-density", "0"], "is not above 0"),
        (["--dtype", "float32"], "invalid choice"),
        (["--precision", "fp8"], "invalid choice"),
        (["--mask", "padding", "--causal"], "not allowed with"),
    ],
)
def test_bad_flags_are_refused(flags, complaint, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *flags])
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(("q_len", "kv_len"), [(1000, 1000), (3000, 500), (500, 3000)])
def test_causal_flops_are_those_under_the_diagonal(q_len, kv_len):
    shape = bench.Shape("", 1, 1, q_len, kv_len, 64)
    share = torch.ones(q_len, kv_len).tril().mean().item()
    assert replace(shape, causal=True).tflops(1) == pytest.approx(share * shape.tflops(1), rel=0.01)


def test_sol_attn_races_the_dense_calls_and_is_judged_by_its_own_function(simulated_gpu, capsys):
    shape = bench.Shape("sparse", 1, 1, 600, 600, 128, sol=Sol(0.5))
    assert bench.bench(CPU, [shape])
    report = capsys.readouterr().out
    assert "Sol-Attn at tau 0.5" in report and rows(report)[bench.OURS_DENSE][0] < 0.01
    simulated_gpu.spoil = lambda inputs, out, lse: out.copy_(
        F.scaled_dot_product_attention(inputs.query, inputs.key, inputs.value)
    )
    assert not bench.bench(CPU, [shape])
    with pytest.raises(SystemExit):
        main(["bench", "--sol", "--shape", "1,1,600,512,128"])
    assert "--sol needs Lq = Lk" in capsys.readouterr().err
