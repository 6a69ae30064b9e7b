"""Installs the package in each documented way, and uses it from outside the checkout.

These download torch and build many times, so only `make test-install` runs them.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.host.checkout import ROOT, copy_sources

pytestmark = pytest.mark.install

OLDEST_TORCH = "2.10"
HOPPER_ONLY = {"B200_ATTN_ARCHS": "90a"}

# The fallback, a patch, and the C++ op's checks.
USE = """
import sys, torch, b200_attn
from b200_attn._kernels import table

assert b200_attn.__file__.startswith(sys.prefix), b200_attn.__file__
q, k, v = torch.randn(3, 1, 2, 130, 68, dtype=torch.bfloat16)[..., :64]
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
assert torch.equal(b200_attn.attention(q, k, v), expected)
assert b200_attn.stats().declined == 1

with b200_attn.patch():
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, k, v), expected)
assert b200_attn.stats().declined == 2

try:
    torch.ops.b200_attn.attention(q, k, v)
except ValueError as error:
    assert "CUDA device" in str(error)
    print(torch.__version__, *table.ARCHITECTURES)
"""


def run(*command, cwd, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "B200_ATTN_ARCHS", "B200_ATTN_COMPILER")
    }
    environment = {**inherited, "CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@dataclass
class Environment:
    folder: Path

    def __enter__(self):
        run(sys.executable, "-m", "venv", self.folder, cwd=self.folder)
        return self

    def __exit__(self, *exception):
        shutil.rmtree(self.folder)  # several gigabytes

    def python(self, *arguments, cwd=None, **variables):
        return run(self.folder / "bin/python", *arguments, cwd=cwd or self.folder, **variables)

    def pip(self, *arguments, **options):
        return self.python("-m", "pip", *arguments, **options)

    def use(self):
        """Torch's version and the architectures built, with no compiler in reach and no home."""
        version, *architectures = self.python("-c", USE, PATH="", HOME=os.devnull).split()
        print("Used with torch", version)
        return version, architectures


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def newest(tmp_path_factory, checkout):
    """After a plain `pip install .` into an empty environment, which brings the newest torch."""
    with Environment(tmp_path_factory.mktemp("newest")) as environment:
        environment.pip("install", ".", cwd=checkout)
        environment.pip("install", "build", "ninja", "pybind11", "setuptools>=70.1")
        yield environment


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    with Environment(tmp_path_factory.mktemp("oldest")) as environment:
        environment.pip("install", "--no-compile", f"torch=={OLDEST_TORCH}.*")
        yield environment


def test_a_plain_install_has_every_architecture(newest):
    assert newest.use()[1] == ["90", "100", "103"]


def test_an_edit_rebuilds_only_what_depends_on_it(newest, checkout):
    def outputs():
        files = (
            each for suffix in ("o", "cubin") for each in checkout.glob(f"build/**/*.{suffix}")
        )
        return {(file, file.stat().st_mtime_ns) for file in files}

    def rebuilt():
        before = outputs()
        newest.python("setup.py", "build_ext", "--inplace", cwd=checkout)
        return {file.name for file, _ in outputs() - before}

    def edit(name, addition):
        with (checkout / name).open("a") as file:
            file.write(addition)

    # The include paths have changed, and a build in place has the kernels that are for tests.
    assert all("_single" in name for name in rebuilt() if name.endswith(".cubin"))
    assert rebuilt() == set()
    edit("csrc/host/schedule.h", "// A comment.\n")
    assert rebuilt() == {"choice.o", "masks.o", "plan.o", "schedule.o"}
    edit("csrc/helpers/merge_splits.cu", "// A comment.\n")
    assert rebuilt() == set()
    edit("csrc/helpers/merge_splits.cu", "__global__ void another_kernel() {}\n")
    assert rebuilt() == {"merge_splits.cubin", "cubins.o"}


