"""`patch` and `unpatch`: who has a claim on the process, and on each module."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, Literal

import torch.nn.functional as F
from torch.nn import Module

from b200_attn import _scope, _sol, _torch
from b200_attn._arguments import InvalidArgument
from b200_attn._patch import hook, models, schedule

_lock = threading.RLock()
# By place, which is a module or `_scope.process`: what each patch of it says.
_claims: weakref.WeakKeyDictionary[Any, dict["Patch", _scope.Says]] = weakref.WeakKeyDictionary()
_set_aside: Any = None  # another library's function, which `force` has displaced


class Patch:
    """One call of `patch`. Leaving its `with` block removes it."""

    _schedule: schedule.Schedule | None = None  # of the places where it says SCHEDULED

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
    sparse: _sol.Sol | Literal["sol", False] | None = None,
    dense_steps: float = _sol.DENSE_STEPS,
) -> Patch:
    """Sends calls of `torch.nn.functional.scaled_dot_product_attention` to the kernels, at once.

    With no argument this holds for the whole process. Given a module, or a diffusers pipeline, it
    holds only inside that module, or that pipeline's transformers. Calls that the kernels cannot
    serve, or that are too small to gain, stay with SDPA; `stats` shows which, and why.

    Another library's function in SDPA's place keeps running. `force` puts PyTorch's back for as
    long as the patch holds.

    `libraries` also takes over the functions of flash-attn and SageAttention, and the sparse
    kernels of Sol-Attn, VSA and SLA. It reaches the code bases of Wan and HunyuanVideo with or
    without those. It imports none of them, and cannot go with a model.

    A call gets 8 bits if a patch that covers it has `precision="8bit"`, and none has `"exact"`.

    Likewise long self-attention becomes Sol-Attn, which changes a video, if a patch has `sparse`
    and none has `sparse=False`. `"sol"` is for the models whose sinks are known, and a `Sol` for
    any. The first layer of a diffusers transformer stays dense, and so do the first `dense_steps`
    of each generation: a share if it is a float, and a count if an int. Only a pipeline shows its
    steps, so anything else needs `dense_steps=0`.

    The result is a context manager that undoes this call, and has a `remove` method that does too.
    """
    says = _scope.serving(precision)
    if force:
        says |= {_scope.FORCE}
    if libraries:
        if model is not None:
            raise ValueError(
                "libraries=True holds for the whole process, so it takes no model. Call "
                "patch(libraries=True) and patch(model) one after the other."
            )
        says |= {_scope.LIBRARIES}
    networks = [] if model is None else models.networks(model)
    places: list[Any] = [each for network in networks for each in models.entry_points(network)]
    if model is None:
        places = [_scope.process]
    if sparse is None or sparse is False:
        if sparse is None and dense_steps != _sol.DENSE_STEPS:
            raise InvalidArgument("dense_steps means nothing without sparse")
        return claim(places, says if sparse is None else says | {_scope.DENSE})

    if not isinstance(sparse, _sol.Sol) and not (isinstance(sparse, str) and sparse == "sol"):
        raise InvalidArgument(f'sparse must be "sol", a b200_attn.Sol or False, not {sparse!r}')
    sol = sparse if isinstance(sparse, _sol.Sol) else None
    _sol.check_dense_steps(dense_steps)
    roots = [each for network in networks for each in models.outermost_callables(network)]
    is_pipeline = model is not None and not isinstance(model, Module)
    if is_pipeline or any(map(schedule.is_from_diffusers, roots)):
        new = Patch()
        new._schedule = schedule.Schedule(sol, dense_steps, model, roots)
        claim(places, says, new)
        claim([each for root in roots for each in models.first_layer(root)], _scope.ONLY_DENSE, new)
        return claim(roots, frozenset({_scope.SCHEDULED}), new)
    what = "the whole process" if model is None else type(model).__name__
    if sol is None:
        raise schedule.unknown_sinks(what)
    if dense_steps:
        raise schedule.unseen_steps(f"{what} does not show them")
    return claim(places, says | _sol.says_of(float(sol.tau), *_sol.bounds(sol.sinks)))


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


def claim(places: Iterable[Any], says: _scope.Says, owner: Patch | None = None) -> Patch:
    """For a new patch, or in addition to what `owner` says already."""
    hook.install()
    hook.recompile_once()
    owner = owner or Patch()
    with _lock:
        for place in places:
            claims = _claims.setdefault(place, {})
            claims[owner] = claims.get(owner, _scope.NOTHING) | says
            _settle(place)
    return owner


def _settle(place: Any) -> None:
    """Brings a place into line with its claims."""
    claims = _claims.get(place, {})
    says = _scope.NOTHING.union(*claims.values())
    if isinstance(place, Module):
        schedules = [each._schedule for each in claims if _scope.SCHEDULED in claims[each]]
        models.cover(place, says - {_scope.SCHEDULED}, tuple(filter(None, schedules)))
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
