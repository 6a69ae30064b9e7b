"""The places that can be patched, the claims on them, and `patch` and `unpatch`."""

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from b200_attn import _precision
from b200_attn._patch import foreign, hints, layers, replacement
from b200_attn._patch import libraries as other_libraries

_SITE_ATTRIBUTE = "_b200_attn_site"
_ANY_MODEL = sys.maxsize  # the breadth of a patch whose pickle does not say

_lock = threading.RLock()


class _Site:
    """A place that is patched for as long as some `Patch` has a claim on it."""

    def __init__(self, scope: _precision.Scope | None = None) -> None:
        self.claims: dict[object, int] = {}  # each one's level
        self.scope = scope or _precision.Scope()  # and each one's precision
        # Another library may wrap our function, which then cannot be taken out, only switched off.
        self.level = replacement.OFF

    def __getstate__(self) -> dict[str, Any]:
        """The scope is stored as plain values, from the oldest claim to the newest."""
        state = dict(vars(self))
        requests = state.pop("scope").requests.items()
        state["precisions"] = {token: (each.precision, each.breadth) for token, each in requests}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        stored = vars(self).pop("precisions", None)
        if stored is None:  # from a release without `precision`
            stored = dict.fromkeys(self.claims, (_precision.EXACT, _ANY_MODEL))
        self.scope = _precision.Scope()
        for token, (precision, breadth) in stored.items():
            self.scope.add(token, _precision.request(precision, breadth))

    def claim(self, token: object, level: int, request: _precision.Request) -> None:
        hints.was_patched = True
        self.scope.add(token, request)
        self.claims[token] = level
        self.level = max(self.level, level)
        self.install(level)

    def release(self, *tokens: object) -> None:
        for token in tokens:
            self.claims.pop(token, None)
        self.level = max(self.claims.values(), default=replacement.OFF)
        self.scope.remove(*tokens)
        self.withdraw_if_unwanted()

    def install(self, level: int) -> None:
        raise NotImplementedError

    def withdraw_if_unwanted(self) -> None:
        raise NotImplementedError


class _Process(_Site):
    def install(self, level: int) -> None:
        replacement.set_process_level(self.level, level)

    def withdraw_if_unwanted(self) -> None:
        try:
            replacement.warn_if_bypassed()
        finally:  # a warning may be an error
            replacement.set_process_level(self.level)


class _Libraries(_Site):
    def install(self, level: int) -> None:
        hints.were_libraries_patched = True
        other_libraries.switch_on()

    def withdraw_if_unwanted(self) -> None:
        if not self.claims:
            other_libraries.switch_off()


class _Layer(_Site):
    """It wraps `forward`, since a forward hook is not run after a KeyboardInterrupt.

    Its attributes are a stored format: they are pickled with a patched model.
    """

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.wrapper: Callable[..., Any] | None = None
        self.previous: Callable[..., Any] | None = None
        vars(module)[_SITE_ATTRIBUTE] = self
        _patched_layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a patched model is patched too, and `unpatch()` must find it."""
        super().__setstate__(state)
        if "level" not in state:  # from a release without `force`
            self.claims = dict.fromkeys(self.claims, replacement.ON)
            self.level = replacement.ON if vars(self).pop("is_on") else replacement.OFF
        with _lock:
            _patched_layers.add(self)

    def install(self, level: int) -> None:
        attributes = vars(self.module)
        if self.wrapper is None or attributes.get("forward") is not self.wrapper:
            self.previous, forward = attributes.get("forward"), self.module.forward
            # Unlike a closure, a partial follows its module through deepcopy and pickle.
            self.wrapper = functools.partial(_forward, self, forward)
            attributes["forward"] = functools.update_wrapper(self.wrapper, forward)

    def withdraw_if_unwanted(self) -> None:
        if self.claims:
            return
        attributes = vars(self.module)
        if attributes.get(_SITE_ATTRIBUTE) is self:
            del attributes[_SITE_ATTRIBUTE]
        if self.wrapper is not None and attributes.get("forward") is self.wrapper:
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous


_process = _Process(_precision.process)
_libraries = _Libraries()
_patched_layers: weakref.WeakSet[_Site] = weakref.WeakSet()
atexit.register(replacement.warn_if_bypassed)


def _forward(site: _Site, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if site.level == replacement.OFF:
        return forward(*args, **kwargs)
    return _precision.call_in(
        site.scope, replacement.call_patched, site.level, forward, args, kwargs
    )


class Patch:
    """One call of `patch`. Leaving its `with` block removes it."""

    def __init__(self, sites: dict[_Site, _precision.Request], level: int = replacement.ON) -> None:
        self._sites = list(sites)
        self._token = object()
        for site in sites:
            site.claim(self._token, level, sites[site])

    def remove(self) -> None:
        """Undoes this call of `patch`. What another call has patched too stays patched."""
        with _lock:
            while self._sites:
                self._sites.pop().release(self._token)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch(
    model: object = None, *, force: bool = False, libraries: bool = False, precision: str = "exact"
) -> Patch:
    """Sends calls of `torch.nn.functional.scaled_dot_product_attention` to the kernels, at once.

    With no argument this holds for the whole process. Given a module, or a diffusers pipeline, it
    holds only inside that module, or that pipeline's transformers. Calls that the kernels cannot
    serve, or would serve more slowly, stay with SDPA; `stats` shows which, and why.

    Another library's function in SDPA's place keeps running, with a warning if that leaves the
    kernels unused. `force` sets it aside for as long as the patch holds.

    `libraries` also takes over the functions of flash-attn and SageAttention, and reaches the code
    bases of Wan and HunyuanVideo with or without those. It imports none of them, and
    cannot go with a model.

    `precision="8bit"` is as for `attention`. An exact patch overrules it if that is newer, or is of
    a smaller part of the model, which keeps chosen steps or layers exact.

    The result is a context manager that undoes this call, and has a `remove` method that does too.
    """
    precision = _precision.check(precision)
    level = replacement.FORCED if force else replacement.ON
    if libraries:
        if model is not None:
            raise ValueError("libraries=True holds for the whole process, so it takes no model")
        other_libraries.load()
    with _lock:
        if model is None:
            if not force and not _process.claims:
                foreign.warn_unless_passed_on()
            sites: list[_Site] = [_process, _libraries] if libraries else [_process]
            request = _precision.request(precision, _precision.WHOLE_PROCESS)
            return Patch(dict.fromkeys(sites, request), level)
        requests: dict[_Site, _precision.Request] = {}
        for network in layers.networks(model):
            request = _precision.request(precision, layers.count_modules(network))
            requests.update(dict.fromkeys(_sites_to_claim(network), request))
        return Patch(requests, level)


def _sites_to_claim(network: Module) -> list[_Site]:
    """Its entry points, and the parts with an 8-bit patch, which this one may overrule."""
    entries = dict.fromkeys(layers.entry_points(network))
    sites = [vars(each).get(_SITE_ATTRIBUTE) or _Layer(each) for each in entries]
    return sites + [site for site in _sites_in(network) if site.scope.asks_for_eight_bits()]


def _sites_in(network: Module) -> list[_Site]:
    return [site for each in network.modules() if (site := vars(each).get(_SITE_ATTRIBUTE))]


def unpatch(model: object = None) -> None:
    """Undoes every call of `patch`, or, given a module or a pipeline, every patch inside it."""
    with _lock:
        if model is None:
            sites = [*_patched_layers, _libraries, _process]
        else:
            sites = [site for network in layers.networks(model) for site in _sites_in(network)]
        for site in sites:
            site.release(*site.claims)
