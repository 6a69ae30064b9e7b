"""Loads the compiled extension."""

from pathlib import Path

import torch  # noqa: F401  (the extension finds libtorch among the libraries already loaded)

try:
    import b200_attn._C as _C
except ModuleNotFoundError as error:
    raise ImportError(
        f"b200_attn has no extension built for this Python in {Path(__file__).parents[1]}. "
        "Run `pip install .` in the source checkout."
    ) from error

__all__ = ["_C"]
