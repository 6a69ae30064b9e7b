"""Calls that need a gradient: which are served, and the formula that autograd records for them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from b200_attn import _backward, _blockwise, _torch
from b200_attn._core.call import Call
from b200_attn._pattern import Pattern

OF_LSE = "a gradient is needed, and the log-sum-exp has none"
# The backends whose saved tensors `_Formula` copies.
COPIED_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)


def reason(mask: Tensor | None, scale: float | None, pattern: Pattern | None) -> str | None:
    """Why PyTorch's backward kernels would not be right for a call."""
    # Beside a fill such as `finfo.min`, the log-sum-exp has no digits left for the scores.
    if mask is not None and mask.dtype != torch.bool:
        return "a gradient is needed, and attn_mask is not bool"
    if pattern is not None and pattern.block_mask is not None:
        return "a gradient is needed, with a block mask"
    if pattern is not None and pattern.cu_seq_q is not None:
        return "a gradient is needed, with packed sequences"
    if scale is not None and scale <= 0:  # they scale a score after they have masked it
        return "a gradient is needed, and the scale is not positive"
    return None


def stock_backend(call: Call) -> SDPBackend:
    """For a normalised call that is not traced."""
    is_causal = call.is_causal and call.pattern is None
    tensors = call.query, call.key, call.value, call.mask
    return _backward.stock_backend(*tensors, is_causal, call.enable_gqa)


def attach(arguments: tuple[Any, ...], out: Tensor, lse: Any, stock: SDPBackend | None) -> Tensor:
    """Makes the output of an exact launch with these arguments differentiable.

    `stock` is the backend that SDPA would have taken, if that is known.
    """
    query, key, value, mask, is_causal, scale, _, lower_right = arguments[:8]
    options = is_causal, lower_right, scale, _torch.is_cudnn_sdpa_enabled()
    return _Formula.apply(query, key, value, (out, lse, mask, options, stock))


class _Formula(torch.autograd.Function):
    """It saves just what SDPA would: as many tensors, of the same shapes, in the same order.

    A checkpoint hands the tensors of its second pass to the formulas of its first, and a patch may
    cover only one of the two.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, rest: Any) -> Tensor:
        out, lse, mask, ctx.options, ctx.stock = rest
        ctx.is_masked, (_, lower_right, _, _) = mask is not None, ctx.options
        biases = [] if mask is None else [_backward.bias_of(mask, query.dtype)]
        if mask is not None or lower_right:  # or every row has a key
            lse = _backward.finite(lse)
        seeds = []  # for dropout
        if ctx.stock == SDPBackend.CUDNN_ATTENTION:
            lse, seeds = lse.unsqueeze(-1), [query.new_empty((), dtype=torch.int64)] * 2
        elif ctx.stock == SDPBackend.FLASH_ATTENTION and query.is_cuda:
            seeds = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
        ctx.save_for_backward(*biases, key, query, value, lse, out, *seeds)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        bias = saved.pop(0) if ctx.is_masked else None
        key, query, value, lse, out = saved[:5]
        if torch.is_grad_enabled() and ctx.stock == SDPBackend.MATH:
            return *_differentiable_gradients(ctx, d_out, (query, key, value), bias), None
        tensors = d_out, query, key, value, out, lse.flatten(2), bias
        return *torch.ops.b200_attn._attention_backward.default(*tensors, *ctx.options), None


def _differentiable_gradients(
    ctx: Any, d_out: Tensor, inputs: tuple[Tensor, Tensor, Tensor], bias: Tensor | None
) -> list[Tensor | None]:
    """SDPA's math backend has second derivatives, so a call that it would have taken has too."""
    is_causal, lower_right, scale, _ = ctx.options
    query, key, value = (each.view_as(each) for each in inputs)  # they may be one tensor
    diagonal = (key.size(2) - query.size(2) if lower_right else 0) if is_causal else None
    out, _ = _blockwise.attention(query, key, value, bias, 0.0, diagonal, scale, True)
    leaves = [each for each in (query, key, value) if each.requires_grad]
    found = iter(torch.autograd.grad(out, leaves, d_out, create_graph=True))
    return [next(found) if each.requires_grad else None for each in (query, key, value)]


# An op, so that a compiler neither changes the strides that cuDNN is given nor chooses the kernel.
_BACKWARD = "b200_attn::_attention_backward"
torch.library.define(
    _BACKWARD,
    "(Tensor d_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, Tensor? bias, "
    "bool is_causal, bool lower_right, float? scale, bool allow_cudnn) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl(_BACKWARD, "CompositeExplicitAutograd", _backward.gradients)


@torch.library.register_fake(_BACKWARD)
def _fake_backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: object
) -> _backward.Gradients:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def _refuse_second_derivative(ctx: object, *gradients: Tensor) -> None:
    raise RuntimeError(
        f"derivative for {_BACKWARD} is not implemented, as for SDPA's fused backends. For second "
        "derivatives, run the forward pass inside sdpa_kernel(SDPBackend.MATH)."
    )


torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)
