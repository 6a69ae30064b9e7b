"""Makes a patch cover the runs of a model: which modules are entered, and how they say so.

A patched module gets a subclass of its class, as under `torch.nn.utils.parametrize`. A wrapper
in the instance would hold the module, and torch.compile would guard on each. torch runs no hook
after a KeyboardInterrupt, nor for a direct call of `forward`.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module, ModuleList

from b200_attn import _scope, _torch

# Given a module and the arguments of a run, it gives what a patch says of that run.
Schedule = Callable[[Module, tuple[Any, ...], dict[str, Any]], _scope.Says]

_SAYS, _BASE, _SCHEDULES = "_b200_attn_says", "_b200_attn_base", "_b200_attn_schedules"
_ATTENTION_NAME = re.compile("attention|attn", re.IGNORECASE)


def networks(model: object) -> list[Module]:
    """The module itself, or the transformers of a diffusers pipeline."""
    if isinstance(model, Module):
        return [model]
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"model must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}"
        )
    found = [
        component
        for name, component in components.items()
        if "transformer" in name and isinstance(component, Module)
    ]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no transformer among its components "
            f"({', '.join(components)}); pass the one to patch"
        )
    return found


def entry_points(network: Module) -> list[Module]:
    """The network, which covers all that it calls, and also the attention layers inside it.

    Those cover a model that is entered in another way, such as `vae.decode`, or part of the way
    in, as when a checkpoint is recomputed.
    """
    return [*outermost_callables(network), *_attention_layers(network)]


def first_layer(network: Module) -> list[Module]:
    """The attention layers of the first block."""
    for child in network.children():
        is_list = isinstance(child, ModuleList) and len(child) > 0
        if is_list and (layers := list(_attention_layers(next(child.children())))):
            return layers
    return list(_attention_layers(network))[:1]


def outermost_callables(module: Module) -> Iterator[Module]:
    if (original := _torch.uncompiled(module)) is not None:
        yield from outermost_callables(original)
    elif type(module).forward is Module.forward:  # such as a ModuleList
        for child in module.children():
            yield from outermost_callables(child)
    else:
        yield module


def _attention_layers(module: Module) -> Iterator[Module]:
    for child in module.children():
        if _ATTENTION_NAME.search(type(child).__name__):
            yield from outermost_callables(child)
        else:
            yield from _attention_layers(child)


def cover(module: Module, says: _scope.Says, schedules: tuple[Schedule, ...] = ()) -> None:
    """From now on the module's runs say this. With nothing to say, it is left as it was found."""
    for name, value in ((_SAYS, says), (_SCHEDULES, schedules)):
        if value:
            vars(module)[name] = value
        else:
            vars(module).pop(name, None)
    # If another library has put a subclass on top, ours stays beneath it, and may say nothing.
    kind: Any = vars(type(module)).get(_BASE, type(module))
    if says and not hasattr(kind, _SCHEDULES if schedules else _BASE):
        kind = _patched_class(kind, bool(schedules))
    module.__class__ = kind


def says_of(module: Module) -> _scope.Says:
    return vars(module).get(_SAYS, _scope.NOTHING)


@functools.cache
def _patched_class(base: Any, is_scheduled: bool) -> type[Module]:
    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        from b200_attn import _compat

        make, arguments, *rest = base.__reduce_ex__(self, protocol)
        arguments = tuple(base if each is patched else each for each in arguments)
        return _compat.load_module, (_compat.record_of(says_of(self)), make, arguments), *rest

    def __getstate__(self: Module) -> dict[str, Any]:
        state = base.__getstate__(self)
        return {name: value for name, value in state.items() if name not in (_SAYS, _SCHEDULES)}

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {_BASE: base}
    members |= {"__reduce_ex__": __reduce_ex__, "__getstate__": __getstate__}
    # `__call__` covers a `forward` that another library has put in the instance.
    methods = {name: _covered(base, name) for name in ("__call__", "forward")}
    if is_scheduled:
        members |= {_SCHEDULES: ()}
        methods = {name: _scheduled(method) for name, method in methods.items()}
    members |= methods
    patched = type(base)(base.__name__, (base,), members)
    return patched


def _covered(base: type[Module], name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        says, function = getattr(self, _SAYS, _scope.NOTHING), getattr(base, name)
        if _scope.FORCE in says and F.scaled_dot_product_attention is not _torch.sdpa:
            return _scope.call_under(says, _call_by_force, function, self, *args, **kwargs)
        return _scope.call_under(says, function, self, *args, **kwargs)

    # torch.compile keeps its graphs by the code, and allows only a few for each.
    method.__code__ = method.__code__.replace(co_name=f"{base.__name__}.{name}")
    return functools.wraps(getattr(base, name))(method)


def _scheduled(covered: Callable[..., Any]) -> Callable[..., Any]:
    """The schedules change with every step, so a graph begins only inside this method."""
    from b200_attn._patch import tracers

    @torch.compiler.disable
    def consult(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _scope.Says:
        said = [each(module, args, kwargs) for each in getattr(module, _SCHEDULES)]
        return frozenset({_scope.SCHEDULED}).union(*said)

    @functools.wraps(covered)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _scope.SCHEDULED in (outer := _scope.thread.says):  # `forward`, inside `__call__`
            return covered(self, *args, **kwargs)
        try:
            _scope.thread.says = outer | consult(self, args, kwargs)
            return covered(self, *args, **kwargs)
        finally:
            _scope.thread.says = outer

    tracers.compile_only_callees(method)
    return method


def _call_by_force(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = F.scaled_dot_product_attention
    try:
        F.scaled_dot_product_attention = _torch.sdpa
        return function(*args, **kwargs)
    finally:
        if F.scaled_dot_product_attention is _torch.sdpa:
            F.scaled_dot_product_attention = found
