"""Gradients of attention, judged against float64, since SDPA's own can be wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tests.support.oracle import ROW_TOLERANCE, Inputs, _masked, relative_l2


def with_leaves(inputs: Inputs) -> Inputs:
    """The same call with the same strides, of tensors that need gradients."""
    names = "query", "key", "value"
    return replace(
        inputs, **{name: getattr(inputs, name).detach().requires_grad_() for name in names}
    )


def leaves(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return inputs.query, inputs.key, inputs.value


def gradients(attend: Callable[..., Tensor], inputs: Inputs, d_out: Tensor) -> Sequence[Tensor]:
    inputs = with_leaves(inputs)
    return torch.autograd.grad(attend(**inputs.arguments()), leaves(inputs), d_out)


def in_float64(inputs: Inputs) -> Tensor:
    """The output, by steps that autograd can follow through a row with no keys."""
    query, key, value = (each.double() for each in leaves(inputs))
    if inputs.enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scale = query.size(-1) ** -0.5 if inputs.scale is None else inputs.scale
    rows = torch.arange(query.size(-2), device=query.device)
    scores = _masked(query @ key.mT * scale, inputs, rows)
    no_keys = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(no_keys, 0).softmax(-1).masked_fill(no_keys, 0) @ value


def exact_gradients(inputs: Inputs, d_out: Tensor) -> Sequence[Tensor]:
    query, key, value = (each.detach().double().requires_grad_() for each in leaves(inputs))
    out = in_float64(replace(inputs, query=query, key=key, value=value))
    return torch.autograd.grad(out, (query, key, value), d_out.double())


def errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    return [relative_l2(*pair) for pair in zip(found, expected, strict=True)]


def check_gradients(inputs: Inputs, d_out: Tensor, found: Sequence[Tensor]) -> None:
    found_errors = errors(found, exact_gradients(inputs, d_out))
    limit = ROW_TOLERANCE[d_out.dtype]
    assert all(each <= limit for each in found_errors), f"dq, dk and dv are off by {found_errors}"
