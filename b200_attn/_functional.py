"""The public attention functions, and those that say what becomes of their calls."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from b200_attn import _arguments, _pattern, _precision, _stats
from b200_attn._kernels import choice, devices, self_check, table
from b200_attn._patch import hints, replacement
from b200_attn._routing import modes, router
from b200_attn._routing.call import Call
from b200_attn._tracing import always, outside_graph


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
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    The output follows the query's memory layout. A call that no kernel serves goes to SDPA, with a
    warning the first time on a GPU; `explain` says why, and `strict` makes it an error.

    `block_mask` is bool, and broadcasts to [B, H, ceil(Lq / rows), ceil(Lk / keys)]. True keeps a
    block. `block_size` is a multiple of 64, or a pair of them: rows, then keys.

    `precision="8bit"` allows products in 8 bits, which are faster and far less accurate. Where they
    would not pay or are not served, the exact kernel runs. No patch changes this argument.
    """
    if precision != "exact":
        precision = _precision.check(precision)
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if block_mask is None:
        return router.attend_plainly(arguments, False, precision)[0]
    call = Call(*arguments)
    call.precision = precision
    call.add_block_mask(block_mask, block_size)
    return router.attend(call, with_lse=False)[0]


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
) -> tuple[Tensor, Tensor]:
    """`attention`, and also each row's log-sum-exp: float32 [B, H, Lq], in natural logarithms.

    A row with no keys gives zeros and -inf. The fallback's memory is linear in the length too.
    """
    if precision != "exact":
        precision = _precision.check(precision)
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if block_mask is None:
        out, lse = router.attend_plainly(arguments, True, precision)
    else:
        call = Call(*arguments)
        call.precision = precision
        call.add_block_mask(block_mask, block_size)
        out, lse = router.attend(call, with_lse=True)
    assert lse is not None
    return out, lse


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
    """
    _pattern.check_packed(query, key, value, cu_seq_q, cu_seq_k)
    query, key, value = (each.unsqueeze(0).transpose(1, 2) for each in (query, key, value))
    call = Call(query, key, value, None, 0, is_causal, scale, enable_gqa=True)
    call.add_offsets(cu_seq_q, cu_seq_k)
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
    precision is that of the patch that covers the call, and exact if there is none.
    """
    args = query, key, value, attn_mask, dropout_p, is_causal
    return modes.drop_in(args, {"scale": scale, "enable_gqa": enable_gqa})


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
    patched: bool = False,
    record: bool = False,
) -> Explanation:
    """What `attention` would do with these arguments. The result is true if a kernel serves.

    With `patched`, what `sdpa` would do, and so SDPA under `patch`: at 8 bits if either `precision`
    or a patch that covers this call asks for them. `record` is for a caller with a fallback of its
    own: a declined call is counted in `stats`, and raises inside `strict`.
    """
    precision = _precision.check(precision)
    if patched and block_mask is not None:
        raise _arguments.InvalidArgument("block_mask cannot go with patched: SDPA takes none")
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    call.precision = precision
    if block_mask is not None:
        call.add_block_mask(block_mask, block_size)
    if (reason := router.foresee(call, as_drop_in=patched)) is not None:
        if record:
            router.record_declined(call, reason)
        return Explanation(None, reason)
    # A graph may meet any length, and is told the kernel of a long call.
    sizes = () if call.is_traced else _sizes(call)
    is_causal = always(call.is_causal) if call.is_traced else call.is_causal
    kernel = outside_graph(_name_kernel, call.device, call.needs(), is_causal, call.wish(), *sizes)
    return Explanation(kernel, None)


def _sizes(call: Call) -> tuple[int, int, int, int]:
    """The number of queries, and then the fields of a `table.Workload` after its first."""
    heads = call.leading[-1] if call.leading else 1
    group = max(heads // max(*call.kv_heads(), 1), 1)
    return call.query_shape[-2], math.prod(call.leading), call.key_shape[-2], group


def _name_kernel(
    device: torch.device,
    needs: table.Needs,
    is_causal: bool,
    wish_fields: tuple[object, ...] | None,
    q_len: int = 0,
    *workload_fields: int,
) -> str:
    gpu = devices.supported_gpu(device)
    tuning = choice.preferred(gpu, needs[0])
    workload = table.Workload(gpu.sm_count, *workload_fields) if workload_fields else None
    wish = self_check.allowed_wish(device, needs, wish_fields)
    return table.name(table.choose(gpu.arch, needs, tuning, is_causal, q_len, workload, wish))


def stats(*, reset: bool = False) -> _stats.Stats:
    """The calls served and declined in this process. With `reset`, counting then starts afresh.

    If there has been no call, the result prints why that might be, and what to try. Once a masked
    call has been given 8 bits, this waits for its GPU, which alone knows what kernel ran.
    """
    replacement.warn_if_bypassed()
    counted = _stats.snapshot(reset)
    return counted if counted.rows else _stats.Stats((), hints.for_no_calls())
