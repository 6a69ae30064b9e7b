"""How a call of another library's function is served under `patch(libraries=True)`.

An adapter is given that function. It returns another, which gives that release's kind of result, or
None for a call that is for the original. Most take a call's arguments as a dictionary, `by_name`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from b200_attn import InvalidArgument
from b200_attn._arguments import needs_gradient
from b200_attn._core import fallback
from b200_attn._tracing import outside_graph
from b200_attn.integrations import _flash, _sage
from b200_attn.integrations.comfyui import obeying_the_model

Options = dict[str, Any]
Serve = Callable[[Options], Any]
Adapter = Callable[[Any], Callable[..., Any] | None]  # None if it does not know the function


def decline(reason: str) -> None:
    outside_graph(fallback.report, None, reason)


def by_name(adapter: Callable[[Any], Serve | None], known: tuple[str, ...]) -> Adapter:
    """A call that sets an argument which is not `known` is for the original."""

    def adapt(original: Any) -> Callable[..., Any] | None:
        serve = adapter(original)
        return None if serve is None else _binding(inspect.signature(original), serve, known)

    return adapt


def _binding(
    signature: inspect.Signature, serve: Serve, known: tuple[str, ...]
) -> Callable[..., Any]:
    parameters = signature.parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    keywords = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), "")

    def serve_if_known(*args: Any, **kwargs: Any) -> Any:
        try:
            given = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError:  # which the original knows best how to word
            return None
        given.update(given.pop(keywords, {}))
        for name, value in given.items():
            if name not in known and not (name in defaults and _is_same(value, defaults[name])):
                decline(f"{name} is set")
                return None
        try:
            return serve(defaults | given)
        except (InvalidArgument, TypeError):  # the original may be less strict
            decline("the arguments are not valid for the kernels")
            return None

    return serve_if_known


def _is_same(value: object, default: object) -> bool:
    if default is None or value is None:
        return value is None and default is None
    return isinstance(value, (int, float, str)) and value == default


def _serve_flash(options: Options, with_lse: bool) -> Any:
    call = _flash.FlashCall(options)
    reason = call.unserved_option()
    # Its backward pass may be faster than PyTorch's, and a checkpoint may outlast the patch.
    if reason is None and needs_gradient(call.q, call.k, call.v, None):
        reason = "a gradient is needed"
    if reason is None:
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


def server(original: Any) -> Serve:
    def serve(options: Options) -> Any:
        q, target = options["q"], options.get("out")
        if target is not None and (target.shape, target.dtype) != (q.shape, q.dtype):
            decline("out differs from q in its shape or dtype")
            return None
        if (results := _serve_flash(options, bool(options.get("return_softmax_lse")))) is None:
            return None
        out, lse = results
        out = out if target is None else target.copy_(out)
        if lse is None:
            return out
        return out, _flash.marked_for_flash_2(lse) if options.get("fa_version") == 2 else lse

    return serve


def comfyui(original: Any) -> Callable[..., Any]:
    return functools.partial(obeying_the_model, original)


def sage(original: Any) -> Serve:
    parameters = inspect.signature(original).parameters
    # It takes these among its `**kwargs`, and drops them.
    dropped = [name for name in ("attn_mask", "scale") if name not in parameters]
    has_lse = "return_lse" in parameters  # 1.0.6 drops that too, and its callers expect no pair

    def serve(options: Options) -> Any:
        call = _sage.SageCall(options)
        can_take_it = not (
            call.dropout_p != 0
            or any(options.get(name) is not None for name in dropped)
            or needs_gradient(call.query, call.key, call.value, None)  # it has no backward pass
        )
        return call.compute(has_lse and bool(options["return_lse"]), if_faster=can_take_it)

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
