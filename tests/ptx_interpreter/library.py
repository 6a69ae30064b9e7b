"""Builds the interpreter when its sources have changed, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

_HERE = Path(__file__).resolve().parent


class LaunchOptions(ctypes.Structure):
    """Mirrors the struct in src/options.h."""

    _fields_ = (
        ("grid", c_uint32),
        ("block", c_uint32),
        ("cluster", c_uint32),
        ("shared_bytes", c_uint32),
        ("registers", c_uint32),
        ("overlaps_previous", c_bool),
        ("schedule", c_int),
        ("seed", c_uint64),
        ("resident_clusters", c_uint32),
        ("late_clusters", c_uint32),
        ("late_until_atomics", c_uint64),
        ("counts", c_void_p),
    )


_U32S, _U64S, _STRINGS = POINTER(c_uint32), POINTER(c_uint64), POINTER(c_char_p)
_SIGNATURES = {
    "ptx_compile": (c_char_p, [c_char_p, POINTER(c_void_p)]),
    "ptx_delete_kernel": (None, [c_void_p]),
    "ptx_list_statements": (c_char_p, [c_void_p]),
    "ptx_new_memory": (c_void_p, []),
    "ptx_add_buffer": (None, [c_void_p, c_uint64, c_uint64, c_int]),
    "ptx_delete_memory": (None, [c_void_p]),
    "ptx_encode_tensor_map": (
        c_char_p,
        [c_char_p, c_uint64, c_uint32, c_uint32, c_uint32, _U64S, _U64S, _U32S],
    ),
    "ptx_launch": (
        c_char_p,
        [c_void_p, c_void_p, POINTER(LaunchOptions), _STRINGS, _U32S, c_size_t, c_char_p, _STRINGS],
    ),
}


def _build_directory():
    """The code is tuned to the CPU, so each compiler and set of CPU features gets its own."""
    command = [os.environ.get("CXX", "g++"), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(command, check=True, capture_output=True).stdout
    key = hashlib.sha256(b"".join(sorted(macros.splitlines()))).hexdigest()[:12]
    return _HERE.parents[1] / "build" / "ptx_interpreter" / key


def build():
    directory = _build_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:  # parallel test workers all come here
        fcntl.flock(lock, fcntl.LOCK_EX)
        jobs = len(os.sched_getaffinity(0))
        relative = os.path.relpath(directory, _HERE)
        command = ["make", "--silent", f"--jobs={jobs}", f"BUILD={relative}"]
        subprocess.run(command, cwd=_HERE, check=True, env={**os.environ, "MAKEFLAGS": ""})
    return directory / "libptx_interpreter.so"


@functools.cache
def load():
    library = ctypes.CDLL(str(build()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


if __name__ == "__main__":
    print(build())
