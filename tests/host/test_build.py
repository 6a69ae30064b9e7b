"""What the build chooses, and how it fails. test_install.py has the builds that succeed."""

import importlib.util
import os
import re
import site
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from setuptools.errors import CompileError, PlatformError

import setup
from b200_attn._kernels import table
from build_support import backend, installed_torch
from build_support.kernels import families, has_eight_bit_variants, kernels_of
from build_support.manifest import ninja_file
from build_support.marks import check_marks
from build_support.pypi_compiler import CUDA_12, CUDA_13
from build_support.reports import check_ptxas_reports
from build_support.tools import find_tools
from tests.host.checkout import ROOT, copy_sources

# Stands for nvcc and for ptxas: it copies its input to its output.
COPIER = '#!/bin/sh\nshift $(($# - 3))\ncp "$1" "$3"\n'
PACKAGE_FILES = {
    "nvidia-cuda-nvcc": ["cu13/bin/nvcc", "cu13/bin/ptxas"],
    "nvidia-cuda-runtime": ["cu13/include/cuda.h"],
    "nvidia-cuda-nvcc-cu12": ["cuda_nvcc/bin/ptxas"],
    "nvidia-cuda-runtime-cu12": ["cuda_runtime/include/cuda.h"],
}


def write(path, text=""):
    setup.write_if_changed(path, text)
    path.chmod(0o755)


def add_torch(packages, version="2.11.0", cuda="13.0"):
    lines = f"__version__ = {version!r}", f"cuda: Optional[str] = {cuda!r}", "hip = '7.1'"
    write(packages / "torch/version.py", "\n".join(lines))
    write(packages / "torch/include/torch/csrc/stable/c/shim.h")
    write(packages / "torch/lib/libtorch_cpu.so")


def add_wheels(folder, requirements):
    for requirement in requirements:
        name, version = requirement.split("==")
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
            for file in PACKAGE_FILES.get(name, []):
                entry = zipfile.ZipInfo(f"nvidia/{file}")
                entry.external_attr = 0o100755 << 16  # an executable file
                wheel.writestr(entry, COPIER)


def add_toolkit(home, release):
    script = f"""#!/bin/sh
        echo 'Cuda compilation tools, release {release}, V{release}.1'
        echo '#$ _HERE_={home}/bin' >&2
        echo '#$ INCLUDES="-I{home}/include"' >&2
    """
    write(home / "bin/nvcc", script)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty folder that stands for the checkout, CUDA_HOME, site-packages and pip's index."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.delenv("B200_ATTN_COMPILER", raising=False)
    monkeypatch.setattr(installed_torch, "package_folders", lambda: [tmp_path])
    return tmp_path


@pytest.mark.parametrize(
    ("toolkit", "torch_cuda", "setting", "expected"),
    [
        ("13.0", "13.0", "", "toolkit"),
        ("12.9", "12.8", "", "toolkit"),
        ("12.9", "13.0", "", "toolkit"),
        ("12.10", "12.8", "", "toolkit"),
        ("13.0", None, "", "toolkit"),
        ("12.8", "12.8", "", "pypi-12"),
        ("12.8", "13.0", "", "pypi-13"),
        ("9.2", "12.6", "", "pypi-12"),
        ("unknown", "13.0", "", "pypi-13"),
        ("13.0", "12.8", "", "pypi-12"),  # the driver may be for 12 as well
        (None, "12.8", "", "pypi-12"),
        (None, "13.2", "", "pypi-13"),
        (None, "14.0", "", "pypi-13"),
        (None, None, "", "pypi-12"),
        ("13.0", "12.8", "toolkit", "toolkit"),
        ("13.0", "13.0", "pypi-12", "pypi-12"),
        ("12.9", "12.8", "pypi-13", "pypi-13"),
    ],
)
def test_the_choice_of_compiler(machine, monkeypatch, toolkit, torch_cuda, setting, expected):
    if toolkit:
        add_toolkit(machine, toolkit)
    add_torch(machine, cuda=torch_cuda)
    monkeypatch.setenv("B200_ATTN_COMPILER", setting)
    for name, packages in (("pypi-12", CUDA_12), ("pypi-13", CUDA_13)):
        write(machine / "build" / name / "fetched.txt", "\n".join(packages))
    home = machine if expected == "toolkit" else machine / "build" / expected / "nvidia/cu13"
    assert find_tools().toolkit.nvcc == home / "bin/nvcc"


