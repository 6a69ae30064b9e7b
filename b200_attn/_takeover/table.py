"""The functions that `patch(libraries=True)` replaces. `swap.py` does the replacing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from b200_attn._takeover import adapters, hunyuan_video_15, sparse, wan
from b200_attn._takeover.adapters import by_name
from b200_attn.integrations import _flash, _sage, flash_attn


class Target(NamedTuple):
    modules: str  # a regular expression for their whole names
    names: tuple[str, ...]
    adapter: adapters.Adapter | None = None
    if_none: Callable[..., Any] | None = None  # for a name that holds None after a failed import
    is_shared: bool = True  # whether other modules' names for the function are replaced too
    spared_module: str | None = None  # the exception to that


def _on_hub(kernel: str) -> str:
    """`kernels` names a package by its build, as in _flash_attn3_cuda_e29f7ec."""
    return rf"_?(vllm_)?{kernel}_(?!interface)\w+"


_COPIED = r"(.*\.)?"  # these code bases are often copied into others
_HUNYUAN_15 = rf"{_COPIED}hyvideo\.models\.transformers\.modules\.attention"
_COMFYUI = "comfy.ldm.modules.attention"
# Its own package, and the copies in TurboDiffusion, FastVideo and SGLang.
_SLA = (
    rf"{_COPIED}(sparse_linear_attention|SLA)\.kernel|fastvideo_kernel\.triton_kernels\.sla_triton"
    r"|sglang\..*\.backends\.sparse_linear_attn"
)

_FLASH = tuple(flash_attn.__all__)
_SAGE_KERNELS = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
_SAGE_VARLEN = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    *("is_causal", "sm_scale", *_sage.HINTS),
)
_SERVERS = (*_flash.KNOWN, "return_softmax_lse", "out", "ver", "fa_version")

TARGETS = (
    Target(
        rf"flash_attn|(flash_attn|{_on_hub('flash_attn2?')})\.flash_attn_interface",
        _FLASH,
        by_name(adapters.flash_2, _flash.KNOWN),
    ),
    # fa3-fwd is a build of the forward pass alone.
    Target(
        rf"fa3_fwd_interface|((flash_attn_3|{_on_hub('flash_attn3')})\.)?flash_attn_interface",
        _FLASH,
        by_name(adapters.flash_3, _flash.KNOWN),
    ),
    Target(
        rf"flash_attn\.cute|(flash_attn\.cute|{_on_hub('flash_attn4')})\.interface",
        _FLASH,
        by_name(adapters.flash_4, _flash.KNOWN),
    ),
    # SGLang's and vLLM's ways into their own builds.
    Target(
        r"sglang\.kernels\.ops\.attention\.flash_attention"
        r"|vllm\.vllm_flash_attn\.flash_attn_interface",
        ("flash_attn_varlen_func",),
        by_name(adapters.server, _SERVERS),
    ),
    Target(
        rf"sageattention|(sageattention|{_on_hub('sage_attention')})\.core",
        ("sageattn",),
        by_name(adapters.sage, _sage.KNOWN),
    ),
    Target(
        r"sageattention(\.core)?", ("sageattn_varlen",), by_name(adapters.sage_varlen, _SAGE_VARLEN)
    ),
    # The real `sageattn` calls these, and a call that it was handed must not be counted again.
    Target(
        "sageattention",
        tuple(f"sageattn_qk_int8_pv_{name}" for name in _SAGE_KERNELS),
        by_name(adapters.sage, _sage.KNOWN),
        spared_module="sageattention.core",
    ),
    Target(r"sol_attn(\.interface)?", ("sol_attn",), by_name(sparse.sol, sparse.SOL)),
    Target(
        r"fastvideo_kernel\.block_sparse_attn",
        ("block_sparse_attn", "block_sparse_attn_from_indices"),
        by_name(sparse.vsa, sparse.VSA),
    ),
    Target(_SLA, ("_attention",), by_name(sparse.sla, sparse.SLA)),
    Target(_COMFYUI, ("attention_pytorch", "attention_flash"), adapters.comfyui),
    Target(
        rf"{_COPIED}wan\.modules\.attention", ("flash_attention",), by_name(wan.adapter, wan.KNOWN)
    ),
    Target(
        rf"{_COPIED}wan\.modules\.(animate\.face_blocks|s2v\.auxi_blocks)",
        ("flash_attn_func",),
        if_none=flash_attn.flash_attn_func,
    ),
    Target(
        rf"{_COPIED}hyvideo\.modules\.attenion",  # sic
        ("flash_attn_varlen_func",),
        if_none=flash_attn.flash_attn_varlen_func,
    ),
    Target(
        _HUNYUAN_15,
        ("flash_attn_no_pad", "flash_attn_no_pad_v3"),
        by_name(hunyuan_video_15.without_padding, hunyuan_video_15.KNOWN),
    ),
    # Not shared, since a model stores what its own module's copy answers, beyond the patch's end.
    Target(
        _HUNYUAN_15,
        ("maybe_fallback_attn_mode",),
        by_name(hunyuan_video_15.choose_mode, ("attn_mode",)),
        is_shared=False,
    ),
)

# Where hosts keep such functions, apart from global names: by module, given its globals.
REGISTRIES: dict[str, Callable[[dict[str, Any]], Iterable[dict[str, Any]]]] = {
    "diffusers.models.attention_dispatch": lambda names: map(
        vars, names.get("_HUB_KERNELS_REGISTRY", {}).values()
    ),
    _COMFYUI: lambda names: [names.get("REGISTERED_ATTENTION_FUNCTIONS", {})],
}
