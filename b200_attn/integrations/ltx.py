"""Attention for LTX-2's own code base: `install(pipeline)`, `install(model)`, or the callable."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

import b200_attn
from b200_attn import _compat, _scope

__all__ = ["attention", "install", "module_op"]

_SLOTS = ("attention_function", "masked_attention_function")  # ltx-core 1.0 has only the first
_BUILDER = "_transformer_builder"  # a stage has a public way to set it, but none to read it


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    *,
    precision: str | None = None,
) -> Tensor:
    """Takes and returns [B, L, H * D]. A mask is [Lq, Lk], [B, Lq, Lk] or [B, H, Lq, Lk].

    By default `precision` is that of the patches that cover the call, and exact if they name none.
    """
    if precision is not None:
        return _scope.call_under(_scope.serving(precision), attention, q, k, v, heads, mask)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 3 or heads < 1 or tensor.size(2) % heads != 0:
            raise ValueError(
                f"{name} {list(tensor.shape)} must be [batch, length, {heads} heads * head size]"
            )
    q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    if mask is not None and mask.dim() == 3:
        mask = mask.unsqueeze(1)  # SDPA would line its batch up with the heads
    return b200_attn.sdpa(q, k, v, mask).transpose(1, 2).flatten(2)


def install(target: Any, *, precision: str | None = None) -> None:
    """Sends the transformer's attention to the kernels, in a built model, a pipeline or a stage.

    The wrappers of sequence parallelism stay in place, and the attention inside them is replaced.
    By default `precision` is that of the patches that cover a call, and exact if they name none.
    """
    if isinstance(target, Module):
        _install_in_model(_callable_for(precision), target)
        return
    candidates = [target, *getattr(target, "__dict__", {}).values()]
    stages = [each for each in candidates if _BUILDER in getattr(each, "__dict__", {})]
    if not stages:
        raise TypeError(
            f"{type(target).__name__} is not a torch.nn.Module, and neither is nor has a "
            "DiffusionStage of ltx-pipelines 1.2"
        )
    op = module_op(precision=precision)
    for stage in stages:
        builder = getattr(stage, _BUILDER)
        others = [each for each in builder.module_ops if each.name != op.name]
        setattr(stage, _BUILDER, builder.with_module_ops((*others, op)))


def module_op(*, precision: str | None = None) -> Any:
    """A `ModuleOps` for ltx-core's builders, which calls `install` on each model built."""
    from ltx_core.loader.module_ops import ModuleOps

    mutator = functools.partial(_install_in_model, _callable_for(precision))
    return ModuleOps("b200_attn", lambda model: bool(_layers(model)), mutator)


def _callable_for(precision: str | None) -> Callable[..., Tensor]:
    if precision is None:
        return attention
    return functools.partial(_compat.call_at, _scope.check(precision), attention)


def _is_ours(function: object) -> bool:
    if isinstance(function, functools.partial):
        return function.func in (attention, _compat.call_at)
    return function is attention


def _layers(model: Module) -> list[Module]:
    """By class, since the VAE has layers with a slot of the same name and another meaning."""
    from ltx_core.model.transformer.attention import Attention

    return [module for module in model.modules() if isinstance(module, Attention)]


def _install_in_model(function: Callable[..., Tensor], model: Module) -> Module:
    layers = _layers(model)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has none of ltx-core's Attention layers. "
            "For diffusers' LTX-2, use b200_attn.patch(model)."
        )
    places = [_innermost(each, slot) for each in layers for slot in _SLOTS if hasattr(each, slot)]
    for owner, name in places:
        setattr(owner, name, function)
    return model


def _innermost(owner: object, name: str) -> tuple[object, str]:
    """The place of the callable that only computes attention, beneath those that move tensors."""
    from ltx_core.model.transformer.attention import Attention

    function = getattr(owner, name)
    if hasattr(function, "original_attention"):
        return _innermost(function, "original_attention")
    if not _is_ours(function) and type(function).__module__ != Attention.__module__:
        raise ValueError(
            f"a layer's {name} is {function!r}, which is not ltx-core's and may do more than "
            "attention. Have it call b200_attn.integrations.ltx.attention."
        )
    return owner, name
