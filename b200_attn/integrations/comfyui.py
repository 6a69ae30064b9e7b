"""A ComfyUI node, from a model to a model. To install it, in ComfyUI's folder:

echo "from b200_attn.integrations.comfyui import *" > custom_nodes/b200_attn_node.py
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

import b200_attn
from b200_attn import _compat, _functional, _scope

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "B200Attention"]

# Options that do not change what a call computes.
_HINTS = (
    "_inside_attn_wrapper",
    "low_precision_attention",
    "transformer_options",
)
_ONLY_EXACT = frozenset({_scope.EXACT})


class B200Attention:
    """The node. Its attributes are those that ComfyUI looks for."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs this model's attention on b200_attn's Hopper and Blackwell kernels."
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "8bit is faster on long videos, and about as accurate as SageAttention."
        precision = list(_scope.PRECISIONS), {"default": _scope.EXACT, "tooltip": tooltip}
        # Optional, so that a workflow that was saved without it still runs.
        return {"required": {"model": ("MODEL",)}, "optional": {"precision": precision}}

    def apply(self, model: Any, precision: str | None = None) -> tuple[Any]:
        precision = None if precision is None else _scope.check(precision)
        model = model.clone()  # other nodes may use the same input
        options = model.model_options.setdefault("transformer_options", {})
        options["optimized_attention_override"] = functools.partial(
            _compat.call_at, precision, _override
        )
        return (model,)


NODE_CLASS_MAPPINGS = {"B200Attention": B200Attention}
NODE_DISPLAY_NAME_MAPPINGS = {"B200Attention": "b200_attn attention"}


def _override(selected: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`selected` is the attention that ComfyUI would have run. It gets what no kernel serves."""
    return obeying_the_model(_attend, selected, *args, **kwargs)


def obeying_the_model(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls an attention function of ComfyUI's kind. A model may refuse 8 bits for that call."""
    if kwargs.get("low_precision_attention") is False:
        return _scope.call_under(_ONLY_EXACT, function, *args, **kwargs)
    return function(*args, **kwargs)


def _attend(selected: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    out = _attend_if_served(*args, **kwargs)
    return selected(*args, **kwargs) if out is None else out


def _attend_if_served(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: object = None,  # asks for scores in float32, which the kernels' always are
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **others: object,
) -> Tensor | None:
    """Tensors are [B, L, H * D], or [B, H, L, D] where the reshape is skipped."""
    for name, value in others.items():
        if name not in _HINTS and value is not None:
            message = f"b200_attn leaves to ComfyUI the attention calls with the option {name}"
            warnings.warn(message, stacklevel=1)
            return None

    if not skip_reshape:
        batch, head_dim = q.size(0), q.size(2) // heads
        kv_heads = k.size(-1) // head_dim if enable_gqa else heads
        q = q.reshape(batch, -1, heads, head_dim).transpose(1, 2)
        k, v = (each.reshape(batch, -1, kv_heads, head_dim).transpose(1, 2) for each in (k, v))
    if mask is not None and mask.dim() == 3:
        mask = mask.unsqueeze(1)  # SDPA would line its batch up with the heads

    try:
        out = _functional.sdpa_if_served(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    except b200_attn.InvalidArgument:
        return None  # some of ComfyUI's functions take what SDPA refuses, such as mixed dtypes
    return out if out is None or skip_output_reshape else out.transpose(1, 2).flatten(2)
