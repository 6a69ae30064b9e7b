"""SageAttention 2's function, computed by the kernels: exactly, unless 8 bits are asked for."""

from typing import Any

from torch import Tensor

from b200_attn import _warnings
from b200_attn._tracing import outside_graph
from b200_attn.integrations import _sage

__all__ = ["sageattn"]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    precision: str | None = None,
    **keywords: Any,
) -> Any:
    """Tensors are [B, H, L, D] for "HND" and [B, L, H, D] for "NHD". Heads may be grouped.

    With `return_lse` the result is `(out, lse)`, and `lse` is [B, H, Lq] in either layout. SDPA's
    `attn_mask`, `dropout_p` and `scale` are obeyed, although SageAttention drops them. A call that
    no kernel serves goes to PyTorch, so that its result is exact.

    `precision` is as for `b200_attn.attention`. By default it is that of the patches that cover the
    call, and exact if they name none.
    """
    for name in keywords:
        if name not in _sage.KEYWORDS:
            outside_graph(_warnings.warn_once, f"sageattn ignores {name!r}, as SageAttention does")
    options = {"tensor_layout": tensor_layout, "is_causal": is_causal, "sm_scale": sm_scale}
    call = _sage.SageCall({"q": q, "k": k, "v": v, **options, **keywords}, precision)
    return call.compute(bool(return_lse))
