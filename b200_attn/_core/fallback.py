"""A call that no kernel serves: its count, warning or error, and its result from PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from b200_attn import (
    _arguments,
    _blockwise,
    _packed,
    _scope,
    _sol_blockwise,
    _stats,
    _strict,
    _torch,
    _warnings,
)
from b200_attn._core import layout, loop_ops  # noqa: F401  (loop_ops defines the ops)
from b200_attn._core.call import Call
from b200_attn._pattern import PLAIN
from b200_attn._tracing import outside_graph

Results = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it was asked for


def report(signature: _stats.Signature | None, reason: str, warn: bool = False) -> None:
    """Counts a declined call. Then it raises in strict mode, or warns once for each reason."""
    _stats.count(signature, reason)
    if _strict.active:
        raise _strict.UnsupportedAttention(reason)
    if warn:
        _warnings.warn_once(f"b200_attn is falling back to PyTorch: {reason}")


def record(call: Call, reason: str, warn: bool) -> None:
    """`report`, also in traced code. `compute` must follow there, if strict mode is on."""
    if call.if_faster:
        call.sol = None  # SDPA gets the call
    if not call.is_traced:
        report(call.signature() if call.foreign_reason is None else None, reason, warn)
    elif _strict.active and is_dynamo_compiling():
        # The results depend on the refusal, so the compiler can neither drop nor delay it.
        call.query = call.query + torch.ops.b200_attn._refuse(call.query.detach(), reason)
    else:
        outside_graph(report, None, reason, warn)


def compute(call: Call, with_lse: bool) -> Results:
    if not with_lse and call.sol is None:
        if call.pattern is None:
            return _by_sdpa(call, call.mask, call.is_causal), None
        # PyTorch's bias knows SDPA by its public name, under which another library may have put its
        # own function.
        is_known = F.scaled_dot_product_attention is _torch.sdpa
        if call.lower_right_bias is not None and call.pattern.block_mask is None and is_known:
            return _by_sdpa(call, call.lower_right_bias, False), None
    return _by_blocks(call)


def _by_sdpa(call: Call, mask: Tensor | None, is_causal: bool) -> Tensor:
    """SDPA, which here always takes a mask together with `is_causal`, as the kernels do."""
    if mask is None or not is_causal or not is_compiling():  # a tracer cannot try and fail
        arguments = call.query, call.key, call.value, mask, call.dropout_p, is_causal
        try:
            return _scope.stock_sdpa(*arguments, scale=call.scale, enable_gqa=call.enable_gqa)
        except RuntimeError as error:
            # The fused backends take both, and so are spared a mask of Lq x Lk.
            is_for_both = "should not be set when is_causal" in str(error)
            if mask is None or call.query.is_nested or not is_for_both:
                raise
    sizes = call.query.size(-2), call.key.size(-2)
    visible = torch.ones(sizes, dtype=torch.bool, device=mask.device).tril()
    both = mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)
    return _by_sdpa(call, both, False)


def _by_blocks(call: Call) -> Results:
    """What SDPA lacks: the log-sum-exp, block masks, packed sequences and Sol-Attn."""
    query, key, value, mask, is_causal = call.query, call.key, call.value, call.mask, call.is_causal
    if any(each.is_nested or each.layout != torch.strided for each in (query, key, value)):
        raise _arguments.InvalidArgument(
            "query, key and value must be dense tensors for attention_with_lse or a block_mask"
        )
    lower_right, block_mask, block_rows, block_keys, cu_seq_q, cu_seq_k = call.pattern or PLAIN
    if _arguments.is_causal_bias(mask):
        mask, is_causal, lower_right = None, True, True
    query, key, value, mask = _arguments.autocast(query, key, value, mask)

    # The ops suit only plain tensors in a graph.
    use_op = call.is_traced and call.foreign_reason is None
    use_op = use_op and call.dropout_p == 0 and not _torch.is_func_transform_active()
    if cu_seq_q is not None and cu_seq_k is not None:
        use_op = use_op or query.is_meta  # the loop would read the offsets, but the fake does not
        each_sequence = torch.ops.b200_attn._packed.default if use_op else _packed.attention
        out, lse = each_sequence(query, key, value, cu_seq_q, cu_seq_k, is_causal, call.scale)
    elif call.sol is not None:
        sol = torch.ops.b200_attn._sol.default if use_op else _sol_blockwise.attention
        out, lse = sol(query, key, value, mask, call.scale, call.enable_gqa, *call.sol)
    else:
        diagonal = None
        if is_causal:
            diagonal = key.size(-2) - query.size(-2) if lower_right else 0
        options = call.dropout_p, diagonal, call.scale, call.enable_gqa
        loop = torch.ops.b200_attn._blockwise.default if use_op else _blockwise.attention
        out, lse = loop(query, key, value, mask, *options, block_mask, block_rows, block_keys)
    if query.dim() == 4 and out.dim() == 4:
        out = layout.in_order(out, layout.output_order(query))
    return out, lse.float()


# An exception raised while torch.compile traces would surface as the compiler's own error. In
# strict mode the graph holds this op instead, which raises when it runs.
torch.library.define("b200_attn::_refuse", "(Tensor beside, str reason) -> Tensor")


@torch.library.impl("b200_attn::_refuse", "CompositeExplicitAutograd")
def _refuse(beside: Tensor, reason: str) -> Tensor:
    _stats.count(None, reason)
    raise _strict.UnsupportedAttention(reason)


@torch.library.register_fake("b200_attn::_refuse")
def _fake_refuse(beside: Tensor, reason: str) -> Tensor:
    return beside.new_empty(())
