"""One call of a flash-attn function, in any release's spelling, and its result from the kernels."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import b200_attn
from b200_attn import _scope
from b200_attn._core import router, rules, sparsity
from b200_attn._core.call import Call
from b200_attn._pattern import Pattern

# These tune flash-attn's launches or its backward pass, and do not change a forward result.
HINTS = (
    *("max_seqlen", "max_seqlen_q", "max_seqlen_k", "min_seqlen_k", "deterministic"),
    *("num_splits", "pack_gqa", "gqa_parallel", "sm_margin", "seqlen_k_per_split"),
    *("scheduler_metadata", "disable_scheduler_metadata"),
    *("score_mod_bwd", "block_sparse_tensors_bwd", "gather_bwd_recompute_p"),
    *("gather_bwd_token_chunk", "config"),
)
# These change the result unless they are None or zero, and no kernel serves them.
UNSERVED = (
    *("softcap", "alibi_slopes", "attention_chunk", "sink_token_length", "learnable_sink"),
    *("block_table", "page_table", "seqused_q", "seqused_k", "qv", "gather_kv_indices"),
    *("q_descale", "k_descale", "v_descale", "descale_q", "descale_k", "descale_v"),
    *("score_mod", "mask_mod", "aux_tensors", "aux_scalars", "block_sparse_tensors", "scales"),
)
KNOWN = (
    *("q", "k", "v", "qkv", "kv", "num_heads_q", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"),
    *("dropout_p", "softmax_scale", "causal", "window_size", "return_attn_probs", "return_lse"),
    *HINTS,
    *UNSERVED,
)


_NUMBERS = ("dropout_p", "softmax_scale", "causal", "softcap", "attention_chunk", "num_heads_q")


def plain(number: Any) -> Any:
    """The libraries' bindings take a tensor or an array of one element as a number."""
    is_plain = number is None or isinstance(number, (int, float)) or not hasattr(number, "item")
    return number if is_plain else number.item()


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """flash-attn and SageAttention keep their inputs' dtype, whereas `attention` would cast."""
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def check_dimensions(name: str, tensor: object, *dimensions: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != len(dimensions):
        raise b200_attn.InvalidArgument(
            f"{name} {list(tensor.shape)} must be [{', '.join(dimensions)}]"
        )


def check_batches(q: Tensor, k: Tensor, v: Tensor) -> None:
    """`attention` would broadcast them."""
    if q.size(0) != k.size(0) or q.size(0) != v.size(0):
        raise b200_attn.InvalidArgument(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} must have one batch size"
        )


def attend(call: Call, with_lse: bool, precision: str | None, if_faster: bool) -> Any:
    """The output and the log-sum-exp. With `if_faster`, None for a call that a patch would leave.

    Without `precision`, it is that of the patches that cover the call.
    """
    says = _scope.in_force()
    if if_faster:
        return router.attend_if_faster(call, says, with_lse)
    call.precision = precision or rules.precision(says)
    if not with_lse:
        sparsity.follow_patches(call, says)
    return router.attend(call, with_lse)


def marked_for_flash_2(lse: Tensor) -> Tensor:
    """flash-attn 2 gives +inf for a row with no keys, and its successors -inf."""
    return lse.masked_fill(lse.isneginf(), math.inf)


