"""`b200_attn::attention`, the op that graphs hold. For speed, eager calls go straight to the gate.

Exported programs hold it too, so a new feature becomes a last argument with a default.
"""

import functools
import inspect
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from b200_attn import _arguments, _packed, _scope, _strict, _torch
from b200_attn._core import fallback, gradient, layout, router, rules, sparsity
from b200_attn._core.call import Call
from b200_attn._kernels import table
from b200_attn._pattern import PLAIN, Pattern

_NAME = "b200_attn::attention"

torch.library.define(
    _NAME,
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, "
    "float? scale=None, bool with_lse=False, bool lower_right=False, Tensor? block_mask=None, "
    "int block_rows=128, int block_keys=128, Tensor? cu_seq_q=None, Tensor? cu_seq_k=None, "
    'str precision="exact", bool if_faster=False, float? sol_tau=None, int sink_start=0, '
    "int sink_stop=0, bool dense_sink_rows=True) -> (Tensor, Tensor)",
)


@torch.library.impl(_NAME, "CompositeExplicitAutograd")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    lower_right: bool = False,
    block_mask: Tensor | None = None,
    block_rows: int = 128,
    block_keys: int = 128,
    cu_seq_q: Tensor | None = None,
    cu_seq_k: Tensor | None = None,
    precision: str = _scope.EXACT,
    if_faster: bool = False,
    sol_tau: float | None = None,
    sink_start: int = 0,
    sink_stop: int = 0,
    dense_sink_rows: bool = True,
) -> tuple[Tensor, Tensor]:
    _check_rank(query)
    _cover_second_pass()
    call = Call(query, key, value, attn_mask, 0, is_causal, scale)
    if call.foreign_reason is not None:
        raise _arguments.InvalidArgument(call.foreign_reason)
    call.dtype, call.is_traced = query.dtype, False  # it has no autocast, and is past all tracing
    call.if_faster = if_faster
    call.precision = precision if precision in _scope.PRECISIONS else _scope.check(precision)
    pattern = Pattern(lower_right, block_mask, block_rows, block_keys, cu_seq_q, cu_seq_k)
    if lower_right or block_mask is not None or cu_seq_q is not None:
        call.pattern = pattern
    if sol_tau is not None:
        sparsity.add(call, (sol_tau, sink_start, sink_stop, dense_sink_rows))

    if if_faster and not _strict.active and rules.is_too_small(call):
        outcome: fallback.Results | str = rules.TOO_SMALL
    else:
        arguments = query, key, value, attn_mask, is_causal, scale, with_lse, *pattern
        outcome = router.launch(call, arguments)
    if isinstance(outcome, str):
        fallback.record(call, outcome, warn=query.is_cuda and not if_faster)
        outcome = _without_kernels(call, with_lse)
    out, lse = outcome
    return out, lse if with_lse and lse is not None else query.new_empty(0, dtype=torch.float32)


@torch.library.impl(_NAME, "Autograd")
def _differentiable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    *others: Any,
) -> tuple[Tensor, Tensor]:
    """`register_autograd` would not do, since the formula needs an exact launch with the LSE."""
    op, first = torch.ops.b200_attn.attention.default, (query, key, value, attn_mask)
    if not _arguments.needs_gradient(*first):
        with _torch.below_autograd():
            return op(*first, is_causal, scale, with_lse, *others)
    _check_rank(query)
    pattern = Pattern(*others[: len(PLAIN)])
    reason = gradient.OF_LSE if with_lse else gradient.reason(attn_mask, scale, pattern)
    if query.dtype not in table.DTYPES or query.size(3) not in table.HEAD_DIMS:
        reason = "a gradient is needed, in a dtype or at a head size that no kernel has"
    needs = query.dtype, int(query.size(3)), attn_mask is not None, 0
    if reason := reason or router.check_backward(query.device, needs):
        raise ValueError(
            f"this op has no backward pass for a call with such a query, key, value or attn_mask: "
            f"{reason}. b200_attn.attention sends such calls to its fallback."
        )
    arguments = *first, is_causal, scale, True, *pattern
    with torch.no_grad(), _torch.below_autograd():
        out, lse = op(*arguments)
    return gradient.attach(arguments, out, lse, None), lse.new_empty(0)


def _cover_second_pass() -> None:
    """In the first pass of a checkpoint, makes the patches that cover it cover the second too.

    A compiled part would otherwise be compiled anew once they have ended, or on autograd's thread,
    and save other tensors.
    """
    if (hooks := _torch.saved_tensor_hooks(True)) is None:
        return
    says = _scope.process.says | _scope.thread.says
    if says and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        checkpoint: Any = inspect.getclosurevars(hooks[0]).nonlocals.get("frame")
        recompute = getattr(checkpoint, "recompute_fn", None)
        if recompute is not None and not isinstance(recompute, functools.partial):
            checkpoint.recompute_fn = functools.partial(_scope.call_under, says, recompute)


def _without_kernels(call: Call, with_lse: bool) -> fallback.Results:
    """The op's results, with the dtypes and strides that its fake has promised the graph."""
    query, key, value = call.query, call.key, call.value
    _arguments.check_types(query, key, value, call.mask)
    _arguments.check_shapes(query.shape, key.shape, value.shape, enable_gqa=True)
    if call.mask is not None:
        call.mask = call.mask[(None,) * (4 - call.mask.dim())]
    call.enable_gqa = key.size(1) != query.size(1) or value.size(1) != query.size(1)
    with torch.autocast(query.device.type, enabled=False):
        out, lse = fallback.compute(call, with_lse)
    return layout.like(out, layout.empty_output(query)), lse


@torch.library.register_fake(_NAME)
def _fake_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    with_lse: bool = False,
    *others: Any,
) -> tuple[Tensor, Tensor]:
    # One meta tensor among real ones leads here too, and must not get an unwritten result.
    _arguments.check_types(query, key, value, attn_mask)
    for name, field in zip(Pattern._fields, others, strict=False):
        if isinstance(field, Tensor) and field.device != query.device:
            raise _arguments.InvalidArgument(f"{name} must be on the device of query")
    _check_rank(query)
    lse = query.new_empty(query.shape[:3] if with_lse else 0, dtype=torch.float32)
    return layout.empty_output(query), lse


def _check_rank(query: Tensor) -> None:
    if query.dim() != 4:
        raise _arguments.InvalidArgument(f"query must have 4 dimensions, not {query.dim()}")


@register_flop_formula(torch.ops.b200_attn.attention, get_raw=True)
def _flops(query: Tensor, key: Tensor, *others: Any, **kwargs: object) -> int:
    """Two matrix products, whatever is masked, as PyTorch counts SDPA's."""
    total_q, total_k = query.size(2), key.size(2)
    *_, cu_seq_q, cu_seq_k = Pattern(*others[5 : 5 + len(PLAIN)])
    if cu_seq_q is None or cu_seq_k is None:
        scores = total_q * total_k
    elif type(cu_seq_q) is not Tensor or cu_seq_q.is_meta:  # no values: take equal lengths
        scores = total_q * total_k // torch.sym_max(cu_seq_q.size(0) - 1, 1)
    else:
        q_lens, kv_lens = (
            [end - begin for begin, end in pairwise(offsets)]
            for offsets in _packed.bounds(cu_seq_q, cu_seq_k, total_q, total_k)
        )
        scores = sum(q_len * kv_len for q_len, kv_len in zip(q_lens, kv_lens, strict=True))
    return 4 * math.prod(query.shape[:2]) * scores * query.size(3)
