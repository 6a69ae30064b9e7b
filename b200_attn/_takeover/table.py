"""The functions that `patch(libraries=True)` replaces. `swap.py` does the replacing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from b200_attn._takeover import adapters, hunyuan_video_15, wan
from b200_attn.integrations import _flash, _sage, flash_attn


class Target(NamedTuple):
    # A leading dot allows a package in front, since these code bases are often copied into others.
    modules: tuple[str, ...]
    names: tuple[str, ...]
    adapter: Callable[[Any], adapters.Serve | None] | None = None
    known: tuple[str, ...] = ()  # a call that sets any other argument is for the original
    if_none: Callable[..., Any] | None = None  # for a name that holds None after a failed import
    is_shared: bool = True  # whether other modules' names for the function are replaced too
    spared_module: str | None = None  # the exception to that

    def matches(self, module: str) -> bool:
        dotted = f".{module}"
        return any(
            dotted.endswith(each) if each.startswith(".") else module == each
            for each in self.modules
        )


_FLASH = tuple(flash_attn.__all__)
_SAGE_KERNELS = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
_SAGE_VARLEN = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    *("is_causal", "sm_scale", *_sage.HINTS),
)
_HUNYUAN_15 = ".hyvideo.models.transformers.modules.attention"

TARGETS = (
    Target(
        ("flash_attn.flash_attn_interface", "flash_attn"), _FLASH, adapters.flash_2, _flash.KNOWN
    ),
    # The second is a build of the forward pass alone, which vLLM-Omni installs.
    Target(("flash_attn_interface", "fa3_fwd_interface"), _FLASH, adapters.flash_3, _flash.KNOWN),
    Target(
        ("flash_attn.cute.interface", "flash_attn.cute"), _FLASH, adapters.flash_4, _flash.KNOWN
    ),
    # SGLang's way into its own builds of FlashAttention 3 and 4. `ver` chooses between them.
    Target(
        ("sglang.kernels.ops.attention.flash_attention",),
        ("flash_attn_varlen_func",),
        adapters.sglang,
        (*_flash.KNOWN, "ver"),
    ),
    Target(("sageattention.core", "sageattention"), ("sageattn",), adapters.sage, _sage.KNOWN),
    Target(
        ("sageattention.core", "sageattention"),
        ("sageattn_varlen",),
        adapters.sage_varlen,
        _SAGE_VARLEN,
    ),
    # The real `sageattn` calls these, and a call that it was handed must not be counted again.
    Target(
        ("sageattention",),
        tuple(f"sageattn_qk_int8_pv_{name}" for name in _SAGE_KERNELS),
        adapters.sage,
        _sage.KNOWN,
        spared_module="sageattention.core",
    ),
    Target((".wan.modules.attention",), ("flash_attention",), wan.adapter, wan.KNOWN),
    Target(
        (".wan.modules.animate.face_blocks", ".wan.modules.s2v.auxi_blocks"),
        ("flash_attn_func",),
        if_none=flash_attn.flash_attn_func,
    ),
    Target(
        (".hyvideo.modules.attenion",),  # sic
        ("flash_attn_varlen_func",),
        if_none=flash_attn.flash_attn_varlen_func,
    ),
    Target(
        (_HUNYUAN_15,),
        ("flash_attn_no_pad", "flash_attn_no_pad_v3"),
        hunyuan_video_15.without_padding,
        hunyuan_video_15.KNOWN,
    ),
    # Not shared, since a model stores what its own module's copy answers, beyond the patch's end.
    Target(
        (_HUNYUAN_15,),
        ("maybe_fallback_attn_mode",),
        hunyuan_video_15.choose_mode,
        ("attn_mode",),
        is_shared=False,
    ),
)