def test_a_git_url_builds_against_the_oldest_torch(oldest, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    copy_sources(tmp_path)
    for arguments in (("init",), ("add", "."), ("commit", "--message", "Sources")):
        run(*git, *arguments, cwd=tmp_path)
    oldest.pip("install", f"git+{tmp_path.as_uri()}", **HOPPER_ONLY)
    version, architectures = oldest.use()
    assert version.startswith(OLDEST_TORCH)
    assert architectures == ["90"]


def check_install_without_a_fit_toolkit(environment, folder, cuda_home):
    """It must build for the CUDA version of torch, with no slow kernel, and install no compiler."""
    environment.pip("uninstall", "--yes", "b200-attn")
    compilers = set(environment.folder.rglob("ptxas"))
    environment.pip("install", ".", cwd=copy_sources(folder), CUDA_HOME=str(cuda_home))
    assert set(environment.folder.rglob("ptxas")) == compilers
    assert environment.use()[1] == ["90", "100", "103"]

    program = (
        "import torch, b200_attn._C as C; print(torch.version.cuda, C.MIN_DRIVER_VERSION // 1000)"
    )
    torch_cuda, driver_needed = environment.python("-c", program).split()
    assert driver_needed == torch_cuda.split(".")[0]
    reports = list(folder.glob("build/kernels/*/*.log"))
    assert reports
    for report in reports:
        assert not re.search(r"C75\d\d|[1-9]\d* bytes spill", report.read_text()), report
        by_cuda_13 = b"release 13." in report.with_suffix(".cubin").read_bytes()
        assert by_cuda_13 == (driver_needed == "13")


def test_an_install_with_toolkit_12_8(request, tmp_path):
    if not (home := os.environ.get("B200_ATTN_TEST_CUDA_12_8")):
        pytest.skip("B200_ATTN_TEST_CUDA_12_8 names no toolkit")
    assert "release 12.8" in run(f"{home}/bin/nvcc", "--version", cwd=tmp_path)
    check_install_without_a_fit_toolkit(request.getfixturevalue("oldest"), tmp_path, home)


def test_an_install_with_no_toolkit(newest, tmp_path):
    check_install_without_a_fit_toolkit(newest, tmp_path, cuda_home=tmp_path / "missing")


def check_wheels(folder, log):
    wheels = sorted(folder.glob("dist/*.whl"))
    assert [wheel.name.split("-")[2] for wheel in wheels] == ["cp310", "cp311", "cp312", "cp313"]
    cubins = [file.read_bytes() for file in folder.glob("build/wheels/build/kernels/*/*.cubin")]
    assert len(re.findall(r"\] ptxas ", log)) == len(cubins) > 0  # each was compiled once
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            assert all(name.startswith("b200_attn") for name in archive.namelist())
            (name,) = (name for name in archive.namelist() if name.endswith(".so"))
            extension = archive.read(name)
        assert f"cpython-{wheel.name.split('-')[2][2:]}" in name
        assert all(cubin in extension for cubin in cubins)


def test_make_wheels_serves_four_pythons(oldest, tmp_path):
    if not all(shutil.which(f"python3.{minor}") for minor in range(10, 14)):
        pytest.skip("needs python3.10 to python3.13 on PATH")
    shutil.copytree(ROOT / ".ci", copy_sources(tmp_path) / ".ci")
    log = run("sh", "-c", "make wheels 2>&1", cwd=tmp_path, PIP_VERBOSE="1", **HOPPER_ONLY)
    shutil.rmtree(tmp_path / ".venv")
    check_wheels(tmp_path, log)
    oldest.pip("uninstall", "--yes", "b200-attn")
    oldest.pip("install", *tmp_path.glob(f"dist/*-cp3{sys.version_info.minor}-*.whl"))
    assert oldest.use()[1] == ["90"]


def test_one_wheel_from_the_sdist_serves_the_oldest_and_newest_torch(oldest, newest, tmp_path):
    newest.python("-m", "build", "--no-isolation", cwd=copy_sources(tmp_path), **HOPPER_ONLY)
    (wheel,) = tmp_path.glob("dist/*.whl")
    versions = set()
    for environment in (oldest, newest):
        environment.pip("uninstall", "--yes", "b200-attn")
        environment.pip("install", wheel)
        version, architectures = environment.use()
        assert architectures == ["90"]
        versions.add(version)
    assert len(versions) == 2


@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_the_host_and_model_tests_pass(which, request):
    """On this checkout's own build, since one extension serves every torch."""
    environment = request.getfixturevalue(which)
    needed = importlib.metadata.requires("b200-attn")
    extra = [each.partition(";")[0] for each in needed if 'extra == "test"' in each]
    # ltx-core needs torchaudio, whose releases do not keep up with torch's.
    extra = [each for each in extra if not each.startswith("ltx-core")]
    # Unlike `torch.__version__`, this has no "+cu128", which PyPI's releases lack.
    program = "import importlib.metadata; print(importlib.metadata.version('torch'))"
    torch_version = environment.python("-c", program).strip()
    environment.pip("install", f"torch=={torch_version}", "tqdm", *extra)
    skipped = "tests/host/test_build.py", "tests/models/test_ltx.py"
    options = "--numprocesses=2", *(f"--ignore={file}" for file in skipped)
    print(environment.python("-m", "pytest", *options, "tests/host", "tests/models", cwd=ROOT))
