"""`python -m b200_attn run`, and the entry point that patches each process of a program."""

import functools
import os
import sys
from multiprocessing import util
from pathlib import Path
from typing import NoReturn

import b200_attn
from b200_attn import _scope

SWITCH = "B200_ATTN_PATCH"
PRECISION = "B200_ATTN_PRECISION"  # that of the patch which SWITCH or `run` makes
_PROGRAM = "B200_ATTN_PROGRAM"  # under `run`: its process, and the inode of its standard output


def run(command: list[str], precision: str | None) -> NoReturn:
    """Becomes `python COMMAND`. This process has imported torch, and the new one has not."""
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    if Path(__file__).parents[2] == Path.cwd():  # where only `python -m` would look
        path.append(os.getcwd())
    variables = {
        SWITCH: "1",
        PRECISION: precision or "",
        _PROGRAM: f"{os.getpid()} {_stdout_inode()}",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }
    os.execve(sys.executable, [sys.executable, *_python_flags(), *command], os.environ | variables)


def plugin() -> None:
    """SGLang and vLLM-Omni call this too, in each of their processes, and maybe more than once."""
    if os.environ.get(SWITCH) == "1":
        _patch_once()


def _python_flags() -> list[str]:
    """Those ahead of `-m b200_attn`, which may also be spelled `-um b200_attn` or `-mb200_attn`."""
    words = sys.orig_argv[1 : 1 - len(sys.argv)]
    if words[-1] == "b200_attn":
        words.pop()
    words[-1] = words[-1].removesuffix("b200_attn").removesuffix("m")
    return [word for word in words if word != "-"]


def _precision_from_environment() -> str | None:
    precision = os.environ.get(PRECISION)
    try:
        return _scope.check(precision) if precision else None
    except b200_attn.InvalidArgument as error:
        raise b200_attn.InvalidArgument(f"in {PRECISION}, {error}") from None


@functools.cache
def _patch_once() -> None:
    b200_attn.patch(libraries=True, precision=_precision_from_environment())
    _report_at_exit()
    util.register_after_fork(_report, _count_afresh)


def _report_at_exit() -> None:
    util.Finalize(None, _report, exitpriority=-100)  # a forked worker would skip `atexit`


def _count_afresh(_: object) -> None:
    b200_attn.stats(reset=True)
    _report_at_exit()


def _report() -> None:
    stats, pid, inode = b200_attn.stats(), str(os.getpid()), _stdout_inode()
    program_pid, program_inode = os.environ.get(_PROGRAM, f"{pid} {inode}").split()
    rank = os.environ.get("RANK")
    if not stats.rows and pid != program_pid:
        return  # a data loader, say, or a compiler's helper
    name = f"process {pid}" if rank is None else f"rank {rank}"
    # A child's own pipe is read by the program, which expects no table there.
    stream = sys.stdout if inode == program_inode else sys.stderr
    # In one write, so that the tables of several processes do not interleave.
    print(f"\n[{name}] {stats}\n", end="", file=stream, flush=True)


def _stdout_inode() -> str:
    return str(os.fstat(1).st_ino)
