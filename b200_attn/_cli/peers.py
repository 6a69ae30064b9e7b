"""The other attention libraries that can join a race, where they are installed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from b200_attn._kernels import devices
from b200_attn._selfcheck import errors

_FUNCTIONS = {
    "FA3": ("flash_attn_interface", "flash_attn_func"),
    "FA4": ("flash_attn.cute", "flash_attn_func"),
    "Sage": ("sageattention", "sageattn"),
}
NAMES = tuple(_FUNCTIONS)
_HOPPER = 90


class LeftOut(Exception):
    """A library cannot race, for the reason that is the message."""


def load(name: str, gpu: devices.Gpu) -> Callable[..., Any]:
    if name == "FA3" and gpu.arch != _HOPPER:
        raise LeftOut("it is for Hopper only")  # its first launch would end the process
    module, function = _FUNCTIONS[name]
    try:
        return getattr(importlib.import_module(module), function)
    except Exception as error:  # a broken install raises more than ImportError
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in (
            module,
            module.partition(".")[0],
        )
        raise LeftOut("it is not installed" if is_absent else errors.in_one_line(error)) from error


def contender(
    name: str, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None = None
) -> Callable[[], Tensor]:
    """A call that has run once. The tensors and its result are [B, H, L, D]."""
    function = load(name, devices.supported_gpu(query.device))
    if causal and query.size(2) != key.size(2):
        raise LeftOut("its causal mask is not SDPA's at unequal lengths")
    if name == "Sage":
        options = {"tensor_layout": "NHD", "is_causal": causal, "sm_scale": scale}
    else:
        options = {"causal": causal, "softmax_scale": scale}
    tensors = [each.transpose(1, 2) for each in (query, key, value)]
    attend = functools.partial(function, *tensors, **options)

    def call() -> Tensor:
        result = attend()
        out = result[0] if isinstance(result, tuple) else result  # some versions add the LSE
        return out.transpose(1, 2)

    try:
        call()
    except Exception as error:  # each refuses a shape or a GPU in its own way
        raise LeftOut(errors.in_one_line(error)) from error
    return call
