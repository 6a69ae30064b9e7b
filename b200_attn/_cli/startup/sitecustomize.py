"""Python runs this as it starts, in every process of a program under `python -m b200_attn run`.

It patches the process once that has imported torch, and until then imports nothing of ours.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


def _load(name: str, path: str) -> dict:
    module = type(sys)(name)
    module.__file__ = path
    exec(SourceFileLoader(name, path).get_code(name), vars(module))  # type: ignore[arg-type]
    return vars(module)


def _import_package() -> None:
    from importlib.util import find_spec

    if find_spec("b200_attn") is not None:  # a child may be the Python of another environment
        _after_import("b200_attn", _patch)  # which may be what is importing torch
        __import__("b200_attn")


def _patch() -> None:
    from b200_attn._cli import run

    run.plugin()


_folder = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != _folder]
_after_import = _load("_b200_attn_imports", f"{_folder}/../../_imports.py")["after_import"]
_after_import("torch", _import_package)

if PathFinder.find_spec(__name__) is not None:  # the user's own, which this one has hidden
    _ours = sys.modules.pop(__name__)
    __import__(__name__)
