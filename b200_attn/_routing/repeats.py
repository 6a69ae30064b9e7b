"""Remembers the eager calls that were launched as they stood, so that their repeats skip the rules.

A model makes the same few calls over and over, and recognising one is quicker than deciding on it.
So a rule may depend only on the facts that are read here, and on what never changes once it is
known, such as the GPU's model. The gate is never skipped, and a refusal is never remembered.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from b200_attn import _arguments, _stats, _strict, _torch
from b200_attn._kernels import table
from b200_attn._routing.call import Call

# SDPA's, in its order: query, key, value, attn_mask, dropout_p, is_causal, scale and enable_gqa.
Arguments = tuple[Tensor, Tensor, Tensor, Tensor | None, float, bool, float | None, bool]
Facts = tuple[Any, ...]

_MAX_ENTRIES = 1000
_ALIGNED = 8  # elements, in the 16 bytes that SDPA's efficient backend loads at a time
_CONSTANT_TYPES = {bool, int, float, type(None)}  # an option may also be a tensor, which can change

_query_shapes: set[tuple[int, ...]] = set()
_signatures: dict[Facts, _stats.Signature] = {}


def is_familiar(query: Any) -> bool:
    """Whether a query like this one has been served. It spares most declined calls `look_up`."""
    return (
        type(query) is Tensor
        and not is_dynamo_compiling()
        and query.dtype in table.DTYPES
        and not (query.requires_grad or query.is_nested)
        and query.shape in _query_shapes
    )


def look_up(
    arguments: Arguments, as_drop_in: bool, precision: str
) -> tuple[Facts | None, _stats.Signature | None]:
    """For a call with a familiar query: its facts if it is ordinary, and its signature if known."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if (
        not type(key) is type(value) is Tensor
        or key.requires_grad
        or value.requires_grad
        or (mask is not None and (type(mask) is not Tensor or mask.requires_grad))
        or is_compiling()
        or _torch.count_dispatch_modes()
        or _torch.is_jit_tracing()
        or _torch.is_func_transform_active()
        or _torch.is_forward_ad_active()
    ):
        return None, None
    try:
        facts = (
            (query.shape, query.dtype, query.device, query.layout),
            (key.shape, key.dtype, key.device, key.layout),
            (value.shape, value.dtype, value.device, value.layout),
            mask is None or (mask.shape, mask.dtype, mask.device, mask.layout),
            (dropout_p, is_causal, scale, enable_gqa),
            _torch.is_any_autocast_enabled() and _arguments.autocast_dtype(query),
            # The rest choose SDPA's backend, and with it the layout that the drop-in must give.
            as_drop_in
            and (
                (query.stride(), key.stride(), value.stride(), mask is None or mask.stride()),
                query.storage_offset() % _ALIGNED,
                key.storage_offset() % _ALIGNED,
                value.storage_offset() % _ALIGNED,
            ),
            as_drop_in and (_torch.sdpa_settings(), _strict.active, precision),
        )
        return facts, _signatures.get(facts)
    except (RuntimeError, TypeError):  # a nested or sparse tensor, or an option with no hash
        return None, None


def remember(call: Call, facts: Facts | None) -> None:
    """Takes a call that is to be served, and its facts if they were read before it was decided."""
    if call.is_traced or call.was_cast or not call.is_canonical or call.pattern is not None:
        return
    if len(_query_shapes) >= _MAX_ENTRIES or len(_signatures) >= _MAX_ENTRIES:
        forget()
    _query_shapes.add(call.query_shape)
    options = call.dropout_p, call.is_causal, call.scale, call.enable_gqa
    if facts is None or not set(map(type, options)) <= _CONSTANT_TYPES:
        return
    # Another thread may have changed a setting while the call was being decided.
    if facts[-1] in (False, (_torch.sdpa_settings(), _strict.active, call.precision)):
        _signatures[facts] = call.signature()


def forget() -> None:
    _query_shapes.clear()
    _signatures.clear()