class FlashCall:
    """`options` holds the arguments by name. Those that were left out have their usual defaults."""

    def __init__(self, options: Mapping[str, Any], precision: str | None = None) -> None:
        self.precision = None if precision is None else _scope.check(precision)
        numbers = {name: plain(options[name]) for name in _NUMBERS if name in options}
        self.options = options = {**options, **numbers}
        sides = options.get("window_size")
        self.window = (None, None) if sides is None else (plain(sides[0]), plain(sides[1]))
        self.cu_seq_q: Any = options.get("cu_seqlens_q", options.get("cu_seqlens"))
        self.cu_seq_k: Any = options.get("cu_seqlens_k", options.get("cu_seqlens"))
        self.is_packed = self.cu_seq_q is not None
        self.dropout_p = options.get("dropout_p") or 0
        self.scale = options.get("softmax_scale")
        self.is_causal = bool(options.get("causal"))
        if isinstance(self.scale, bool):
            raise TypeError(
                "softmax_scale is a bool. The order of the arguments is flash-attn 2's, in which "
                "dropout_p comes first: give softmax_scale and causal by name."
            )
        self.q, self.k, self.v = self._unpack()

    def _unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        options = self.options
        rows = ("total",) if self.is_packed else ("batch", "length")
        if options.get("num_heads_q") is not None:
            qkv, heads = options.get("qkv"), options["num_heads_q"]
            check_dimensions("qkv", qkv, *rows, "heads of q, k and v", "head size")
            kv_heads, odd = divmod(options["qkv"].size(-2) - heads, 2)
            if odd or kv_heads < 1:
                raise b200_attn.InvalidArgument(
                    f"qkv {list(options['qkv'].shape)} must have {heads} heads of q, "
                    "and then as many of k as of v"
                )
            return options["qkv"].split([heads, kv_heads, kv_heads], dim=-2)
        if "qkv" in options:
            q, k, v = _unstack("qkv", options["qkv"], rows)
        elif "kv" in options:
            q, (k, v) = options["q"], _unstack("kv", options["kv"], rows)
        else:
            q, k, v = options["q"], options["k"], options["v"]
        if self.unserved_option() is None:  # a paged cache, for one, has another shape
            check_dimensions("q", q, *rows, "heads", "head size")
            check_dimensions("k", k, *rows, "heads", "head size")
            check_dimensions("v", v, *rows, "heads", "head size")
            if not self.is_packed:
                check_batches(q, k, v)
        return q, k, v

    def has_window(self) -> bool:
        """Beside None, a negative side is an offset to some releases of FlashAttention 4."""
        left, right = self.window
        if left is None:
            return right is not None and not self.is_causal
        return left >= 0 or not (self.is_causal or (right is not None and right < 0))

    def unserved_options(self) -> list[str]:
        """The options that are in use, and that neither a kernel nor our fallback computes."""
        names = [name for name in UNSERVED if not _is_off(self.options.get(name))]
        return [*names, "window_size"] if self.has_window() else names

    def unserved_option(self) -> str | None:
        """The same as a reason, if there is any."""
        if names := self.unserved_options():
            return f"{names[0]} is set"
        if self.is_packed != (self.cu_seq_k is not None):
            return "only one of cu_seqlens_q and cu_seqlens_k is given"
        return None

    def as_call(self) -> Call:
        """Autocast must be off, and `unserved_option` must have found nothing."""
        q, k, v = self.q, self.k, self.v
        if self.is_packed:
            call = Call.packed(
                (q, k, v), (self.cu_seq_q, self.cu_seq_k), self.is_causal, self.scale
            )
            call.dropout_p = self.dropout_p
            return call
        is_grouped = bool(q.size(2) != k.size(2) or q.size(2) != v.size(2))
        query, key, value = (each.transpose(1, 2) for each in (q, k, v))
        call = Call(query, key, value, None, self.dropout_p, self.is_causal, self.scale, is_grouped)
        if self.is_causal and q.size(1) != k.size(1):
            call.pattern = Pattern(lower_right=True)
        return call

    def has_kernel(self) -> bool:
        with without_autocast(self.q):
            return rules.reason(self.as_call()) is None

    def compute(self, with_lse: bool, if_faster: bool = False) -> tuple[Tensor, Any] | None:
        """As `attend`, in flash-attn's layout."""
        if self.is_packed and self.dropout_p != 0 and not if_faster:
            raise needs_flash_attn("dropout_p is set, with packed sequences")
        with without_autocast(self.q):
            results = attend(self.as_call(), with_lse, self.precision, if_faster)
        if results is None:
            return None
        out, lse = results[0].transpose(1, 2), results[1] if with_lse else None
        if self.is_packed:
            out, lse = out[0], None if lse is None else lse[0]
        # Hosts call `view` on these. Usually they are contiguous already.
        return out.contiguous(), None if lse is None else lse.contiguous()


def needs_flash_attn(reason: str) -> b200_attn.UnsupportedAttention:
    return b200_attn.UnsupportedAttention(
        f"{reason}. Install a release of flash-attn that takes it, and such calls will go there."
    )


def _is_off(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) == 0
    return value is None or (isinstance(value, (int, float)) and value == 0)


def _unstack(name: str, tensor: Tensor, rows: tuple[str, ...]) -> tuple[Tensor, ...]:
    count = len(name)  # a letter for each tensor
    check_dimensions(name, tensor, *rows, str(count), "heads", "head size")
    if tensor.size(-3) != count:
        raise b200_attn.InvalidArgument(
            f"{name} {list(tensor.shape)} must have the size {count} ahead of its heads"
        )
    return tensor.unbind(-3)
