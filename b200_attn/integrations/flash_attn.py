"""flash-attn's functions, computed by the kernels.

The names, the order of the arguments and the results are flash-attn 2's. The arguments of
FlashAttention 3 and 4 are taken by name; `flash_attn4` has the latter's order and results.
Tensors are [B, L, H, D], or [total, H, D] when packed,
and the causal diagonal lies at the bottom right.

With `return_attn_probs` the result is `(out, lse, an empty tensor)`, and with `return_lse` it is
`(out, lse)`. A call that no kernel serves goes to the real library if that is installed. Otherwise
it goes to PyTorch, or raises `UnsupportedAttention` for an option that PyTorch lacks.

`precision` is as for `b200_attn.attention`. By default it is that of the patches that cover the
call, and exact if they name none. Packed sequences are always exact.
"""

from typing import Any

from torch import Tensor

from b200_attn.integrations import _flash, _real_flash

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

_Window = tuple[int | None, int | None]
_OPTIONS = (
    *("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"),
    "deterministic",
)
_LATER_KEYWORDS = (*_flash.HINTS, *_flash.UNSERVED, "num_heads_q", "return_lse")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """`q` is [B, Lq, H, D]. `k` and `v` are [B, Lk, heads, D], and their heads may be grouped."""
    inputs = {"q": q, "k": k, "v": v}
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """`kv` is [B, Lk, 2, heads, D]."""
    inputs = {"q": q, "kv": kv}
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """`qkv` is [B, L, 3, H, D], or with `num_heads_q` [B, L, H + 2 * heads, D]."""
    inputs = {"qkv": qkv}
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """Packed sequences. With no offsets the tensors are batches, as in FlashAttention 4."""
    inputs: dict[str, Any] = {"q": q, "k": k, "v": v}
    inputs.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    inputs.update(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, block_table=block_table)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """`kv` is [total_k, 2, heads, D]."""
    inputs: dict[str, Any] = {"q": q, "kv": kv}
    inputs.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    inputs.update(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
    **later_keywords: Any,
) -> Any:
    """`qkv` is [total, 3, H, D]."""
    inputs: dict[str, Any] = {"qkv": qkv}
    inputs.update(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    inputs.update(max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(inputs, options, return_attn_probs, precision, later_keywords)


def _attend(
    inputs: dict[str, Any],
    options: tuple[Any, ...],
    with_probabilities: bool,
    precision: str | None,
    later_keywords: dict[str, Any],
) -> Any:
    for name in later_keywords:
        if name not in _LATER_KEYWORDS:
            raise TypeError(f"no release of flash-attn that b200_attn knows takes {name!r}")
    call = _flash.FlashCall(
        {**inputs, **dict(zip(_OPTIONS, options, strict=True)), **later_keywords}, precision
    )
    with_lse = bool(with_probabilities or later_keywords.get("return_lse"))
    results = _real_flash.attend(call, with_lse, with_probabilities)
    if with_probabilities:
        probabilities = results[2] if len(results) > 2 else call.q.new_empty(0)
        return results[0], _flash.marked_for_flash_2(results[1]), probabilities
    return (results[0], results[1]) if with_lse else results[0]
