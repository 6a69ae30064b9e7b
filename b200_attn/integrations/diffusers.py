"""An attention backend for diffusers: `model.set_attention_backend(register())`."""

import functools
import inspect
import pkgutil
from typing import Any

import diffusers
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import b200_attn
from b200_attn import _scope, _sol
from b200_attn._core import rules, sparsity
from b200_attn._core.call import Call
from b200_attn.integrations import _flex, _sharded_masks

__all__ = ["register"]

_NAME = "b200_attn"
_TESTED_VERSIONS = "0.37 to 0.44"
_DISPATCH = "diffusers.models.attention_dispatch"
# diffusers has no public way to add a backend. These are the names that we lean on, and the
# parameters that we expect of them.
_PRIVATE_NAMES = {
    f"{_DISPATCH}:AttentionBackendName": "",
    f"{_DISPATCH}:_AttentionBackendRegistry.register": "backend supports_context_parallel",
    f"{_DISPATCH}:_templated_context_parallel_attention": (
        "query key value attn_mask dropout_p is_causal scale enable_gqa return_lse "
        "forward_op backward_op _parallel_config"
    ),
    f"{_DISPATCH}:_native_flex_attention": "query key value attn_mask scale enable_gqa return_lse",
    "diffusers:ContextParallelConfig": "_flattened_mesh _ring_local_rank _ulysses_local_rank",
}
# diffusers merges the ring's steps by differences of log-sum-exps. A step with no keys would give
# NaN, and one masked by a huge finite value would cancel every digit of the next. This is low
# enough to weigh nothing, and leaves float32 three decimals.
_LOWEST_RING_LSE = -16_000.0


def register(*, precision: str | None = None) -> str:
    """Makes the backend known to diffusers, and returns its name. It selects nothing.

    Each `precision` has a backend of its own. By default it is that of the patches that cover a
    call, and exact if they name none.
    """
    says = _scope.serving(precision)
    name = _NAME if precision is None else f"{_NAME}_{_scope.check(precision)}"

    @functools.wraps(_backend)  # diffusers passes only the arguments that the signature names
    def with_precision(*args: Any, **kwargs: Any) -> Any:
        return _scope.call_under(says, _backend, *args, **kwargs)

    _check_private_names()
    dispatch = diffusers.models.attention_dispatch
    names: Any = dispatch.AttentionBackendName
    if name not in names._value2member_map_:
        # An Enum cannot be extended, so the member is entered in its tables by hand.
        member: Any = str.__new__(names, name)
        member._name_, member._value_ = name.upper(), name
        type.__setattr__(names, member._name_, member)
        names._member_map_[member._name_] = names._value2member_map_[name] = member
        names._member_names_.append(member._name_)
    registry = dispatch._AttentionBackendRegistry
    backend = _backend if precision is None else with_precision
    registry.register(backend=names(name), supports_context_parallel=True)(backend)
    return name


def _check_private_names() -> None:
    for path, parameters in _PRIVATE_NAMES.items():
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise _unsupported(f"it has no {path}") from error
        if missing := set(parameters.split()) - set(inspect.signature(found).parameters):
            raise _unsupported(f"its {path} does not take {', '.join(sorted(missing))}")


def _unsupported(problem: str) -> ImportError:
    return ImportError(
        f"b200_attn's backend does not support diffusers {diffusers.__version__}: {problem}. "
        f"Install a version from {_TESTED_VERSIONS}, or use b200_attn.patch(model)."
    )


def _backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | BlockMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Tensors are [B, L, H, D]. diffusers silently drops any argument that is not named here."""
    layout = getattr(_parallel_config, "context_parallel_config", None)
    if isinstance(attn_mask, BlockMask):
        if layout is not None:
            raise b200_attn.InvalidArgument("a BlockMask cannot go with context parallelism")
        if dropout_p != 0 or is_causal:  # diffusers' own backend would drop them
            raise b200_attn.InvalidArgument("a BlockMask cannot go with dropout_p or is_causal")
        return _attend_in_blocks(query, key, value, attn_mask, scale, enable_gqa, return_lse)
    if attn_mask is not None and attn_mask.dim() == 2 and _is_key_mask(attn_mask, query, key):
        attn_mask = attn_mask[:, None, None, :]
    options = dropout_p, is_causal, scale, enable_gqa, return_lse
    if layout is None:
        return _attend(query, key, value, attn_mask, *options)
    if layout.ring_degree > 1 and sparsity.is_asked(_scope.in_force()):
        raise b200_attn.InvalidArgument(_sol.NO_RING)
    # With parts of unequal sizes, masks are left to diffusers.
    is_uneven = any(getattr(layout, f"{kind}_anything", False) for kind in ("ulysses", "ring"))
    if attn_mask is not None and not is_uneven:
        attn_mask = _sharded_masks.for_rank(attn_mask, query, key, layout)
    return diffusers.models.attention_dispatch._templated_context_parallel_attention(
        query,
        key,
        value,
        attn_mask,
        *options,
        forward_op=_forward_op,
        backward_op=_backward_op,
        _parallel_config=_parallel_config,
    )


def _attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    flex_mask: BlockMask,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
) -> Any:
    tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    results = _flex.attend(Call(*tensors, None, 0, False, scale, enable_gqa), flex_mask, return_lse)
    if results is None:
        return diffusers.models.attention_dispatch._native_flex_attention(
            query, key, value, flex_mask, scale=scale, enable_gqa=enable_gqa, return_lse=return_lse
        )
    out, lse = results
    if return_lse and lse is not None:
        return out.transpose(1, 2), lse.transpose(1, 2)
    return out.transpose(1, 2)


def _is_key_mask(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    """To diffusers a 2-D mask is [B, Lk] wherever it can be, and to SDPA it is [Lq, Lk]."""
    return mask.size(0) == query.size(0) and mask.size(1) == key.size(1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    arguments = query, key, value, mask, dropout_p, is_causal
    if not return_lse:
        return b200_attn.sdpa(*arguments, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)
    # SDPA has no log-sum-exp to offer, so no call is left to it for speed.
    out, lse = b200_attn.attention_with_lse(
        *arguments, scale=scale, enable_gqa=enable_gqa, precision=rules.precision(_scope.in_force())
    )
    return out.transpose(1, 2), lse.transpose(1, 2)


def _forward_op(
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *options: Any,
    _save_ctx: bool = True,
    _parallel_config: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    query, key, value = _arrived(query), _arrived(key), _arrived(value)
    if _save_ctx:  # or the ring's backward pass fails obscurely, before it reaches `_backward_op`
        ctx.save_for_backward(query, key, value)
    layout = _parallel_config.context_parallel_config
    if layout.ring_degree == 1:
        return _attend(query, key, value, mask, *options)
    if mask is not None:
        ctx.ring_step = 0 if _save_ctx else ctx.ring_step + 1  # only the first is told to save
        mask = _sharded_masks.for_ring_step(mask, ctx.ring_step, layout)
    out, lse = _attend(query, key, value, mask, *options)
    if mask is not None:
        lse = lse.clamp(min=_LOWEST_RING_LSE)
    return out, lse.unsqueeze(3)  # older releases take no other shape


def _backward_op(ctx: Any, *gradients: Any, **options: Any) -> None:
    raise NotImplementedError(
        "the b200_attn backend has no backward pass under context parallelism; "
        "train with one of diffusers' own backends"
    )


def _arrived(tensor: Any) -> Tensor:
    """The plain tensor behind a collective's result, which is a subclass that no kernel serves."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
