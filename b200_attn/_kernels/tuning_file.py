"""The tuning that `python -m b200_attn tune` chose, in the user's cache folder.

There is a file for each GPU model, build and dtype.
"""

import json
import os
import re
import uuid
from pathlib import Path

import torch

from b200_attn._kernels import table
from b200_attn._kernels.devices import Gpu


def preferred(gpu: Gpu, dtype: torch.dtype) -> int:
    """The stored tuning, or the default if there is none to rely on."""
    try:
        record = json.loads(path(gpu, dtype).read_bytes())
    except (OSError, ValueError, RecursionError):
        return table.DEFAULT
    for variant in table.variants_of(gpu.arch).values():
        if record == _record(gpu, dtype, variant.tuning):
            return variant.tuning
    return table.DEFAULT


def store(gpu: Gpu, dtype: torch.dtype, tuning: int) -> None:
    """Whatever befalls the writer, a reader finds the old choice or the new. May raise OSError."""
    target = path(gpu, dtype)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            print(json.dumps(_record(gpu, dtype, tuning), indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def path(gpu: Gpu, dtype: torch.dtype) -> Path:
    model = re.sub(r"[^A-Za-z0-9]+", "-", gpu.name)
    return _folder() / f"{model}-{table.build_digest()}-{table.dtype_name(dtype)}.json"


def _folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "b200_attn")


def _record(gpu: Gpu, dtype: torch.dtype, tuning: int) -> dict[str, object]:
    return {
        "gpu": gpu.name,
        "build": table.build_digest(),
        "dtype": table.dtype_name(dtype),
        "tuning": table.TUNING_NAMES[tuning],
    }
