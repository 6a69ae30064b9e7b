"""The public attention functions, and the one that says what becomes of their calls."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from b200_attn import _arguments, _scope, _sol, _torch
from b200_attn._core import fallback, router, rules, sparsity
from b200_attn._core.call import Call
from b200_attn._kernels import table
from b200_attn._patch import hook
from b200_attn._tracing import outside_graph


# The default of dropout_p is an int: a float makes torch.compile(dynamic=True) trace a model twice.
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    precision: str = "exact",
    sparse: _sol.Sol | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    The output follows the query's memory layout. A call that no kernel serves goes to SDPA, with a
    warning the first time on a GPU; `explain` says why, and `strict` makes it an error.

    `block_mask` is bool, and broadcasts to [B, H, ceil(Lq / rows), ceil(Lk / keys)]. True keeps a
    block. `block_size` is a multiple of 64, or a pair of them: rows, then keys.

    `precision="8bit"` allows products in 8 bits, which are faster and far less accurate. Where they
    would not pay or are not served, the exact kernel runs. No patch changes this argument. A call
    that needs a gradient, or that lies in a checkpoint, is always exact and dense.

    `sparse=Sol()` computes Sol-Attn, an approximation of self-attention, on a kernel or in the
    fallback. It takes no mask but a bool one of keys.
    """
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return router.attend(_with_options(call, block_mask, block_size, precision, sparse), False)[0]


def attention_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    precision: str = "exact",
    sparse: _sol.Sol | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention`, and also each row's log-sum-exp: float32 [B, H, Lq], in natural logarithms.

    A row with no keys gives zeros and -inf. The fallback's memory is linear in the length too.
    """
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    out, lse = router.attend(_with_options(call, block_mask, block_size, precision, sparse), True)
    assert lse is not None
    return out, lse


def _with_options(
    call: Call,
    block_mask: Tensor | None,
    block_size: int | tuple[int, int],
    precision: str,
    sparse: _sol.Sol | None,
) -> Call:
    if precision != _scope.EXACT:
        call.precision = _scope.check(precision)
    if block_mask is not None:
        call.add_block_mask(block_mask, block_size)
    if sparse is not None:
        sparsity.add(call, _sol.setting_of(sparse))
    return call


def attention_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of several sequences, packed into [total, H, D] tensors.

    Sequence i has the query rows from cu_seq_q[i] up to cu_seq_q[i + 1], and likewise its keys. The
    offsets are int32, on the query's device. `max_q` and `max_k` are not used. The heads of `key`
    and `value` may be grouped, and the causal diagonal lies at each sequence's bottom right.

    Returns the output, or with `return_lse` also the log-sum-exp: float32 [H, total_q]. A row with
    no keys, or in no sequence, gives zeros and -inf.

    Offsets that are out of order or out of range are an error, which on a GPU is a failed
    device-side assertion. An unused tail of zeros, of -1 or of the last offset is legal.
    """
    call = Call.packed((query, key, value), (cu_seq_q, cu_seq_k), is_causal, scale)
    out, lse = router.attend(call, with_lse=return_lse)
    out = out.squeeze(0).transpose(0, 1)
    if not return_lse:
        return out
    assert lse is not None
    return out, lse.squeeze(0)


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` as `patch` makes it, for integrators.

    Unlike `attention` it leaves a call to SDPA where that is faster, never warns of a fallback,
    gives the output SDPA's layout, and shows the call to function modes as one of SDPA. Its
    precision is that of the patches that cover the call, and exact if they name none.
    """
    args = query, key, value, attn_mask, dropout_p, is_causal
    out = sdpa_if_served(*args, scale=scale, enable_gqa=enable_gqa)
    return fallback.compute(Call(*args, scale, enable_gqa), False)[0] if out is None else out


def sdpa_if_served(*args: Any, **kwargs: Any) -> Tensor | None:
    """`sdpa`, for a host with a fallback of its own: a declined call is counted, and gives None."""
    if _torch.count_function_modes():  # one may change what the call means, so they come first
        outside_graph(hook.install)
        return _scope.call_under(_scope.serving(), _torch.sdpa, *args, **kwargs)
    results = router.attend_if_faster(Call(*args, **kwargs), _scope.in_force(), as_sdpa=True)
    return None if results is None else results[0]


@dataclass(frozen=True)
class Explanation:
    """Either the `kernel` that would serve a call, or the `reason` that none would."""

    kernel: str | None
    reason: str | None

    def __bool__(self) -> bool:
        return self.kernel is not None

    def __str__(self) -> str:
        return f"served by {self.kernel}" if self else f"falls back to PyTorch: {self.reason}"


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    precision: str = "exact",
    sparse: _sol.Sol | None = None,
    patched: bool = False,
    record: bool = False,
) -> Explanation:
    """What `attention` would do with these arguments. The result is true if a kernel serves.

    With `patched`, what `sdpa` would do, and so SDPA under `patch`: at 8 bits or sparse if either
    the arguments or the patches that cover this call ask for that. `record` is for a caller with a
    fallback of its own: a declined call is counted in `stats`, and raises inside `strict`.
    """
    if patched and block_mask is not None:
        raise _arguments.InvalidArgument("block_mask cannot go with patched: SDPA takes none")
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    _with_options(call, block_mask, block_size, precision, None if patched else sparse)
    if patched:
        call.if_faster = True
        asked = _scope.NOTHING if sparse is None else _sol.says_of(*_sol.setting_of(sparse)[:3])
        sparsity.follow_patches(call, _scope.in_force() | asked)
    if patched and call.precision == _scope.EXACT:
        call.precision = rules.precision(_scope.in_force())
    if not isinstance(outcome := router.foresee(call), str):
        return Explanation(outside_graph(table.name, outcome), None)
    if record:
        call.sol = None if patched else call.sol
        has_sizes = call.foreign_reason is None and not call.is_traced
        outside_graph(fallback.report, call.signature() if has_sizes else None, outcome)
    return Explanation(None, outcome)
