"""`python -m b200_attn run`, and the entry point for the workers of SGLang and vLLM-Omni."""

import os
import re
import subprocess
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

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
    for variable in (run.SWITCH, run.PRECISION):
        monkeypatch.delenv(variable, raising=False)


def run_program(folder, files, *arguments, flags=("-m", "b200_attn"), **variables):
    for path, source in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{folder / 'site'}", **variables}
    command = [sys.executable, *flags, "run", *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def test_a_script_starts_as_under_python_and_its_first_import_is_taken_over(tmp_path):
    script = """
import sys, os
assert not {"torch", "b200_attn"} & set(sys.modules)
assert sys.modules["sitecustomize"].IS_THE_USERS and sys.flags.optimize == 0
assert not any("startup" in each for each in sys.path)
os.environ["OMP_NUM_THREADS"] = "1"  # torch reads it as it loads
from flash_attn_interface import flash_attn_func
import beside, torch
print(__name__, sys.argv[1:], sys.warnoptions, sys.dont_write_bytecode, torch.get_num_threads())
print(hasattr(flash_attn_func, "__wrapped__"))
beside.attend(2)
sys.exit(3)
"""
    files = {
        "folder/main.py": script,
        "folder/beside.py": ATTEND,
        "site/sitecustomize.py": "IS_THE_USERS = True",
        "site/flash_attn_interface.py": "import torch\ndef flash_attn_func(q, k, v): ...",
    }
    flags = "-W", "ignore", "-Bm", "b200_attn"
    done = run_program(tmp_path, files, "folder/main.py", "--help", "--", "-m", "x", flags=flags)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("__main__ ['--help', '--', '-m', 'x'] ['ignore'] True 1\nTrue\n")
    assert done.stdout.count("0 served, 2 declined") == 1


@pytest.mark.parametrize(("flags", "precision"), [([], []), (["--precision", "8bit"], ["8bit"])])
def test_a_module_has_the_flag_s_precision_and_gets_its_table_if_it_fails(
    tmp_path, flags, precision
):
    program = f"""
import b200_attn  # ahead of torch
print(sorted(b200_attn._scope.in_force()))
{ATTEND}
attend(1)
raise KeyError(__name__)
"""
    files, asked = {"program.py": program}, {run.PRECISION: "8bit"}  # but only the flag counts
    done = run_program(tmp_path, files, *flags, "-m", "program", **asked)
    assert "KeyError: '__main__'" in done.stderr
    assert done.stdout.startswith(f"{[*precision, 'libraries', 'serve']}\n")
    assert "1 declined" in done.stdout


def test_each_worker_is_patched_and_reports_its_own_calls(tmp_path):
    script = """
import multiprocessing, subprocess, sys

def work(times):
    import model
    model.attend(times)

def output_of(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)

if __name__ == "__main__":
    work(1)
    for method, times in (("spawn", 2), ("fork", 3), ("forkserver", 4), ("fork", 0)):
        worker = multiprocessing.get_context(method).Process(target=work, args=(times,))
        worker.start()
        worker.join()
    assert output_of("import model; model.attend(5); print('mine')") == "mine\\n"
    loaded = output_of("import sys; print(*sys.modules)").split()
    assert "torch" not in loaded and "b200_attn" not in loaded
"""
    files = {"main.py": script, "model.py": ATTEND}
    done = run_program(tmp_path, files, "main.py", OMP_NUM_THREADS="1")  # OpenMP hangs in a fork
    assert done.returncode == 0, done.stderr
    assert re.findall(r"0 served, (\d) declined", done.stdout) == ["2", "3", "4", "1"]
    assert re.findall(r"0 served, (\d) declined", done.stderr) == ["5"]


def test_a_python_that_would_ignore_the_patch_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "flags", SimpleNamespace(ignore_environment=1))
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-m", "program"])
    assert "must not have -E, -I or -S" in capsys.readouterr().err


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
