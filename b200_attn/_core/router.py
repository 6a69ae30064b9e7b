"""Hands a call to a kernel or to the fallback. Every entry point comes through here."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from b200_attn import _packed, _scope, _sol, _stats, _strict, _torch, _warnings
from b200_attn._arguments import InvalidArgument
from b200_attn._core import fallback, gradient, layout, rules, sparsity
from b200_attn._core.call import Call
from b200_attn._core.fallback import Results
from b200_attn._kernels import table
from b200_attn._kernels.extension import _C
from b200_attn._pattern import PLAIN
from b200_attn._selfcheck import admission
from b200_attn._tracing import always, known, outside_graph

# A call as the op and the extension take it: query, key and value in four dimensions, attn_mask,
# is_causal, scale, with_lse, and the fields of a `Pattern`.
Arguments = tuple[Any, ...]


def attend(call: Call, with_lse: bool) -> Results:
    """Serves a call wherever a kernel can, and falls back otherwise."""
    outcome = rules.reason(call) or _serve(call, with_lse)
    if not isinstance(outcome, str):
        return outcome
    fallback.record(call, outcome, warn=call.query.is_cuda)
    return fallback.compute(call, with_lse)


def attend_if_faster(
    call: Call, says: _scope.Says, with_lse: bool = False, *, as_sdpa: bool = False
) -> Results | None:
    """Serves a call where that is a gain. Any other is counted, and left to the caller as None.

    With `as_sdpa` the output has the layout that SDPA's would have had.
    """
    call.if_faster, call.precision = True, rules.precision(says)
    if _scope.SPARSE in says and not with_lse:  # a ring takes the LSE, of a part of the keys
        sparsity.follow_patches(call, says)
    return attend_if_served(call, with_lse, as_sdpa)


def attend_if_served(call: Call, with_lse: bool, as_sdpa: bool = False) -> Results | None:
    """Serves a call wherever a kernel can. Any other is counted, and left to the caller as None."""
    outcome = rules.reason(call) or _serve(call, with_lse)
    if not isinstance(outcome, str):
        return (layout.like_sdpa(outcome[0], call), outcome[1]) if as_sdpa else outcome
    fallback.record(call, outcome, warn=False)
    # In a graph, strict mode's refusal is raised only if the results depend on it.
    return fallback.compute(call, with_lse) if _strict.active and is_dynamo_compiling() else None


def foresee(call: Call) -> int | str:
    """The index of the kernel that would serve a call, or why none would."""
    if (reason := rules.reason(call)) is not None:
        return reason
    if call.needs_gradient and (reason := outside_graph(check_backward, call.device, call.needs())):
        return reason
    wishes = call.device, call.needs(), call.precision, call.if_faster
    if not call.is_traced:
        return _foresee(*wishes, _arguments(call, False), False, call.sol)
    # A graph may meet any length, and is told the kernel of a long call. Only constants leave it.
    query, key, value, mask = _arguments(call, False)[:4]
    by_head, by_row = (
        mask is not None and mask.dim() >= -dim and _varies(mask, dim) for dim in (-3, -2)
    )
    is_grouped = not (known(key.size(1) == query.size(1)) and known(value.size(1) == query.size(1)))
    scale = 1.0 if call.scale is None or known(call.scale > 0) else 0.0
    mask_kind = (torch.bool if mask is None else mask.dtype), by_head, by_row
    return outside_graph(
        _foresee_long, wishes, always(call.is_causal), mask_kind, is_grouped, scale
    )


def launch(call: Call, arguments: Arguments, copies: int = 0) -> Results | str:
    """The gate: launches and counts a call, or says why it must not be launched."""
    wishes = call.device, call.needs(), call.precision, call.if_faster
    try:
        permit = _permit(*wishes, arguments, False, call.sol)
    except OverflowError as beyond_limits:
        return str(beyond_limits)
    if isinstance(permit, str):
        return permit
    tuning, in_eight_bits = permit
    rest = False, None, call.sol
    try:
        try:
            out, lse, copied, kernel = _C.forward(*arguments, tuning, in_eight_bits, *rest)
        except torch.OutOfMemoryError:
            if not in_eight_bits:
                raise
            # 8 bits are a permission, and the exact kernel needs no room for quantised copies.
            out, lse, copied, kernel = _C.forward(*arguments, tuning, False, *rest)
    except OverflowError as beyond_limits:
        return str(beyond_limits)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    if call.pattern is not None and not (out.numel() and call.key.numel()):
        _packed.assert_offsets(call.pattern, call.query, call.key)  # no kernel has read them
    _stats.count(call.signature(), kernel, copies + copied)
    return out, lse


def check_backward(device: torch.device, needs: table.Needs) -> str | None:
    return admission.of(device).clear_backward(needs)


def _serve(call: Call, with_lse: bool) -> Results | str:
    if call.needs_gradient:
        if with_lse:
            return gradient.OF_LSE
        # Once it is in a graph, such a call can no longer be left to SDPA.
        fate = foresee(call) if call.is_traced else check_backward(call.device, call.needs())
        if isinstance(fate, str):
            return fate
    # The gate checks too, but a graph's first run may be a capture, in which it cannot.
    if call.is_traced and (
        reason := outside_graph(_check, call.device, call.needs(), call.precision)
    ):
        return reason
    arguments = _arguments(call, with_lse)
    # Tracers and dispatch modes need the op, which has a fake and a count of FLOPs.
    if call.is_traced or _torch.count_dispatch_modes():
        # Only a call that SDPA takes has a fallback that may be faster.
        if_faster = (
            call.if_faster and call.pattern is None and not (with_lse or call.needs_gradient)
        )
        wishes = call.precision, if_faster, *(call.sol or ())
        outcome = torch.ops.b200_attn.attention.default(*arguments, *wishes)
    elif call.is_canonical and not call.needs_gradient:
        return launch(call, arguments)
    else:
        tensors, batch_shape = (call.query, call.key, call.value), call.leading[:-1]
        copies = sum(not layout.is_viewable(each, batch_shape) for each in tensors)
        outcome = (_launch_and_record if call.needs_gradient else launch)(call, arguments, copies)
    if isinstance(outcome, str) or call.is_canonical:
        return outcome
    out = outcome[0].view(*call.leading, *outcome[0].shape[-2:])
    return out, outcome[1].view(out.shape[:-1]) if with_lse else None


def _launch_and_record(call: Call, arguments: Arguments, copies: int) -> Results | str:
    with torch.no_grad():
        outcome = launch(call, (*arguments[:6], True, *arguments[7:]), copies)  # with the LSE
    if isinstance(outcome, str):
        return outcome
    return gradient.attach(arguments, *outcome, gradient.stock_backend(call)), None


def _arguments(call: Call, with_lse: bool) -> Arguments:
    query, key, value, mask, pattern = call.query, call.key, call.value, call.mask, call.pattern
    if not call.is_canonical:
        batch_shape = call.leading[:-1]
        query = layout.as_4d(query, batch_shape, call.leading[-1] if call.leading else 1)
        key, value = layout.as_4d(key, batch_shape), layout.as_4d(value, batch_shape)
        mask = None if mask is None else layout.as_4d(mask, batch_shape)
        if pattern is not None and pattern.block_mask is not None:
            pattern = pattern._replace(block_mask=layout.as_4d(pattern.block_mask, batch_shape))
    return query, key, value, mask, call.is_causal, call.scale, with_lse, *(pattern or PLAIN)


def _check(device: torch.device, needs: table.Needs, precision: str) -> str | None:
    return admission.of(device).clear(needs, precision).reason


def _permit(
    device: torch.device,
    needs: table.Needs,
    precision: str,
    if_faster: bool,
    arguments: Arguments,
    is_pinned: bool = False,
    sol: _sol.Setting | None = None,
) -> tuple[int, bool] | str:
    """The tuning to launch with and whether 8 bits may be used, or why there must be no launch."""
    if precision != _scope.EXACT and rules.may_run_twice():
        precision = _scope.EXACT
    gpu = admission.of(device)
    tuning = gpu.tunings.get(needs[0], table.DEFAULT)
    if not gpu.is_checked:
        return tuning, precision == _scope.EIGHT_BIT
    reason, in_eight_bits = gpu.clearances.get((needs, precision)) or gpu.clear(needs, precision)
    if reason is None and gpu.slower and if_faster and not _strict.active:
        kernel = gpu.choose(arguments, tuning, in_eight_bits, is_pinned, sol)
        if kernel in gpu.slower:
            _warnings.warn_once(
                "b200_attn: on this GPU a kernel was slower than PyTorch's SDPA, so its calls are "
                "left to SDPA. b200_attn.stats() shows which. `python -m b200_attn tune` may help."
            )
            reason = f"SDPA was faster than {table.name(gpu.slower[kernel])} on this GPU"
    return reason or (tuning, in_eight_bits)


def _foresee(
    device: torch.device,
    needs: table.Needs,
    precision: str,
    if_faster: bool,
    arguments: Arguments,
    is_pinned: bool,
    sol: _sol.Setting | None = None,
) -> int | str:
    try:
        permit = _permit(device, needs, precision, if_faster, arguments, is_pinned, sol)
        if isinstance(permit, str):
            return permit
        return admission.of(device).choose(arguments, *permit, is_pinned, sol)
    except OverflowError as beyond_limits:
        return str(beyond_limits)


def _foresee_long(wishes: Any, *kind: Any) -> int | str:
    device, needs, precision, if_faster = wishes
    return _foresee(device, needs, precision, if_faster, table.long_call(needs, *kind), True)


def _varies(mask: Tensor, dim: int) -> bool:
    return not (always(mask.size(dim) == 1) or always(mask.stride(dim) == 0))
