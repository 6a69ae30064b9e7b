"""`patch` and `unpatch`: who has a claim on the process, and on each module."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from b200_attn import _scope, _torch
from b200_attn._patch import hook, models

_lock = threading.RLock()
# By place, which is a module or `_scope.process`: what each patch of it says.
_claims: weakref.WeakKeyDictionary[Any, dict["Patch", _scope.Says]] = weakref.WeakKeyDictionary()
_set_aside: Any = None  # another library's function, which `force` has displaced


class Patch:
    """One call of `patch`. Leaving its `with` block removes it."""

    def remove(self) -> None:
        """Undoes this call of `patch`. What another call has patched too stays patched."""
        with _lock:
            for place, claims in list(_claims.items()):
                if claims.pop(self, None) is not None:
                    _settle(place)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch(
    model: object = None,
    *,
    force: bool = False,
    libraries: bool = False,
    precision: str | None = None,
) -> Patch:
    """Sends calls of `torch.nn.functional.scaled_dot_product_attention` to the kernels, at once.

    With no argument this holds for the whole process. Given a module, or a diffusers pipeline, it
    holds only inside that module, or that pipeline's transformers. Calls that the kernels cannot
    serve, or that are too small to gain, stay with SDPA; `stats` shows which, and why.

    Another library's function in SDPA's place keeps running. `force` puts PyTorch's back for as
    long as the patch holds.

    `libraries` also takes over the functions of flash-attn and SageAttention, and reaches the code
    bases of Wan and HunyuanVideo with or without those. It imports none of them, and
    cannot go with a model.

    A call gets 8 bits if a patch that covers it has `precision="8bit"`, and none has `"exact"`.

    The result is a context manager that undoes this call, and has a `remove` method that does too.
    """
    says = _scope.serving(precision)
    if force:
        says |= {_scope.FORCE}
    if model is not None:
        if libraries:
            raise ValueError("libraries=True holds for the whole process, so it takes no model")
        networks = models.networks(model)
        return claim([each for network in networks for each in models.entry_points(network)], says)
    return claim([_scope.process], says | {_scope.LIBRARIES} if libraries else says)


def unpatch(model: object = None) -> None:
    """Undoes every call of `patch`, or, given a module or a pipeline, every patch inside it."""
    with _lock:
        if model is None:
            places = list(_claims)
        else:
            modules = (each for network in models.networks(model) for each in network.modules())
            places = list(filter(models.says_of, modules))
        for place in places:
            _claims.pop(place, None)
            _settle(place)


def claim(places: Iterable[Any], says: _scope.Says) -> Patch:
    hook.install()
    hook.recompile_once()
    new = Patch()
    with _lock:
        for place in places:
            _claims.setdefault(place, {})[new] = says
            _settle(place)
    return new


def _settle(place: Any) -> None:
    """Brings a place into line with its claims."""
    says = _scope.NOTHING.union(*_claims.get(place, {}).values())
    if isinstance(place, Module):
        models.cover(place, says)
        return
    before, place.says = place.says, says
    _set_force(_scope.FORCE in says)
    if _scope.LIBRARIES in before | says:
        from b200_attn._takeover import swap  # it is written on the public names

        swap.switch(_scope.LIBRARIES in says)


def _set_force(is_on: bool) -> None:
    global _set_aside
    named = F.scaled_dot_product_attention
    if is_on and named is not _torch.sdpa:
        _set_aside, F.scaled_dot_product_attention = named, _torch.sdpa
    elif not is_on and _set_aside is not None:
        if named is _torch.sdpa:
            F.scaled_dot_product_attention = _set_aside
        _set_aside = None
