"""The functions of FlashAttention 4 (`flash_attn.cute`), computed by the kernels.

The order of the arguments is its own, and so is the result: always `(out, lse)`, where `lse` is
None without `return_lse`. All else is as in `b200_attn.integrations.flash_attn`.
"""

from typing import Any

from torch import Tensor

from b200_attn.integrations import _flash, _real_flash

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

_RELEASES = (_real_flash.FLASH_4, _real_flash.FLASH_3, _real_flash.FLASH_2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
    *,
    precision: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`q` is [B, Lq, H, D]. `k` and `v` are [B, Lk, heads, D], and their heads may be grouped."""
    given: dict[str, Any] = {"q": q, "k": k, "v": v}
    given.update(qv=qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale)
    given.update(causal=causal, window_size=window_size, learnable_sink=learnable_sink)
    given.update(softcap=softcap, num_splits=num_splits, pack_gqa=pack_gqa)
    given.update(deterministic=deterministic, score_mod=score_mod, score_mod_bwd=score_mod_bwd)
    given.update(mask_mod=mask_mod, aux_tensors=aux_tensors, aux_scalars=aux_scalars)
    given.update(block_sparse_tensors=block_sparse_tensors)
    given.update(block_sparse_tensors_bwd=block_sparse_tensors_bwd, return_lse=return_lse)
    given.update(gather_bwd_recompute_p=gather_bwd_recompute_p)
    given.update(gather_bwd_token_chunk=gather_bwd_token_chunk, config=config, scales=scales)
    return _attend(given, precision)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
    *,
    precision: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Packed sequences, [total, H, D]. With no offsets the tensors are batches."""
    given: dict[str, Any] = {"q": q, "k": k, "v": v}
    given.update(qv=qv, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    given.update(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, min_seqlen_k=min_seqlen_k)
    given.update(seqused_q=seqused_q, seqused_k=seqused_k, gather_kv_indices=gather_kv_indices)
    given.update(page_table=page_table, softmax_scale=softmax_scale, causal=causal)
    given.update(window_size=window_size, learnable_sink=learnable_sink, softcap=softcap)
    given.update(num_splits=num_splits, pack_gqa=pack_gqa, deterministic=deterministic)
    given.update(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    given.update(block_sparse_tensors=block_sparse_tensors, aux_tensors=aux_tensors)
    given.update(aux_scalars=aux_scalars, return_lse=return_lse)
    given.update(scheduler_metadata=scheduler_metadata, seqlen_k_per_split=seqlen_k_per_split)
    given.update(disable_scheduler_metadata=disable_scheduler_metadata)
    given.update(gather_bwd_recompute_p=gather_bwd_recompute_p)
    given.update(gather_bwd_token_chunk=gather_bwd_token_chunk, config=config, scales=scales)
    return _attend(given, precision)


def _attend(arguments: dict[str, Any], precision: str | None) -> tuple[Tensor, Tensor | None]:
    call = _flash.FlashCall(arguments, precision)
    results = _real_flash.attend(call, bool(arguments["return_lse"]), releases=_RELEASES)
    return results[0], results[1]