@pytest.mark.parametrize(
    ("cuda", "packages", "version"), [("12.8", CUDA_12, "8.8"), ("13.0", CUDA_13, "9.0")]
)
def test_a_fetched_compiler_builds_a_kernel(machine, cuda, packages, version):
    add_torch(machine, cuda=cuda)
    add_wheels(machine, packages)
    stale = machine / f"build/pypi-{cuda[:2]}"
    write(stale / "fetched.txt", "nvidia-cuda-nvcc==1.0")
    write(stale / "nvidia/left-over")
    tools = find_tools()
    assert (tools.toolkit.include / "cuda.h").exists()
    assert ("cu13" in tools.toolkit.include.parts) == (cuda == "13.0")

    ptx = "// .version\n.version {}\n.target sm_90a\n"
    kernel = next(kernels_of("90a"))
    write(Path(kernel.source), ptx.format("9.0"))
    write(Path("build.ninja"), ninja_file([kernel], Path("cubins.cpp"), {}, tools))
    subprocess.run([sys.executable, "-m", "ninja", kernel.output("cubin")], check=True)
    assert kernel.output("cubin").read_text() == ptx.format(version)

    for wheel in machine.glob("*.whl"):
        wheel.unlink()
    assert find_tools() == tools  # with no second download


def test_with_no_index_the_build_says_what_to_install(machine):
    add_toolkit(machine, "12.8")
    add_torch(machine, cuda="12.8")
    with pytest.raises(PlatformError, match=r"release 12\.8, which is too old") as raised:
        find_tools()
    assert all(each in str(raised.value) for each in [*CUDA_12, "CUDA Toolkit 12.9 or newer"])
    assert not (machine / "build/pypi-12/fetched.txt").exists()


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("toolkit", "no nvcc in CUDA_HOME .* install the CUDA Toolkit 12.9"),
        ("pypi-11", "choose from toolkit, pypi-12, pypi-13"),
    ],
)
def test_a_compiler_that_cannot_be_had_gets_advice(machine, monkeypatch, setting, advice):
    add_torch(machine)
    monkeypatch.setenv("B200_ATTN_COMPILER", setting)
    with pytest.raises(PlatformError, match=advice):
        find_tools()


def test_pip_fetches_torch_only_if_there_is_none(machine):
    assert backend.get_requires_for_build_wheel() == ["torch>=2.10"]
    add_torch(machine)
    assert backend.get_requires_for_build_wheel() == []


def test_a_missing_cxx_gets_advice(machine, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match=r"found no no-such-compiler\. Install g"):
        backend.get_requires_for_build_wheel()


def test_missing_python_headers_get_advice(machine, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(machine))
    with pytest.raises(SystemExit, match=r"apt install python3\.\d+-dev"):
        backend.get_requires_for_build_wheel()


def test_pip_is_kept_from_replacing_an_old_torch(machine):
    add_torch(machine, version="2.9.1+cu128", cuda="12.8")
    with pytest.raises(SystemExit, match=r"has 2\.9\. Upgrade torch first"):
        backend.get_requires_for_build_wheel()


@pytest.mark.parametrize(
    ("kind", "places", "expected"),
    [
        ("venv", ["venv", "user", "system"], "venv"),
        ("venv", ["user", "system"], None),
        ("venv with system packages", ["venv", "user", "system"], "venv"),
        ("venv with system packages", ["system"], "system"),
        ("system", ["user", "system"], "user"),
    ],
)
def test_torch_is_found_under_isolation(tmp_path, monkeypatch, kind, places, expected):
    for place in places:
        add_torch(tmp_path / place)
    prefix = sys.base_prefix if kind == "system" else str(tmp_path)
    monkeypatch.setattr(sys, "prefix", prefix)
    monkeypatch.setattr(site, "PREFIXES", [prefix] if kind == "venv" else [prefix, sys.base_prefix])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "venv"))
    monkeypatch.setattr(site, "getusersitepackages", lambda: str(tmp_path / "user"))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path / "system")])
    torch = installed_torch.find_torch()
    assert (torch and torch.package.parent.name) == expected


def test_the_real_torch_is_read_as_it_reads_itself():
    import torch

    found = installed_torch.find_torch()
    assert found.package == Path(torch.__file__).parent
    assert found.cuda_major == (torch.version.cuda and int(torch.version.cuda.split(".")[0]))


