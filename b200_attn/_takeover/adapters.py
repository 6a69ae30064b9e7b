"""How a call of flash-attn or SageAttention is served under `patch(libraries=True)`.

An adapter is given the library's function. It returns another, which takes a call's arguments by
name, and gives that release's kind of result, or None for a call that is for the original.
"""

import inspect
from collections.abc import Callable
from typing import Any

from b200_attn._core import fallback
from b200_attn._tracing import outside_graph
from b200_attn.integrations import _flash, _sage

Options = dict[str, Any]
Serve = Callable[[Options], Any]


def decline(reason: str) -> None:
    outside_graph(fallback.report, None, reason)


def _serve_flash(options: Options, with_lse: bool) -> Any:
    call = _flash.FlashCall(options)
    if (reason := call.unserved_option()) is None:
        return call.compute(with_lse, if_faster=True)
    decline(reason)
    return None


def flash_2(original: Any) -> Serve:
    def serve(options: Options) -> Any:
        results = _serve_flash(options, bool(options.get("return_attn_probs")))
        if results is None:
            return None
        out, lse = results
        return out if lse is None else (out, _flash.marked_for_flash_2(lse), out.new_empty(0))

    return serve


def flash_3(original: Any) -> Serve:
    if "return_attn_probs" not in inspect.signature(original).parameters:
        # Such releases differ in what they return, and nothing in them says which one this is.
        return lambda options: decline("this FlashAttention 3 is too old to be taken over")

    def serve(options: Options) -> Any:
        with_lse = bool(options.get("return_attn_probs"))
        results = _serve_flash(options, with_lse)
        return results if with_lse or results is None else results[0]

    return serve


def flash_4(original: Any) -> Serve:
    return lambda options: _serve_flash(options, bool(options.get("return_lse")))


def sglang(original: Any) -> Serve:
    def serve(options: Options) -> Any:
        results = _serve_flash(options, with_lse=False)
        return None if results is None else results[0]

    return serve


def sage(original: Any) -> Serve:
    parameters = inspect.signature(original).parameters
    # It takes these among its `**kwargs`, and drops them.
    dropped = [name for name in ("attn_mask", "scale", "return_lse") if name not in parameters]

    def serve(options: Options) -> Any:
        call = _sage.SageCall(options)
        can_take_it = not (
            call.dropout_p != 0
            or any(options.get(name) is not None for name in dropped)
            or _flash.needs_gradient(call.query, call.key, call.value)  # it has no backward pass
        )
        return call.compute(bool(options.get("return_lse")), if_faster=can_take_it)

    return serve


def sage_varlen(original: Any) -> Serve:
    def serve(options: Options) -> Any:
        if options.get("is_causal") and options["cu_seqlens_q"] is not options["cu_seqlens_k"]:
            decline("SageAttention's causal diagonal may differ from flash-attn's")
            return None
        renamed = {"causal": options.get("is_causal"), "softmax_scale": options.get("sm_scale")}
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            renamed[name] = options[name].int()  # it takes int64 too
        results = _serve_flash({**options, **renamed}, with_lse=False)
        return None if results is None else results[0]

    return serve
