"""Whether the kernels can serve a call, and if not, why.

Decisions use no tensor's values. Reasons quote no size, since under torch.compile that would fix
the size in the graph.
"""

import math

import torch

from b200_attn import _arguments, _torch
from b200_attn._kernels import devices, self_check, table
from b200_attn._kernels.extension import _C
from b200_attn._routing import views
from b200_attn._routing.call import Call
from b200_attn._tracing import always, outside_graph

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


def quick_reason(call: Call) -> str | None:
    """A reason that shows before the call is normalised. Most declined calls have one."""
    if call.foreign_reason is not None:
        return call.foreign_reason
    if call.is_traced:
        if (reason := outside_graph(devices.device_reason, call.device)) is not None:
            return reason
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
        return "a gradient is needed"
    return None


def late_reason(call: Call) -> str | None:
    """Any other reason, once the call is normalised."""
    if call.foreign_reason is not None:
        return call.foreign_reason
    if _torch.is_func_transform_active() or _torch.is_forward_ad_active():
        return "a torch.func transform or forward-mode AD is active"
    holds = always if call.is_traced else bool  # the op checks the limits again when it runs
    q_len, leading = call.query_shape[-2], call.leading
    if call.value_shape[-1] != call.head_dim:
        return "the head size of value differs from that of query"
    if holds(q_len > _C.MAX_LENGTH) or holds(call.key_shape[-2] > _C.MAX_LENGTH):
        return "a length is beyond 2^31 - 1024"
    if holds(math.prod(leading) * ((q_len + 127) // 128) > _C.MAX_QUERY_TILES):
        return "query has more than 2^30 tiles of 128 rows"
    if call.pattern is not None and (offsets := call.pattern.cu_seq_q) is not None:
        if holds(q_len > _C.MAX_PACKED_LENGTH) or holds(call.key_shape[-2] > _C.MAX_PACKED_LENGTH):
            return "there are more than 2^30 packed rows"
        # Each sequence may end in a part of a tile, and so may the rows before and after them.
        if holds(leading[-1] * (q_len // 128 + offsets.size(0) + 1) > _C.MAX_QUERY_TILES):
            return "the sequences may have more than 2^30 tiles of 128 rows"
    if len(leading) > 2:
        block_mask = None if call.pattern is None else call.pattern.block_mask
        for name, mask in (("attn_mask", call.mask), ("block_mask", block_mask)):
            if mask is not None and not views.is_viewable(mask, leading[:-1]):
                return f"the batch dimensions of {name} cannot be merged without a copy"
    if call.is_traced:  # the gate checks too, but the graph's first run may be a capture
        return outside_graph(self_check.objection, call.device, call.needs(), call.precision)
    return None
