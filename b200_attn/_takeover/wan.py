"""The attention function of Wan's own code base, which otherwise needs flash-attn."""

import inspect
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import b200_attn
from b200_attn._takeover import adapters
from b200_attn.integrations import flash_attn

KNOWN = (
    *("q", "k", "v", "q_lens", "k_lens", "dropout_p", "softmax_scale", "q_scale", "causal"),
    *("window_size", "deterministic", "dtype", "version"),
)
_HALVES = (torch.float16, torch.bfloat16)


def adapter(original: Any) -> adapters.Serve | None:
    """Many projects have a copy of this module, and some have changed the function."""
    return _serve if set(KNOWN) <= set(inspect.signature(original).parameters) else None


def _serve(options: adapters.Options) -> Tensor:
    q, k, v = options["q"], options["k"], options["v"]
    batch, q_len, out_dtype = q.size(0), q.size(1), q.dtype
    # Its rotary embedding leaves q and k in float32.
    dtype = v.dtype if v.dtype in _HALVES else options["dtype"]
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if options["q_scale"] is not None:
        q = q * options["q_scale"]
    if min(_lengths(options["q_lens"], q)) != q_len:
        raise b200_attn.InvalidArgument(f"Wan needs every one of q_lens to be {q_len}")

    names = "dropout_p", "softmax_scale", "causal", "window_size", "deterministic"
    rest = {name: options[name] for name in names}
    k_lens = _lengths(options["k_lens"], k)
    if min(k_lens) == max(k_lens):  # the usual case, which needs no copy
        out = flash_attn.flash_attn_func(q, k[:, : k_lens[0]], v[:, : k_lens[0]], **rest)
    else:
        k, v = (torch.cat([each[i, :n] for i, n in enumerate(k_lens)]) for each in (k, v))
        offsets = [[q_len * i for i in range(batch + 1)], [0, *accumulate(k_lens)]]
        cu_seq_q, cu_seq_k = torch.tensor(offsets, dtype=torch.int32).to(
            q.device, non_blocking=True
        )
        out = flash_attn.flash_attn_varlen_func(
            q.flatten(0, 1), k, v, cu_seq_q, cu_seq_k, q_len, max(k_lens), **rest
        ).unflatten(0, (batch, q_len))
    return out.to(out_dtype)


def _lengths(lengths: Tensor | None, padded: Tensor) -> list[int]:
    """Wan keeps them on the CPU, so reading them does not wait for the GPU."""
    if lengths is None:
        return [padded.size(1)]
    return [min(length, padded.size(1)) for length in lengths.tolist()]
