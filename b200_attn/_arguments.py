"""SDPA's rules for its arguments: autocast, dtypes, broadcasting and grouped heads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from b200_attn import _torch
from b200_attn._tracing import known

Holds = Callable[[Any], bool]  # decides a comparison of sizes: `bool`, or `known` for symbols


class InvalidArgument(ValueError, RuntimeError):
    """The arguments do not fit each other. Also a RuntimeError, which is what SDPA raises."""


def require_values(holds: Tensor, message: str) -> None:
    """Raises unless the one bool is true. A GPU is not waited for, and fails an assertion."""
    if holds.is_cpu and not torch.compiler.is_compiling():
        if not holds:
            raise InvalidArgument(message)
    else:
        _torch.assert_async(holds, message)


def is_causal_bias(mask: object) -> bool:
    """Whether the mask comes from `causal_upper_left` or `causal_lower_right`."""
    # By name, since importing torch.nn.attention.bias loads the whole compiler.
    kind = type(mask)
    return kind.__name__ == "CausalBias" and kind.__module__ == "torch.nn.attention.bias"


def needs_gradient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (mask is not None and mask.requires_grad)
    )


def autocast_dtype(query: Tensor) -> torch.dtype | None:
    """The dtype that SDPA casts to, if autocast is on for the query's device."""
    device_type = "cuda" if query.is_cuda else query.device.type  # is_cuda is much the quicker
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def dtype_after_autocast(tensor: Tensor) -> torch.dtype:
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype != torch.float64:
        return autocast_dtype(tensor) or dtype
    return dtype


def autocast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Casts as SDPA does."""
    if (dtype := autocast_dtype(query)) is None:
        return query, key, value, mask

    def is_cast(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype not in (dtype, torch.float64)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if is_cast(tensor) else tensor

    if mask is not None and is_cast(mask):
        mask = cast(mask) if mask.requires_grad else cast(without_repeats(mask)).expand(mask.shape)
    return cast(query), cast(key), cast(value), mask


def without_repeats(tensor: Tensor) -> Tensor:
    for dim in range(tensor.dim()):
        if known(tensor.stride(dim) == 0) and known(tensor.size(dim) > 1):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def check_types(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """Raises unless the dtypes and devices agree."""
    dtype, device = query.dtype, query.device
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != dtype:
            raise InvalidArgument(f"{name} has dtype {tensor.dtype}, but query has {dtype}")
        if tensor.device != device:
            raise InvalidArgument(f"{name} is on device {tensor.device}, but query is on {device}")
    if mask is not None:
        if mask.dtype not in (torch.bool, dtype, torch.float32):
            raise InvalidArgument(
                f"attn_mask has dtype {mask.dtype}, but must be bool, float32 or query's {dtype}"
            )
        if mask.device != device:
            raise InvalidArgument(f"attn_mask is on device {mask.device}, but query is on {device}")


def check_shapes(
    query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool, holds: Holds = known
) -> None:
    """Raises unless the last two dimensions agree. `leading_shape` checks the others."""
    min_rank = 3 if enable_gqa else 2
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < min_rank:
            raise InvalidArgument(f"{name} {list(shape)} must have at least {min_rank} dimensions")
    if key[-1] != query[-1]:
        raise InvalidArgument(f"key {list(key)} must have the head size of query {list(query)}")
    if holds(value[-2] != key[-2]):
        raise InvalidArgument(f"value {list(value)} must have the length of key {list(key)}")


def check_mask_shape(mask: torch.Size, scores: list[int], holds: Holds = known) -> None:
    for dim in range(-len(mask), 0):
        if -dim > len(scores) or (holds(mask[dim] != 1) and holds(mask[dim] != scores[dim])):
            raise InvalidArgument(f"attn_mask {list(mask)} does not broadcast to {scores}")


def leading_shape(
    query: Sequence[int],
    key: Sequence[int],
    value: Sequence[int],
    enable_gqa: bool,
    holds: Holds = known,
) -> list[int]:
    """The output's sizes ahead of its last two dimensions. Raises if there are none that fit."""
    leading = list(query[:-2])
    for name, shape in (("key", key), ("value", value)):
        sizes = list(shape[:-2])
        if enable_gqa and sizes[-1] != query[-3]:
            if sizes[-1] == 0 or query[-3] % sizes[-1] != 0:
                raise InvalidArgument(
                    f"the heads of {name} {list(shape)} must divide those of query {list(query)}"
                )
            sizes[-1] = query[-3]
        leading = [1] * (len(sizes) - len(leading)) + leading
        for dim in range(-len(sizes), 0):
            if holds(leading[dim] == 1):
                leading[dim] = sizes[dim]
            elif holds(sizes[dim] != leading[dim]) and holds(sizes[dim] != 1):
                hint = "; grouped heads need enable_gqa=True" if dim == -1 else ""
                raise InvalidArgument(
                    f"the batch and heads of {name} {list(shape)} do not broadcast with those of "
                    f"query {list(query)}{hint}"
                )
    return leading
