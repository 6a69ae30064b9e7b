"""The attention functions of HunyuanVideo 1.5's own code base.

Its flash modes import flash-attn in every call, and its "torch" mode is FlexAttention. All compute
the same, so all are sent to the functions of the flash modes, and those are served with a key mask.
"""

from typing import Any

import b200_attn
from b200_attn._arguments import needs_gradient
from b200_attn._core.call import Call
from b200_attn._takeover import adapters
from b200_attn.integrations import _flash, _real_flash

KNOWN = ("qkv", "key_padding_mask", "causal", "dropout_p", "softmax_scale", "deterministic")


def _has_flash_attn() -> bool:
    """Both of its flash modes need flash-attn 2."""
    return _real_flash.find(_real_flash.FLASH_2, "flash_attn_varlen_qkvpacked_func") is not None


def choose_mode(original: Any) -> adapters.Serve:
    def serve(options: adapters.Options) -> str:
        mode = options["attn_mode"]
        if mode in ("flash", "flash2", "flash3") and not _has_flash_attn():
            return "flash2"  # the original would warn of a fallback that does not happen
        mode = original(mode)
        return "flash2" if mode == "torch" else mode

    return serve


def without_padding(original: Any) -> adapters.Serve:
    """`qkv` is [B, L, 3, H, D]. Rows of padding are seen by none, and give zeros."""

    def serve(options: adapters.Options) -> Any:
        query, key, value = options["qkv"].permute(2, 0, 3, 1, 4)
        kept = options["key_padding_mask"]
        mask = None if kept is None else kept.bool()[:, None, None, :]
        arguments = query, key, value, mask, options["dropout_p"], options["causal"]
        scale = options["softmax_scale"]
        with _flash.without_autocast(query):
            is_served = b200_attn.explain(*arguments, scale=scale).reason is None
            is_for_flash = not is_served or needs_gradient(query, key, value, None)
            if is_for_flash and kept is not None and _has_flash_attn():
                return None  # the call of flash-attn that the original makes is counted
            out = _flash.attend(Call(*arguments, scale), False, None, if_faster=False)[0]
        out = out.transpose(1, 2)
        if kept is not None:
            out = out.masked_fill(~kept.bool()[:, :, None, None], 0)
        return out.contiguous()

    return serve
