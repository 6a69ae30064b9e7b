"""Decides on a call, and hands it to a backend. Every entry point comes through here."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from b200_attn import _precision, _stats, _strict, _torch
from b200_attn._backends import blockwise, fallback, kernel, sdpa
from b200_attn._kernels import self_check
from b200_attn._pattern import Pattern
from b200_attn._routing import layout, policy, repeats, rules, views
from b200_attn._routing.call import Call
from b200_attn._tracing import outside_graph

Results = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it was asked for

_NO_PATTERN = tuple(Pattern())


def attend_plainly(arguments: repeats.Arguments, with_lse: bool, precision: str) -> Results:
    """`attend`, for a call that has only SDPA's arguments."""
    facts = None
    if repeats.is_familiar(arguments[0]):
        facts, signature = repeats.look_up(arguments, False, precision)
        if signature and (results := _serve_again(arguments, signature, with_lse, precision)):
            return results
    call = Call(*arguments)
    call.precision = precision
    return attend(call, with_lse, facts)


def attend(call: Call, with_lse: bool, facts: repeats.Facts | None = None) -> Results:
    """A call of `attention`: served wherever a kernel can."""
    reason = _direct_reason(call)
    if reason is None:
        repeats.remember(call, facts)
        try:
            return _serve(call, with_lse)
        except kernel.Withheld as withheld:
            reason = str(withheld)
    return _decline(call, reason, with_lse, warn=call.query.is_cuda)


def drop_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A call of SDPA, with no function mode left to see it: served where that helps."""
    facts = None
    if repeats.is_familiar(args[0] if args else kwargs.get("query")):
        arguments, precision = _in_order(*args, **kwargs), _precision.in_force()
        facts, signature = repeats.look_up(arguments, True, precision)
        if signature and (results := _serve_again(arguments, signature, False, precision)):
            return results[0]

    call = Call(*args, **kwargs)
    reason = _drop_in_reason(call)
    if reason is None:
        return _serve_as_sdpa(call, facts)
    if call.foreign_reason is not None:
        if call.non_tensor() is not None:  # as when torch.fx traces
            return sdpa.call_recognisably(args, kwargs)
    elif not (call.is_traced or (call.is_causal and call.came_masked)):  # the usual way, kept short
        fallback.report(call.signature(), reason, False)
        return _torch.stock_sdpa(*args, **kwargs)
    return _decline(call, reason, with_lse=False, warn=False)[0]


def _in_order(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> repeats.Arguments:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


def foresee(call: Call, as_drop_in: bool) -> str | None:
    """The reason for which a call would be declined, if it would."""
    reason = _direct_reason(call)
    if as_drop_in:
        reason = _drop_in_reason(call)
    return reason or outside_graph(self_check.objection, call.device, call.needs(), call.precision)


def record_declined(call: Call, reason: str) -> None:
    """Counts a call that the caller will compute in its own way."""
    has_sizes = call.foreign_reason is None and not call.is_traced
    outside_graph(fallback.report, call.signature() if has_sizes else None, reason, False)


def _direct_reason(call: Call) -> str | None:
    """Invalid arguments are named in an error, also where the call would be declined."""
    if call.foreign_reason is None:
        call.normalise()
    elif (complaint := call.non_tensor()) is not None:
        raise TypeError(complaint)
    return rules.quick_reason(call) or rules.late_reason(call)


def _drop_in_reason(call: Call) -> str | None:
    """The cheap reasons come first, since SDPA checks the arguments of a declined call itself."""
    if (reason := rules.quick_reason(call) or policy.reason(call)) is not None:
        return reason
    if call.precision == _precision.EXACT:  # `explain` may have asked for another
        call.precision = _precision.in_force()
    call.normalise()
    return rules.late_reason(call) or policy.late_reason(call)


def _serve(call: Call, with_lse: bool) -> Results:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    pattern, copies = call.pattern, 0
    if not call.is_canonical:
        batch_shape = call.leading[:-1]
        heads = call.leading[-1] if call.leading else 1
        if not call.is_traced:
            copies = sum(not views.is_viewable(each, batch_shape) for each in (query, key, value))
        query = views.as_4d(query, batch_shape, heads)
        key, value = views.as_4d(key, batch_shape), views.as_4d(value, batch_shape)
        mask = None if mask is None else views.as_4d(mask, batch_shape)
        if pattern is not None and pattern.block_mask is not None:
            pattern = pattern._replace(block_mask=views.as_4d(pattern.block_mask, batch_shape))

    arguments = query, key, value, mask, call.is_causal, call.scale, with_lse
    # Tracers and dispatch modes need the op, which has a fake and a count of FLOPs.
    if not (call.is_traced or _torch.count_dispatch_modes()):
        out, lse = kernel.run(*arguments, pattern, call.signature(), call.precision, copies)
    elif call.precision == _precision.EIGHT_BIT:
        out, lse = torch.ops.b200_attn._eight_bit.default(*arguments, *(pattern or _NO_PATTERN))
    elif pattern is None:
        out, lse = torch.ops.b200_attn.attention.default(*arguments)
    else:
        out, lse = torch.ops.b200_attn._patterned.default(*arguments, *pattern)

    if not call.is_canonical:
        out = out.view(*call.leading, *out.shape[-2:])
        lse = lse.view(out.shape[:-1]) if with_lse and lse is not None else None
    return out, lse


def _serve_as_sdpa(call: Call, facts: repeats.Facts | None) -> Tensor:
    try:
        out = _serve(call, False)[0]
    except kernel.Withheld as withheld:
        return _decline(call, str(withheld), with_lse=False, warn=False)[0]
    arranged = layout.like_sdpa(out, call)
    if arranged is out:
        repeats.remember(call, facts)
    return arranged


def _serve_again(
    arguments: repeats.Arguments, signature: _stats.Signature, with_lse: bool, precision: str
) -> Results | None:
    """None if the gate is shut."""
    query, key, value, mask, _, is_causal, scale, _ = arguments
    try:
        return kernel.run(
            query, key, value, mask, is_causal, scale, with_lse, None, signature, precision
        )
    except kernel.Withheld:
        return None


def _decline(call: Call, reason: str, with_lse: bool, warn: bool) -> Results:
    is_plain = call.foreign_reason is None
    if not call.is_traced:
        fallback.report(call.signature() if is_plain else None, reason, warn)
    elif _strict.active and is_dynamo_compiling():
        # The results depend on the refusal, so the compiler can neither drop nor delay it.
        call.query = call.query + torch.ops.b200_attn._refuse(call.query.detach(), reason)
    else:
        outside_graph(fallback.report, None, reason, warn)

    mask, is_causal, pattern = call.mask, call.is_causal, call.pattern
    inputs, options = (call.query, call.key, call.value), (call.scale, call.enable_gqa)
    if pattern is not None and pattern.block_mask is None and call.lower_right_bias is not None:
        mask, is_causal, pattern = call.lower_right_bias, False, None  # as SDPA takes it
    if not with_lse and pattern is None:
        return sdpa.attend(*inputs, mask, call.dropout_p, is_causal, *options), None
    may_use_op = call.is_traced and is_plain
    return blockwise.attend(
        *inputs, mask, call.dropout_p, is_causal, *options, pattern, may_use_op=may_use_op
    )