def test_the_sdist_has_all_that_the_build_reads(tmp_path):
    program = "from build_support import backend; backend.build_sdist('.')"
    subprocess.run([sys.executable, "-c", program], cwd=copy_sources(tmp_path), check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    needed = [*ROOT.glob("build_support/*.py"), *ROOT.glob("csrc/**/*.*")]
    assert {str(file.relative_to(ROOT)) for file in needed} <= packed


def failed_build(folder, **variables):
    """The last line that the build prints."""
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext"],
        cwd=copy_sources(folder),
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("arch", ["90a", "100a"])
def test_an_operand_of_an_unknown_type_fails_to_compile(tmp_path, arch):
    kernel = next(kernels_of(arch))
    defines = [
        each.replace("Bf16Operands", "UniformOperands<DataType{9}>") for each in kernel.defines
    ]
    source = tmp_path / "unknown.cu"
    macros = (each.removeprefix("-D").replace("=", " ", 1) for each in defines)
    source.write_text(
        "".join(f"#define {each}\n" for each in macros) + f'#include "{kernel.source}"'
    )
    options = "-ptx", f"-arch=compute_{arch}", "-std=c++17", f"-I{ROOT}", f"-I{ROOT}/csrc"
    command = [find_tools().toolkit.nvcc, *options, source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert re.search(r"incomplete type.*Element<", done.stderr), done.stderr


def test_an_architecture_s_row_says_whether_it_gets_the_8_bit_variants():
    assert families() == {"90a": "sm90", "100a": "sm100", "103a": "sm100"}
    assert [arch for arch in families() if has_eight_bit_variants(arch)] == ["90a", "100a"]
    b200, b300 = ({kernel.name for kernel in kernels_of(arch)} for arch in ("100a", "103a"))
    assert b300 == {name for name in b200 if "_8bit" not in name} != b200


@pytest.mark.parametrize("arch", table.ARCHITECTURES)
def test_the_build_and_the_extension_read_the_table_alike(arch):
    built = {kernel.name for kernel in table.KERNELS if kernel.arch == arch}
    assert built == {kernel.name for kernel in kernels_of(f"{arch}a", for_tests=True)}


def test_an_unknown_architecture_gets_the_choices(tmp_path):
    message = failed_build(tmp_path, B200_ATTN_ARCHS="90a,120")
    assert "names 120; choose from 90a, 100a, 103a" in message


@pytest.mark.parametrize("setting", [None, "0", "1"])
@pytest.mark.parametrize(
    ("report", "warns", "fails_under"),
    [
        ("    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", False, []),
        ("    16 bytes stack frame, 20 bytes spill stores, 0 bytes spill loads", True, ["1"]),
        ("ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async", True, [None, "1"]),
    ],
)
def test_a_slow_kernel_warns_or_fails(
    tmp_path, monkeypatch, capsys, setting, report, warns, fails_under
):
    monkeypatch.chdir(tmp_path)
    kernel = next(kernels_of("90a"))
    write(kernel.output("log"), report)
    monkeypatch.delenv("B200_ATTN_WERROR", raising=False)
    if setting:
        monkeypatch.setenv("B200_ATTN_WERROR", setting)
    if setting in fails_under:
        with pytest.raises(CompileError):
            check_ptxas_reports([kernel])
    else:
        check_ptxas_reports([kernel])
    assert (report.strip() in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("name", "mark"), [("d128", b"\x01\x51"), ("d128_pairs", b"\x01\x52")])
def test_a_blackwell_kernel_without_its_mark_fails_the_build(tmp_path, monkeypatch, name, mark):
    (kernel,) = (each for each in kernels_of("100a") if each.name == f"attention_bf16_{name}")
    ptx, cubin = ((ROOT / kernel.output(suffix)).read_bytes() for suffix in ("ptx", "cubin"))
    monkeypatch.chdir(tmp_path)
    write(kernel.output("ptx"), ptx.decode())
    kernel.output("cubin").write_bytes(cubin)
    check_marks([kernel])
    kernel.output("cubin").write_bytes(cubin.replace(mark + bytes(2), b"\x01\x41" + bytes(2)))
    with pytest.raises(CompileError, match="CTA_USED"):
        check_marks([kernel])


def test_a_wheel_has_no_kernel_that_is_only_for_tests():
    names = {each.name for each in set(kernels_of("90a", True)) - set(kernels_of("90a"))}
    assert names == {"attention_bf16_d128_single", "attention_fp16_d128_single"}
