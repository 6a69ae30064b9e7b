"""One call of a SageAttention function, and its result from the kernels."""

from collections.abc import Mapping
from typing import Any

import b200_attn
from b200_attn import _scope
from b200_attn._core.call import Call
from b200_attn.integrations import _flash

# These choose among SageAttention's ways to quantise. Only `precision` chooses ours.
HINTS = ("smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend")
# Hosts pass SDPA's arguments too, which `sageattn` takes and drops.
KEYWORDS = (*HINTS, "attn_mask", "dropout_p", "scale", "enable_gqa")
KNOWN = ("q", "k", "v", "tensor_layout", "is_causal", "sm_scale", "return_lse", *KEYWORDS)

_DIMENSIONS = {
    "HND": ("batch", "heads", "length", "head size"),
    "NHD": ("batch", "length", "heads", "head size"),
}


class SageCall:
    """`options` holds the arguments by name. Those that were left out have their usual defaults."""

    def __init__(self, options: Mapping[str, Any], precision: str | None = None) -> None:
        self.precision = None if precision is None else _scope.check(precision)
        self.layout = options.get("tensor_layout", "HND")
        if self.layout not in _DIMENSIONS:
            raise b200_attn.InvalidArgument(
                f'tensor_layout must be "HND" or "NHD", not {self.layout!r}'
            )
        tensors = [options[name] for name in "qkv"]
        for name, tensor in zip("qkv", tensors, strict=True):
            _flash.check_dimensions(name, tensor, *_DIMENSIONS[self.layout])
        _flash.check_batches(*tensors)
        self.query, self.key, self.value = (
            each.transpose(1, 2) if self.layout == "NHD" else each for each in tensors
        )
        self.mask = options.get("attn_mask")
        self.dropout_p = _flash.plain(options.get("dropout_p")) or 0
        self.is_causal = bool(options.get("is_causal"))
        self.scale = _flash.plain(options.get("sm_scale"))
        if (scale := _flash.plain(options.get("scale"))) is not None:
            if self.scale is not None and self.scale != scale:
                raise b200_attn.InvalidArgument(f"sm_scale is {self.scale}, but scale is {scale}")
            self.scale = scale

    def compute(self, with_lse: bool, if_faster: bool = False) -> Any:
        """The output, or a pair of it and the log-sum-exp, or None as from `_flash.attend`."""
        query, key, value = self.query, self.key, self.value
        is_grouped = bool(query.size(1) != key.size(1) or query.size(1) != value.size(1))
        options = self.mask, self.dropout_p, self.is_causal, self.scale, is_grouped
        with _flash.without_autocast(query):
            call = Call(query, key, value, *options)
            results = _flash.attend(call, with_lse, self.precision, if_faster)
        if results is None:
            return None
        out, lse = results
        # SageAttention's output is contiguous, so a host may call `view` on it.
        out = (out.transpose(1, 2) if self.layout == "NHD" else out).contiguous()
        return (out, lse) if with_lse else out
