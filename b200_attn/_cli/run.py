"""`python -m b200_attn run`, and the entry point that does the same in a server's workers."""

import atexit
import functools
import os
import runpy
import sys

import b200_attn
from b200_attn import _scope

SWITCH = "B200_ATTN_PATCH"
PRECISION = "B200_ATTN_PRECISION"  # that of the patch which SWITCH or `run` makes


def run(program: str, arguments: list[str], is_module: bool, precision: str | None) -> None:
    """Runs a program as `python` would, but patched. Its exceptions and its exit pass through."""
    os.environ.setdefault(SWITCH, "1")  # for the workers that it may start
    os.environ[PRECISION] = precision or ""
    sys.argv = [program, *arguments]
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    _patch_once()
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(program), run_name="__main__")
    finally:
        atexit.unregister(_print_stats)
        _print_stats()


def plugin() -> None:
    """SGLang and vLLM-Omni call this in each of their processes, and may do so more than once."""
    if os.environ.get(SWITCH) == "1":
        _patch_once()


def _precision_from_environment() -> str | None:
    precision = os.environ.get(PRECISION)
    try:
        return _scope.check(precision) if precision else None
    except b200_attn.InvalidArgument as error:
        raise b200_attn.InvalidArgument(f"in {PRECISION}, {error}") from None


@functools.cache
def _patch_once() -> None:
    b200_attn.patch(libraries=True, precision=_precision_from_environment())
    atexit.register(_print_stats)


def _print_stats() -> None:
    rank = os.environ.get("RANK")
    process = f"process {os.getpid()}" if rank is None else f"rank {rank}"
    # In one write, so that the tables of several processes do not interleave.
    print(f"\n[{process}] {b200_attn.stats()}\n", end="", flush=True)
