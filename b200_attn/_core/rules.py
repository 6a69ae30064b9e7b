"""Whether the kernels get a call, and if not, why. The extension knows the limits on sizes.

Decisions use no tensor's values. Reasons quote no size, since under torch.compile that would fix
the size in the graph.
"""

import math
import sys
from typing import Any

import torch

from b200_attn import _arguments, _backward, _scope, _sol, _strict, _torch
from b200_attn._core import gradient, layout
from b200_attn._core.call import Call
from b200_attn._kernels import devices, table
from b200_attn._kernels.extension import _C
from b200_attn._tracing import always, known, outside_graph

TOO_SMALL = "SDPA is faster at this shape"

# By head dim: queries, keys, and scores in the whole call. They are set from
# `python -m benchmarks sweep` on Hopper.
_LEAST_SIZES = {64: (1024, 1024, 2**28), 128: (512, 256, 24_000_000)}
# The same for a call that needs a gradient, from `python -m benchmarks training_sweep`.
_LEAST_TRAINING_SIZES = {64: (2048, 2048, 2**30), 128: (2048, 2048, 500_000_000)}

# An int, since a named float makes torch.compile(dynamic=True) trace the model twice.
_MAX_SCALE = int(_C.MAX_SCALE)

# Worded once, since a declined call has only microseconds to spare.
_OTHER_HEAD_DIM = f"the head size is not {table.HEAD_DIMS_IN_WORDS}"
_OTHER_SCALE = f"the scale is not finite, or is beyond {_C.MAX_SCALE:g}".replace("e+", "e")
_OTHER_DTYPE = {
    dtype: f"the dtype is {dtype}, not {table.DTYPES_IN_WORDS}"
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


def precision(says: _scope.Says) -> str:
    """8 bits if something that covers the call asks for them, and nothing says "exact"."""
    is_asked = _scope.EIGHT_BIT in says and _scope.EXACT not in says
    return _scope.EIGHT_BIT if is_asked else _scope.EXACT


def may_run_twice() -> bool:
    """Whether a call that is running, and not traced, may be in either pass of a checkpoint.

    It must then be exact and dense even if it needs no gradient. The other pass may need one, or
    lie outside the patch, and the gradients would be those of another function.
    """
    if _torch.saved_tensor_hooks(True) is not None or _torch.current_backward_pass() != -1:
        return True
    # What is left is the first pass of a reentrant checkpoint, which is the `forward` of some
    # autograd.Function. Only those, and inference mode, switch forward-mode AD off.
    if _torch.is_forward_ad_enabled():
        return False
    contexts: list[Any] = []
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            contexts.append(frame.f_locals.get("ctx"))
    if not contexts:
        return not torch.is_inference_mode_enabled()
    # Hosts also wrap their inference in such functions. Those lead to no other node.
    return any(getattr(each, "next_functions", None) for each in contexts)


def is_too_small(call: Call) -> bool:
    """The kernels serve only calls that are large enough to beat SDPA, whatever the values.

    In traced code it adds no guard, and says yes only if that is so for every size that the graph
    may meet. A call that needs a gradient does add one, since the op cannot leave that to SDPA.
    """
    holds = (known if call.needs_gradient else always) if call.is_traced else bool
    q_len, kv_len = call.query_shape[-2], call.key_shape[-2]
    if holds(call.is_causal) and call.pattern is None:
        kv_len = (torch.sym_min if call.is_traced else min)(q_len, kv_len) // 2  # for a mean row
    scores = math.prod(call.query_shape[:-1]) * kv_len
    least_sizes = _LEAST_TRAINING_SIZES if call.needs_gradient else _LEAST_SIZES
    least_queries, least_keys, least_scores = least_sizes[call.head_dim]
    if holds(q_len < least_queries) or holds(kv_len < least_keys) or holds(scores < least_scores):
        return True
    if call.mask is None:
        return False
    # The kernels read a mask once more than SDPA does, so several heads must share that cost.
    dims = zip(call.mask.shape, call.mask.stride(), strict=True)
    return holds(scores < 2 * math.prod([size for size, step in dims if not holds(step == 0)]))


def reason(call: Call) -> str | None:
    """Why a call is declined. It leaves a call that is not declined normalised.

    A call that was meant for SDPA meets the cheap reasons first, since SDPA checks its arguments
    too. Any other has invalid arguments named in an error, also where it is declined.
    """
    if call.if_faster and (found := _quick_reason(call) or _reason_to_leave(call)):
        return found
    if call.foreign_reason is None:
        call.normalise()
    elif (complaint := call.non_tensor()) is not None:
        raise TypeError(complaint)
    return (None if call.if_faster else _quick_reason(call)) or _late_reason(call)


def _quick_reason(call: Call) -> str | None:
    if call.foreign_reason is not None:
        return call.foreign_reason
    if call.is_traced:
        if (found := outside_graph(devices.device_reason, call.device)) is not None:
            return found
    elif isinstance(gpu := devices.find_gpu(call.device), str):
        return gpu
    if call.dtype not in table.DTYPES:
        return _OTHER_DTYPE[call.dtype]
    if call.head_dim not in table.HEAD_DIMS:
        return _OTHER_HEAD_DIM
    if call.dropout_p != 0:
        return "dropout is on"
    if call.scale is not None and not -_MAX_SCALE <= call.scale <= _MAX_SCALE:
        return _OTHER_SCALE
    if _arguments.needs_gradient(call.query, call.key, call.value, call.mask):
        call.needs_gradient, call.precision = True, _scope.EXACT
        return gradient.reason(call.mask, call.scale, call.pattern)
    return None


def _reason_to_leave(call: Call) -> str | None:
    """Why SDPA keeps a call that the kernels could serve."""
    # Some hosts wrap every call in sdpa_kernel, so only this one choice is taken as a refusal.
    if not (
        _torch.is_cudnn_sdpa_enabled()
        or _torch.is_flash_sdpa_enabled()
        or _torch.is_efficient_sdpa_enabled()
    ):
        return "sdpa_kernel allows only the math backend"
    is_exported = call.is_traced and outside_graph(_is_exporting)
    if is_exported and _scope.KEEP_IN_EXPORT not in _scope.in_force():
        return "torch.export is recording"  # its program must load where this package is missing
    # Where the answer depends on a size that is a symbol, the op asks again each time it runs.
    return TOO_SMALL if not _strict.active and is_too_small(call) else None


def _is_exporting() -> bool:
    """Traced, torch's function answers yes under torch.compile too."""
    return torch.compiler.is_exporting()


def _late_reason(call: Call) -> str | None:
    if call.foreign_reason is not None:
        return call.foreign_reason
    if _torch.is_func_transform_active() or _torch.dual_levels._current_level >= 0:
        return "a torch.func transform or forward-mode AD is active"
    if call.value_shape[-1] != call.head_dim:
        return "the head size of value differs from that of query"
    if call.sol is not None and call.head_dim != _sol.HEAD_DIM:
        return f"the call is sparse, and the head size is not {_sol.HEAD_DIM}"
    if len(call.leading) > 2:
        block_mask = None if call.pattern is None else call.pattern.block_mask
        for name, mask in (("attn_mask", call.mask), ("block_mask", block_mask)):
            if mask is not None and not layout.is_viewable(mask, call.leading[:-1]):
                return f"the batch dimensions of {name} cannot be merged without a copy"
    if call.needs_gradient and call.if_faster and not _strict.active:
        return _reason_to_leave_training(call)
    return None


def _reason_to_leave_training(call: Call) -> str | None:
    """Why SDPA keeps a normalised call that needs a gradient."""
    # A selective checkpoint is such a mode. It would keep SDPA's results, but compute ours twice.
    if not call.is_traced and _torch.count_dispatch_modes():
        return "a gradient is needed, under a dispatch mode"
    if _backward.trips_cudnn(call.query_shape[-2], call.key_shape[-2], call.is_causal):
        return TOO_SMALL  # we would use a slower backward kernel than it does
    # The two passes of a checkpoint must save the same tensors, also if only one is patched.
    if call.is_canonical and (
        call.is_traced or gradient.stock_backend(call) in gradient.COPIED_BACKENDS
    ):
        return None
    return "a gradient is needed, and SDPA would use neither cuDNN nor flash"
