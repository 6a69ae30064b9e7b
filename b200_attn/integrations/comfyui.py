"""A ComfyUI node, from a model to a model. To install it, in ComfyUI's folder:

echo "from b200_attn.integrations.comfyui import *" > custom_nodes/b200_attn_node.py
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

import b200_attn
from b200_attn import _compat, _functional, _scope, _sol, _torch
from b200_attn.integrations import _sinks

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "B200Attention"]

# Options that do not change what a call computes.
_HINTS = (
    "_inside_attn_wrapper",
    "low_precision_attention",
    "transformer_options",
)
_ONLY_EXACT = frozenset({_scope.EXACT})
_SPARSE_INPUTS = {
    "sparse": (
        ["off", "sol"],
        {"default": "off", "tooltip": "Sol-Attn is faster on long videos, and changes them."},
    ),
    "tau": (
        "FLOAT",
        {"default": 1.0, "min": 0.0, "max": 4.0, "step": 0.05, "tooltip": "Higher is sparser."},
    ),
    "dense_steps": (
        "FLOAT",
        {
            "default": _sol.DENSE_STEPS,
            "min": 0.0,
            "max": 1.0,
            "step": 0.05,
            "tooltip": "The share of each sampler's first steps that stays dense.",
        },
    ),
}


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
        # Optional, so that a workflow that was saved without them still runs.
        optional = {"precision": precision, **_SPARSE_INPUTS}
        return {"required": {"model": ("MODEL",)}, "optional": optional}

    def apply(
        self,
        model: Any,
        precision: str | None = None,
        sparse: str = "off",
        tau: float = 1.0,
        dense_steps: float = _sol.DENSE_STEPS,
    ) -> tuple[Any]:
        precision = None if precision is None else _scope.check(precision)
        if sparse not in ("off", "sol"):
            raise b200_attn.InvalidArgument(f'sparse must be "off" or "sol", not {sparse!r}')
        model = model.clone()  # other nodes may use the same input
        if sparse == "sol":
            _sol.check_dense_steps(float(dense_steps))
            _known(model.model.diffusion_model)
            wrapper = functools.partial(_run_sparse, float(_sol.Sol(tau).tau), float(dense_steps))
            model.add_wrapper_with_key("apply_model", "b200_attn", wrapper)
        options = model.model_options.setdefault("transformer_options", {})
        options["optimized_attention_override"] = functools.partial(
            _compat.call_at, precision, _override
        )
        return (model,)


NODE_CLASS_MAPPINGS = {"B200Attention": B200Attention}
NODE_DISPLAY_NAME_MAPPINGS = {"B200Attention": "b200_attn attention"}


def _known(network: Any) -> _sinks.Model:
    name = type(_torch.uncompiled(network) or network).__name__
    if name not in _sinks.COMFYUI:
        raise b200_attn.InvalidArgument(
            f"b200_attn does not know which tokens of {name} are text, audio or conditioning, so "
            f'sparse must be "off". It knows {" and ".join(_sinks.COMFYUI)}.'
        )
    return _sinks.COMFYUI[name]


def _run_sparse(
    tau: float,
    dense_steps: float,
    executor: Any,
    x: Tensor,
    t: Tensor,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: Any = None,
    **kwargs: Any,
) -> Any:
    """Wraps `apply_model`, outside a compiled model, which would not see the step change."""
    options = transformer_options or {}
    says = _scope.ONLY_DENSE
    if not dense_steps or not _is_warming_up(t, options.get("sample_sigmas"), dense_steps):
        network = executor.class_obj.diffusion_model
        says = _sol.says_of(tau, *_known(network).sinks(network, {"x": x, **kwargs}))
    return _scope.call_under(
        says, executor, x, t, c_concat, c_crossattn, control, options, **kwargs
    )


def _is_warming_up(sigma: Tensor, sigmas: Tensor | None, dense_steps: float) -> bool:
    """A sampler may also run the model between two of its `sigmas`."""
    if sigmas is None:
        raise b200_attn.InvalidArgument(
            "this sampler does not show its steps, so the first cannot be kept dense. "
            "Set dense_steps to 0 to make every step sparse."
        )
    now, later = float(sigma.max()), sigmas[1:].tolist()
    step = sum(each >= now * (1 - 1e-6) for each in later)
    return _sol.is_dense(step, len(later), dense_steps)


def _override(selected: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`selected` is the attention that ComfyUI would have run. It gets what no kernel serves."""
    options = kwargs.get("transformer_options") or {}
    is_first_layer = options.get("block_index") == 0 and options.get("block_type") != "single"
    if is_first_layer and _scope.SPARSE in _scope.in_force():
        arguments = obeying_the_model, _attend, selected, *args
        return _scope.call_under(_scope.ONLY_DENSE, *arguments, **kwargs)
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
