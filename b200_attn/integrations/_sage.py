"""One call of a SageAttention function, and its result from the kernels."""

from collections.abc import Mapping
from typing import Any

import b200_attn
from b200_attn import _precision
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
        self.precision = _precision.or_in_force(precision)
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
        self.dropout_p = options.get("dropout_p") or 0
        self.is_causal = bool(options.get("is_causal"))
        self.scale = options.get("sm_scale")
        if (scale := options.get("scale")) is not None:
            if self.scale is not None and self.scale != scale:
                raise b200_attn.InvalidArgument(f"sm_scale is {self.scale}, but scale is {scale}")
            self.scale = scale

    def _call(self, function: Any, **more: Any) -> Any:
        query, key, value = self.query, self.key, self.value
        is_grouped = query.size(1) != key.size(1) or query.size(1) != value.size(1)
        arguments = query, key, value, self.mask, self.dropout_p, self.is_causal
        with _flash.without_autocast(query):
            return function(*arguments, scale=self.scale, enable_gqa=bool(is_grouped), **more)

    def reason(self, *, patched: bool = False) -> str | None:
        """Why no kernel would serve the call."""
        return self._call(b200_attn.explain, patched=patched).reason

    def compute(self, with_lse: bool) -> Any:
        """The output, or a pair of it and the log-sum-exp."""
        if with_lse:
            out, lse = self._call(b200_attn.attention_with_lse, precision=self.precision)
        else:
            out = self._call(b200_attn.attention, precision=self.precision)
        # SageAttention's output is contiguous, so a host may call `view` on it.
        out = (out.transpose(1, 2) if self.layout == "NHD" else out).contiguous()
        return (out, lse) if with_lse else out
