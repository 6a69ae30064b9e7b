"""Attention for xDiT, on one GPU and under Ulysses and ring: `register()`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from b200_attn import _scope
from b200_attn._core import router
from b200_attn._core.call import Call

__all__ = ["register"]

# xDiT's backends are a closed enum, so ours takes the place of the exact ones, among which is
# whichever it picks by default. The sparse and quantised ones, and SDPA_MATH, stay as they are.
_BACKENDS = ("CUDNN", "FLASH", "FLASH_3", "FLASH_4", "SDPA", "SDPA_EFFICIENT", "SDPA_FLASH")

_Results = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp that the ring merges by

# By backend, the function that xDiT had before `register`.
_stock: dict[Any, Callable[..., _Results]] = {}


def register(*, precision: str | None = None) -> None:
    """Puts the kernels ahead of xDiT's exact backends, which keep the calls that none serves.

    By default `precision` is that of the patches that cover a call, and exact if they name none.
    Another call of this function replaces it.
    """
    says = _scope.serving(precision)
    try:
        from xfuser.core.distributed.attention_backend import (
            ATTENTION_FUNCTION_REGISTRY,
            register_attention_function,
        )
    except ImportError as error:
        raise ImportError(f"b200_attn's xDiT backend needs xfuser 0.7: {error}") from error
    for backend, function in list(ATTENTION_FUNCTION_REGISTRY.items()):
        if backend.name in _BACKENDS:
            if function.__module__ != __name__:
                _stock[backend] = function
            register_attention_function(backend)(_ahead_of(_stock[backend], says))


def _ahead_of(stock: Callable[..., _Results], says: _scope.Says) -> Callable[..., _Results]:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        is_causal: bool,
        attention_kwargs: dict[str, Any] | None = None,
    ) -> _Results:
        """Tensors are [B, H, L, D]."""
        mask = _mask(key, attention_kwargs or {})
        # Where the keys are not the queries, the backends disagree on where the diagonal lies.
        is_ambiguous = is_causal and (mask is not None or query.size(2) != key.size(2))
        if not is_ambiguous:
            is_grouped = key.size(1) != query.size(1)
            call = Call(query, key, value, mask, dropout_p, is_causal, None, is_grouped)
            if results := router.attend_if_faster(call, _scope.in_force() | says, with_lse=True):
                return results
        return stock(query, key, value, dropout_p, is_causal, attention_kwargs=attention_kwargs)

    return attention


def _mask(key: Tensor, options: dict[str, Any]) -> Tensor | None:
    """A model gives a mask, or the indices of the keys to keep among all B * L, or both."""
    mask, indices = options.get("attn_mask"), options.get("indices_k")
    if mask is not None or indices is None:
        return mask
    batch, length = key.size(0), key.size(2)
    if indices.numel() > batch * length:
        raise ValueError(
            f"indices_k names {indices.numel()} keys, and the call has {batch * length}. "
            "xDiT's ring does not split it; use Ulysses."
        )
    kept = torch.zeros(batch * length, dtype=torch.bool, device=key.device)
    return kept.index_fill(0, indices, True).view(batch, 1, 1, length)
