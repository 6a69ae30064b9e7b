"""The layouts of a call's tensors: the op's view of the inputs, and the output's strides."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from b200_attn import _scope, _torch
from b200_attn._core.call import Call
from b200_attn._tracing import always, known

_MATH = SDPBackend.MATH.value
_FLASH = SDPBackend.FLASH_ATTENTION.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value


def as_4d(tensor: Tensor, batch_shape: list[int], heads: int = -1) -> Tensor:
    """Broadcasts to the batch shape, and to `heads` if given, and flattens the batch."""
    expanded = _expand(tensor, batch_shape, heads)
    return expanded.reshape(math.prod(batch_shape), *expanded.shape[-3:])


def is_viewable(tensor: Tensor, batch_shape: list[int]) -> bool:
    """Whether `as_4d` needs no copy."""
    if len(batch_shape) <= 1:
        return True
    expanded = _expand(tensor, batch_shape, -1)
    dims = [dim for dim, size in enumerate(batch_shape) if size != 1]
    return all(
        expanded.stride(dims[index - 1]) == expanded.stride(dims[index]) * batch_shape[dims[index]]
        for index in range(1, len(dims))
    )


def _expand(tensor: Tensor, batch_shape: list[int], heads: int) -> Tensor:
    while tensor.dim() < 3:
        tensor = tensor.unsqueeze(0)
    return tensor.expand(*batch_shape, heads, -1, -1)


def empty_output(query: Tensor) -> Tensor:
    """An uninitialised output for a four-dimensional query."""
    order = output_order(query)
    return torch.empty_permuted(query.shape, order, dtype=query.dtype, device=query.device)


def output_order(query: Tensor) -> list[int]:
    """The output's dimensions, outermost first: `output_strides` of csrc/host/call.cpp."""
    sizes, strides = query.shape, query.stride()

    def lies_inside(inner: int, outer: int) -> bool:
        if known(strides[inner] == 0) or known(strides[outer] == 0):
            return False
        if known(strides[inner] == strides[outer]):
            return known(sizes[inner] == 1) and not known(sizes[outer] == 1)
        # Where a size depends on a tensor's values, only divisibility can be told.
        return known(strides[inner] < strides[outer]) or (
            not known(strides[inner] > strides[outer])
            and known(strides[outer] % strides[inner] == 0)
        )

    order = [0, 1, 2]
    for first, second in itertools.combinations(range(3), 2):
        if lies_inside(order[first], order[second]):
            order[first], order[second] = order[second], order[first]
    return [*order, 3]


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """The tensor, dense with its dimensions in this order. It is copied only if need be."""
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(len(order))])


def like(tensor: Tensor, blank: Tensor) -> Tensor:
    """The tensor if it has the layout of `blank`, or else `blank`, filled with its values."""
    dims = zip(tensor.shape, tensor.stride(), blank.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in dims):
        return tensor
    return blank.copy_(tensor)


def like_sdpa(out: Tensor, call: Call) -> Tensor:
    """Gives the kernels' result for this normalised call the layout that SDPA's would have had.

    A model may `.view` it in a way that only that layout allows, and it differs by backend.
    """
    # For the lower-right diagonal, PyTorch chooses a backend as if the call were not causal.
    is_causal = call.is_causal and call.lower_right_bias is None
    arguments = call.query, call.key, call.value, call.mask, is_causal, call.enable_gqa
    if not call.is_traced:
        return _arrange(out, *arguments)
    model = torch.ops.b200_attn._empty_like_sdpa.default(out, *arguments)
    for size, ours, theirs in zip(out.shape, out.stride(), model.stride(), strict=True):
        if not always(ours == theirs) and not always(size == 1):
            return torch.empty_like(model).copy_(out)
    return out


def _arrange(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
) -> Tensor:
    try:
        backend = _torch.choose_sdpa_backend(
            query, key, value, mask, 0.0, is_causal, enable_gqa=enable_gqa
        )
    except (RuntimeError, IndexError):  # SDPA would have refused the call: no layout is expected
        return out
    if backend == _MATH:
        return out.contiguous()
    if backend == _EFFICIENT:
        return in_order(out, [0, 2, 1, 3])
    # The others allocate with `empty_like(query)`, which follows the query's strides as the kernels
    # do. But where a stride is zero or two are equal, its order depends on how it sees the query.
    steps = [step for size, step in zip(query.shape, query.stride(), strict=True) if size != 1]
    is_unambiguous = 0 not in steps and len(set(steps)) == len(steps)
    if is_unambiguous or query.shape != out.shape:
        return out
    if backend == _FLASH:
        return like(out, torch.empty_like(query.transpose(-2, -3)).transpose(-2, -3))
    return like(out, torch.empty_like(query))


# A tracer's tensors cannot be asked for a backend, but SDPA can be run on them at no cost. The
# graph uses only this op's strides, so the compiler drops it.
torch.library.define(
    "b200_attn::_empty_like_sdpa",
    "(Tensor out, Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, "
    "bool enable_gqa) -> Tensor",
)


@torch.library.impl("b200_attn::_empty_like_sdpa", "CompositeExplicitAutograd")
def _empty_like_sdpa(out: Tensor, *arguments: Tensor) -> Tensor:
    return _arrange(torch.empty_like(out), *arguments)  # type: ignore[arg-type]


@torch.library.register_fake("b200_attn::_empty_like_sdpa")
def _fake_empty_like_sdpa(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
) -> Tensor:
    try:
        return _scope.stock_sdpa(query, key, value, mask, 0.0, is_causal, enable_gqa=enable_gqa)
    except RuntimeError:
        return torch.empty_like(out)
