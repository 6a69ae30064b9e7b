"""The video examples, on tiny random-weight pipelines. The launch is simulated."""

import json
import re
import runpy
import sys
from unittest import mock

import av
import diffusers
import generate_video
import pytest
import tiny_pipelines
import torch

import b200_attn
from tests.support.launcher import ROOT, torchrun

SMALL = ("--frames", "5", "--height", "128", "--width", "128", "--steps", "1")


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the example on the CPU in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate_video.py", "A fox", *map(str, arguments)])
        generate_video.main()
        return capsys.readouterr().out

    return run


def decode(path):
    with av.open(str(path)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return torch.stack([torch.from_numpy(frame) for frame in frames])


@pytest.mark.parametrize("family", generate_video.FAMILIES)
def test_it_writes_a_video_that_decodes_and_compares_with_stock(simulated_gpu, run, family):
    printed = run("--model", family, "--random-weights", "--compare")
    size = tiny_pipelines.settings(family)
    for path in ("video.mp4", "video.sdpa.mp4"):
        frames = decode(path)
        assert frames.shape == (size["num_frames"], size["height"], size["width"], 3)
        assert frames.float().std() > 1
    with av.open("video.mp4") as file:
        assert len(file.streams.audio) == (family == "ltx2")
    assert re.search(r"b200_attn: [1-9]\d* served", printed)
    assert re.search(r"Patched +[\d.]+ s.*Stock SDPA +[\d.]+ s", printed, re.DOTALL)
    assert 30 < float(re.search(r"PSNR +(\S+) dB", printed)[1]) < 100


@pytest.mark.parametrize("flags", [(), ("--precision", "8bit")])
def test_8_bits_are_asked_for_only_with_the_flag(simulated_gpu, eight_bit_wishes, run, flags):
    run("--random-weights", *SMALL, *flags)
    assert simulated_gpu.launches
    assert len(eight_bit_wishes) == (len(simulated_gpu.launches) if flags else 0)


def test_sparse_reaches_the_patch_and_it_says_when_no_call_was(simulated_gpu, run, monkeypatch):
    patch = mock.Mock(wraps=b200_attn.patch)
    monkeypatch.setattr(b200_attn, "patch", patch)
    printed = run("--random-weights", *SMALL, "--sparse", "--tau", "1.5", "--dense-steps", "1")
    options = patch.call_args.kwargs
    assert (options["sparse"], repr(options["dense_steps"])) == (b200_attn.Sol(1.5), "1")
    assert "No call was sparse" in printed


def test_it_loads_a_folder_and_says_when_no_kernel_ran(run):
    tiny_pipelines.build("wan").save_pretrained("saved")
    assert "No b200_attn kernel ran" in run("--model", "saved", "--output", "out.mp4", *SMALL)
    assert decode("out.mp4").shape == (5, 128, 128, 3)


def test_two_ranks_under_torchrun_make_the_video_of_one(run, tmp_path):
    arguments = ("--model", "hunyuan", "--random-weights", *SMALL)
    script, output = ROOT / "examples" / "generate_video.py", tmp_path / "ranks.mp4"
    printed = torchrun(2, script, "A fox", *arguments, "--output", output)
    assert "[1,4,384,64] x [1,4,384,64]" in printed  # half of the heads, and all of the tokens
    run(*arguments)
    assert generate_video.psnr(decode(output), decode("video.mp4")) > 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model", "other"), "holds a FluxPipeline"),
        (("--model", "empty"), "model_index.json"),
        (("--model", "other", "--random-weights"), "one of wan, ltx2, hunyuan"),
        (("--output", "nowhere/video.mp4"), "a folder that exists"),
        (("--steps", "0"), "at least 1"),
        (("--ring", "2"), "must divide the number of ranks"),
        (("--random-weights", "--height", "100"), "divisible by 16"),
    ],
)
def test_bad_input_is_named(run, tmp_path, capsys, arguments, message):
    for name in ("empty", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "other" / "model_index.json").write_text(
        json.dumps({"_class_name": "FluxPipeline"})
    )
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert message in f"{stop.value} {capsys.readouterr().err}"


def test_psnr():
    black = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    assert generate_video.psnr(black, black + 51) == pytest.approx(13.979, abs=1e-3)  # 20 log10(5)


def test_the_quick_start_runs_on_a_tiny_pipeline(simulated_gpu, monkeypatch, tmp_path, capsys):
    class SmallWan(diffusers.WanPipeline):
        def to(self, device):
            return self

        def __call__(self, prompt):
            return super().__call__(prompt, **tiny_pipelines.settings("wan"))

    monkeypatch.chdir(tmp_path)
    tiny_pipelines.build("wan").save_pretrained(generate_video.FAMILIES["wan"].default_model)
    monkeypatch.setattr(diffusers, "WanPipeline", SmallWan)
    script = ROOT / "examples" / "quick_start.py"
    try:
        runpy.run_path(script)
    finally:
        b200_attn.unpatch()
    assert "b200_attn: 8 served" in capsys.readouterr().out
    assert len(decode("fox.mp4")) == 9
