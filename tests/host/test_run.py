"""`python -m b200_attn run`, and the entry point for the workers of SGLang and vLLM-Omni."""

import os
import re
import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn.__main__ import main
from b200_attn._cli import run
from tests.support.launcher import ROOT, torchrun

ATTEND = """
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(times):
    for _ in range(times):
        scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 64))
"""
ENTRY_POINTS = dict(
    re.findall(
        r'\[project.entry-points."(.*)"\]\nb200_attn = "(.*)"',
        (ROOT / "pyproject.toml").read_text(),
    )
)


def is_patched():
    F.scaled_dot_product_attention(*torch.ones(3, 1, 8, 64))
    return bool(b200_attn.stats(reset=True).rows)


@pytest.fixture(autouse=True)
def _restored(monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for variable in (run.SWITCH, run.PRECISION):
        monkeypatch.setenv(variable, "")  # so that it is restored
        monkeypatch.delenv(variable)
    yield
    run._patch_once.cache_clear()


def test_a_script_gets_its_arguments_its_folder_and_its_exit(tmp_path, install, capsys):
    script = """
import sys, flash_attn, beside
print(__name__, sys.argv[1:], hasattr(flash_attn.flash_attn_func, "__wrapped__"))
beside.attend(2)
sys.exit(3)
"""
    install("flash 2", {"beside/main.py": script, "beside/beside.py": ATTEND})
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    with pytest.raises(SystemExit, match="3"):
        main(["run", str(tmp_path / "beside/main.py"), "--help", "--", "-m", "check"])
    printed = capsys.readouterr().out
    assert printed.startswith("__main__ ['--help', '--', '-m', 'check'] True\n")
    assert printed.count("0 served, 2 declined") == 1
    assert os.environ[run.SWITCH] == "1"


def test_a_module_that_fails_still_gets_its_table(install, capsys):
    install({"a_program.py": f"{ATTEND}\nattend(1)\nraise KeyError(__name__)"})
    with pytest.raises(KeyError, match="__main__"):
        main(["run", "-m", "a_program"])
    assert "1 declined" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "precision"), [([], ""), (["--precision", "8bit"], "8bit")])
def test_the_precision_reaches_the_program_and_its_workers(
    pinned_gpu, install, monkeypatch, flags, precision
):
    monkeypatch.setenv(run.PRECISION, "8bit")  # only the flag asks
    # The program's own patch names no precision, and so has no say.
    program = "import torch, b200_attn\nb200_attn.patch()\nx = torch.ones(1, 1, 66, 128).half()\n"
    install({"a_program.py": f"{program}torch.nn.functional.scaled_dot_product_attention(x, x, x)"})
    assert pinned_gpu.precisions_of(main, ["run", *flags, "-m", "a_program"]) == [
        precision or "exact"
    ]
    assert os.environ[run.PRECISION] == precision


def test_the_entry_point_names_the_variable_with_a_wrong_precision(monkeypatch):
    monkeypatch.setenv(run.SWITCH, "1")
    monkeypatch.setenv(run.PRECISION, "8")
    with pytest.raises(ValueError, match=f"in {run.PRECISION}, precision must be .*, not '8'"):
        run.plugin()
    assert not is_patched()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "needs a script"), (["no.py"], "'no.py'"), (["--precision", "8"], "invalid choice")],
)
def test_a_bad_argument_is_named(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert words in capsys.readouterr().err


def test_under_torchrun_each_rank_prints_its_own_table(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(f"{ATTEND}\nimport os\nattend(1 + int(os.environ['RANK']))")
    printed = torchrun(2, "-m", "b200_attn", "run", script)
    found = re.findall(r"\[rank (\d)\] b200_attn: 0 served, (\d) declined", printed)
    assert sorted(found) == [("0", "1"), ("1", "2")]


@pytest.mark.parametrize("group", ["sglang.multimodal_gen.plugins", "vllm_omni.general_plugins"])
@pytest.mark.parametrize("switch", [None, "0"])
def test_the_entry_points_do_nothing_unless_asked(monkeypatch, group, switch):
    if switch is not None:
        monkeypatch.setenv(run.SWITCH, switch)
    finders = list(sys.meta_path)
    EntryPoint("b200_attn", ENTRY_POINTS[group], group).load()()
    assert not is_patched() and sys.meta_path == finders


def test_the_entry_point_patches_a_spawned_worker(tmp_path):
    [value] = set(ENTRY_POINTS.values())
    (tmp_path / "model.py").write_text(ATTEND)
    (tmp_path / "server.py").write_text(f"""
import importlib.metadata, multiprocessing

def work():
    for _ in range(2):
        importlib.metadata.EntryPoint("", {value!r}, "").load()()
    import model
    model.attend(3)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
""")
    environment = os.environ | {run.SWITCH: "1", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(
        [sys.executable, tmp_path / "server.py"], env=environment, text=True, timeout=120
    )
    assert printed.count("b200_attn: 0 served, 3 declined") == 1
