"""Builds the kernels and the extension that embeds them. docs/install.md lists the settings."""

import fcntl
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from build_support.kernels import BUILD, kernels_of, selected_architectures
from build_support.manifest import embedding_source, ninja_file
from build_support.marks import check_marks
from build_support.reports import check_ptxas_reports
from build_support.tools import find_tools

# The tests' view of the launch plan. It is built in place only, and is in no wheel.
PLANNER = Path("tests/support/planner")


def run_ninja(manifest: Path) -> None:
    import ninja

    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    if subprocess.run([program, "-f", manifest, "-j", jobs]).returncode != 0:
        raise CompileError("b200_attn did not compile. The compiler's message is above.")


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def replace_file(source: str | Path, target: str | Path) -> None:
    """Copies by renaming, so that a process which has the old library loaded is unharmed."""
    staged = Path(f"{target}.{os.getpid()}.so")
    staged.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, staged)
    staged.replace(target)


class BuildWithNinja(build_ext):
    def run(self) -> None:
        for_tests = bool(self.inplace) and PLANNER.is_dir()
        kernels = [
            kernel for arch in selected_architectures() for kernel in kernels_of(arch, for_tests)
        ]
        library = BUILD / sysconfig.get_config_var("SOABI") / "_C.so"
        libraries = {library: sorted(Path("csrc/bindings").glob("*.cpp"))}
        planner = library.with_name("_planner.so")
        if for_tests:
            libraries[planner] = [*sorted(PLANNER.glob("*.cpp")), Path("csrc/bindings/buffers.cpp")]
        embedding = BUILD / "host" / "cubins.cpp"
        manifest = BUILD / "build.ninja"
        BUILD.mkdir(exist_ok=True)
        with (BUILD / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            write_if_changed(manifest, ninja_file(kernels, embedding, libraries, find_tools()))
            write_if_changed(embedding, embedding_source(kernels))
            run_ninja(manifest)
            check_ptxas_reports(kernels)
            check_marks(kernels)
            # Python started in the checkout imports the source folder, so it gets a copy too.
            in_source = self.get_ext_filename("b200_attn._C")
            for target in (self.get_ext_fullpath("b200_attn._C"), in_source):
                replace_file(library, target)
            if for_tests:
                replace_file(planner, self.get_ext_filename("tests.support._planner"))


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("b200_attn._C", sources=[])],
        cmdclass={"build_ext": BuildWithNinja},
    )
