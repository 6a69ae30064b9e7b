"""Which calls compute Sol-Attn: those that ask for it, and the long ones under a sparse patch."""

import torch
from torch import Tensor

from b200_attn import _arguments, _scope, _sol
from b200_attn._core import rules
from b200_attn._core.call import Call
from b200_attn._tracing import always, known, outside_graph

LEAST_TOKENS = 12_288  # under a patch, as in ComfyUI


def is_asked(says: _scope.Says) -> bool:
    return _scope.SPARSE in says and _scope.DENSE not in says


def follow_patches(call: Call, says: _scope.Says) -> None:
    """A call that this makes sparse goes to SDPA if it is declined."""
    if not is_asked(says) or call.foreign_reason is not None or call.head_dim != _sol.HEAD_DIM:
        return
    if not known(call.query_shape[-2] >= LEAST_TOKENS):
        return
    mask = call.mask
    if _scope.SQUARE_MASK in says and mask is not None:
        mask = mask[..., :1, :]
    if _misfit(call, mask) is None and not is_training(call):
        call.mask, call.if_faster = mask, True
        _set(call, outside_graph(_sol.setting_in, says))


def add(call: Call, setting: _sol.Setting) -> None:
    """Raises if Sol-Attn is not defined for the call. One that `is_training` stays dense."""
    if (complaint := call.non_tensor()) is not None:
        raise TypeError(complaint)
    if (misfit := _misfit(call, call.mask)) is not None:
        raise _arguments.InvalidArgument(f"sparse cannot be used where {misfit}")
    if not is_training(call):
        _set(call, setting)


def is_training(call: Call) -> bool:
    """Whether a gradient may be taken of this call, or of a repetition of it."""
    return _arguments.needs_gradient(call.query, call.key, call.value, call.mask) or (
        not call.is_traced and rules.may_run_twice()
    )


def _set(call: Call, setting: _sol.Setting) -> None:
    """In a graph the op places the sinks, so that the graph suits any length."""
    call.sol = setting if call.is_traced else _sol.placed(setting, call.key.size(-2))


def _misfit(call: Call, mask: Tensor | None) -> str | None:
    if call.query.is_nested or call.key.is_nested:
        return "a tensor is nested"
    if call.is_causal or _arguments.is_causal_bias(mask):
        return "the call is causal"
    if call.pattern is not None:
        return "the call has a block_mask or packed sequences"
    if call.dropout_p != 0:
        return "dropout is on"
    if known(call.query.size(-2) != call.key.size(-2)):
        return "query and key differ in length"
    if mask is None:
        return None
    if mask.dtype != torch.bool:
        return f"attn_mask is {mask.dtype}, and not a bool mask of keys"
    if mask.dim() < 2 or always(mask.stride(-2) == 0) or known(mask.size(-2) <= 1):
        return None
    return "attn_mask has a row for each query, and is not a mask of keys"
