"""The gradients of attention, by PyTorch's backward kernels, from any forward pass's results."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from b200_attn import _arguments, _torch
from b200_attn._tracing import known

Gradients = tuple[Tensor, Tensor, Tensor]  # of query, key and value

# PyTorch files cuDNN's plans under the sizes and strides of query, key, value and bias, and reuses
# a plan whatever the strides of `out`, `d_out` and `lse`. The gradients are then wrong. Here those
# strides follow from the query's, and this rate keeps the plans apart from SDPA's own: it means no
# dropout, but the keys are compared by their bytes.
_OWN_PLANS = -0.0

_ALIGNMENT_BYTES = 16
_EFFICIENT_ROWS = 32  # to a multiple of which that kernel's log-sum-exp is padded
_BY_TOKEN = [0, 2, 1, 3]


def bias_of(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask in the additive form that the kernels take."""
    kept = _arguments.without_repeats(mask)
    return torch.full_like(kept, -math.inf, dtype=dtype).masked_fill(kept, 0).expand(mask.shape)


def finite(lse: Tensor) -> Tensor:
    """In a row with no keys, the kernels would subtract one infinity from another."""
    return lse.masked_fill(lse.isneginf(), 0)


def gradients(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    lower_right: bool,
    scale: float | None,
    allow_cudnn: bool,
) -> Gradients:
    """Tensors have four dimensions and any strides, and `lse` is [B, H, Lq] and finite.

    Each gradient has the strides of `empty_like` of its input.
    """
    inputs = query, key, value
    if not (query.numel() and key.numel()):
        return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value)
    heads, q_len, kv_len = query.size(1), query.size(2), key.size(2)
    if key.size(1) != value.size(1):
        key, value = _with_heads(key, heads), _with_heads(value, heads)
    query, key, value = _readable(query), _readable(key), _readable(value)
    d_out, out, lse = _like(d_out, query), _like(out, query), lse.contiguous()

    # Where the diagonal's place matters, flash has it at the lower right, and the others not.
    is_oblong = is_causal and q_len != kv_len
    suits_flash = query.is_cuda and bias is None and (lower_right or not is_oblong)
    needs_flash = is_oblong and lower_right
    if needs_flash and not suits_flash:
        hidden = query.new_full((q_len, kv_len), -math.inf).triu(kv_len - q_len + 1)
        bias, is_causal, needs_flash = hidden if bias is None else bias + hidden, False, False
    if bias is not None:
        bias = _arguments.without_repeats(bias)[(None,) * (4 - bias.dim())]
        bias = bias.expand(-1, -1, -1, kv_len).contiguous()

    tensors, aten = (d_out, query, key, value, out), torch.ops.aten
    if not query.is_cuda:
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, lse, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif allow_cudnn and not needs_flash and _suits_cudnn(query, key, value, bias, is_causal):
        seed = query.new_empty((), dtype=torch.int64)
        rest = seed, seed, bias, None, None, q_len, kv_len, _OWN_PLANS, is_causal
        found = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, lse.unsqueeze(-1), *rest, scale=scale
        )
    elif suits_flash:
        found = aten._scaled_dot_product_flash_attention_backward(
            *tensors, lse, None, None, q_len, kv_len, 0.0, is_causal, None, None, scale=scale
        )
    else:
        found = _by_efficient(*tensors, lse, bias, is_causal, scale)
    d_query, d_key, d_value = (
        _like(_summed(gradient, tensor.size(1)), tensor)
        for gradient, tensor in zip(found, inputs, strict=True)
    )
    return d_query, d_key, d_value


def stock_backend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, gqa: bool
) -> SDPBackend:
    """The backend that SDPA would take for real tensors, which is `ERROR` if it has none."""
    try:
        choice = _torch.choose_sdpa_backend(query, key, value, mask, 0.0, is_causal, enable_gqa=gqa)
    except (RuntimeError, IndexError):
        return SDPBackend.ERROR
    return SDPBackend(choice)


def trips_cudnn(q_len: int, kv_len: int, is_causal: bool) -> bool:
    """At these lengths it leaves the rest of the last tile of keys unmasked, with scores of 0. A
    row whose own scores all lie far below that then gets NaN, also from SDPA. Sizes may be symbols.
    """
    return known(kv_len % 128 == 64) and not (is_causal and known(q_len <= kv_len))


def _suits_cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool
) -> bool:
    """PyTorch knows which of its releases are sound, and whether results must be deterministic."""
    if query.size(2) == 1 or trips_cudnn(query.size(2), key.size(2), is_causal):
        return False
    with torch.enable_grad():
        arguments = query.detach().requires_grad_(), key, value, bias, is_causal
        backend = stock_backend(*arguments, query.size(1) != key.size(1))
    return backend == SDPBackend.CUDNN_ATTENTION


def _by_efficient(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Gradients:
    """The slowest kernel, which takes every call once its operands are padded and repeated."""
    batch, heads, q_len, _ = query.shape
    kv_len = key.size(2)
    key, value = _with_heads(key, heads), _with_heads(value, heads)
    out = out.permute(_BY_TOKEN).contiguous().permute(_BY_TOKEN)
    lse = F.pad(lse, (0, -q_len % _EFFICIENT_ROWS), value=math.inf)
    if bias is not None:
        bias = F.pad(bias, (0, -kv_len % _ALIGNMENT_BYTES))[..., :kv_len]
        bias = bias.expand(batch, heads, q_len, kv_len)
    seed, wanted = torch.zeros((), dtype=torch.int64, device="cpu"), [True, True, True, False]
    return torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        d_out, query, key, value, bias, out, lse, seed, seed, 0.0, wanted, is_causal, scale=scale
    )[:3]


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    groups = heads // tensor.size(1)
    return tensor if groups == 1 else tensor.repeat_interleave(groups, dim=1)


def _summed(gradient: Tensor, heads: int) -> Tensor:
    """The gradient of a tensor of so many heads, from that of `_with_heads`."""
    return gradient if gradient.size(1) == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the kernels could not address it."""
    step = _ALIGNMENT_BYTES // tensor.element_size()
    *strides, last = tensor.stride()
    is_aligned = tensor.data_ptr() % _ALIGNMENT_BYTES == 0
    if is_aligned and last == 1 and all(each > 0 and each % step == 0 for each in strides):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor with the strides of `empty_like(model)`. It is copied only if need be."""
    strides = torch.empty_like(model, device="meta").stride()
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    is_aligned = tensor.data_ptr() % _ALIGNMENT_BYTES == 0
    if is_aligned and all(size == 1 or found == wanted for size, found, wanted in dims):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
