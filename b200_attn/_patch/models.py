"""Makes a patch cover the runs of a model: which modules are entered, and how they say so.

A patched module gets a subclass of its class, as under `torch.nn.utils.parametrize`. A wrapper
in the instance would hold the module, and torch.compile would guard on each. torch runs no hook
after a KeyboardInterrupt, nor for a direct call of `forward`.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from b200_attn import _scope, _torch

_SAYS, _BASE = "_b200_attn_says", "_b200_attn_base"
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
    return [*_outermost_callables(network), *_attention_layers(network)]


def _outermost_callables(module: Module) -> Iterator[Module]:
    if (original := _torch.uncompiled(module)) is not None:
        yield from _outermost_callables(original)
    elif type(module).forward is Module.forward:  # such as a ModuleList
        for child in module.children():
            yield from _outermost_callables(child)
    else:
        yield module


def _attention_layers(module: Module) -> Iterator[Module]:
    for child in module.children():
        if _ATTENTION_NAME.search(type(child).__name__):
            yield from _outermost_callables(child)
        else:
            yield from _attention_layers(child)


def cover(module: Module, says: _scope.Says) -> None:
    """From now on the module's runs say this. With nothing to say, it is left as it was found."""
    if says:
        vars(module)[_SAYS] = says
        kind: Any = type(module)
        if not hasattr(kind, _BASE):
            module.__class__ = _patched_class(kind)
    else:
        vars(module).pop(_SAYS, None)
        # If another library has put a subclass on top, ours stays beneath it, and says nothing.
        module.__class__ = vars(type(module)).get(_BASE, type(module))


def says_of(module: Module) -> _scope.Says:
    return vars(module).get(_SAYS, _scope.NOTHING)


@functools.cache
def _patched_class(base: Any) -> type[Module]:
    def __reduce_ex__(self: Module, protocol: int) -> tuple[Any, ...]:
        from b200_attn import _compat

        make, arguments, *rest = base.__reduce_ex__(self, protocol)
        arguments = tuple(base if each is patched else each for each in arguments)
        return _compat.load_module, (_compat.record_of(says_of(self)), make, arguments), *rest

    def __getstate__(self: Module) -> dict[str, Any]:
        return {name: value for name, value in base.__getstate__(self).items() if name != _SAYS}

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {_BASE: base}
    members |= {"__reduce_ex__": __reduce_ex__, "__getstate__": __getstate__}
    # `__call__` covers a `forward` that another library has put in the instance.
    members |= {name: _covered(base, name) for name in ("__call__", "forward")}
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


def _call_by_force(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = F.scaled_dot_product_attention
    try:
        F.scaled_dot_product_attention = _torch.sdpa
        return function(*args, **kwargs)
    finally:
        if F.scaled_dot_product_attention is _torch.sdpa:
            F.scaled_dot_product_attention = found
