"""An attention implementation for transformers: `model.set_attn_implementation(register())`."""

from typing import Any

import transformers
from torch.overrides import TorchFunctionMode

import b200_attn
from b200_attn import _precision

__all__ = ["register"]

# With "sdpa" in the name, transformers refuses a model whose attention SDPA cannot express.
_NAME = "b200_attn_sdpa"


class _ToKernels(TorchFunctionMode):
    """Sends SDPA's calls to `b200_attn.sdpa`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "scaled_dot_product_attention":
            func = b200_attn.sdpa
        return func(*args, **(kwargs or {}))


def register(*, precision: str | None = None) -> str:
    """Makes the implementation known to transformers, and returns its name. It selects nothing.

    Each `precision` has an implementation of its own. By default it is that of the patch that
    covers a call, and exact if there is none.
    """
    choice = _precision.Choice(precision)
    for name in ("AttentionInterface", "AttentionMaskInterface"):
        if not hasattr(transformers, name):
            raise ImportError(
                f"b200_attn's attention implementation does not support transformers "
                f"{transformers.__version__}, which has no {name}. Install version 5, or use "
                "b200_attn.patch(model)."
            )
    # transformers' own adapter knows each release's rules for causality, grouped heads and biases.
    adapter = transformers.AttentionInterface()["sdpa"]

    def attention(*args: Any, **kwargs: Any) -> Any:
        with _ToKernels():
            return choice.call(adapter, *args, **kwargs)

    own_name = _NAME if precision is None else f"{_NAME}_{choice.precision}"
    transformers.AttentionInterface.register(own_name, attention)
    # Without a mask builder under the same name, every mask would silently be None.
    masks = transformers.AttentionMaskInterface
    masks.register(own_name, masks()["sdpa"])
    return own_name
