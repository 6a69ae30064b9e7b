"""Swaps our functions for other libraries', under every name that modules have for them."""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from b200_attn import _imports, _scope
from b200_attn._takeover.table import REGISTRIES, TARGETS, Target

_Function = Callable[..., Any]

# Nothing is imported while this is held, since a thread that is importing may be waiting for it.
_lock = threading.RLock()
# By the id of the first, which the pair keeps alive. They outlast a patch, as references may.
_replacements: dict[int, tuple[_Function, _Function]] = {}  # an original, and its replacement
_originals: dict[int, tuple[_Function, _Function]] = {}  # a replacement, and its original
_filled: list[tuple[dict[str, Any], str, _Function]] = []  # names that held None


def switch(is_on: bool) -> None:
    with _lock:
        _watcher.stop()
        if is_on:
            _watcher.start()
            return
        for namespace in _namespaces():  # also of the modules that were imported meanwhile
            _rebind(namespace, _originals)
        while _filled:
            namespace, name, function = _filled.pop()
            if namespace.get(name) is function:
                namespace[name] = None


def _is_on() -> bool:
    return _scope.LIBRARIES in _scope.process.says


def _targets_in(module_name: str) -> list[Target]:
    return [target for target in TARGETS if re.fullmatch(target.modules, module_name)]


def _is_chosen(module_name: str) -> bool:
    return bool(_targets_in(module_name))


def _take_over(module: ModuleType) -> None:
    with _lock:
        if not _is_on():
            return
        own, shared, spared = vars(module), {}, set()
        for target in _targets_in(module.__name__):
            for name in target.names:
                if name not in own or id(own[name]) in _originals:
                    continue
                if own[name] is None and target.if_none is not None:
                    own[name] = target.if_none
                    _filled.append((own, name, target.if_none))
                elif pair := _replace(own[name], target):
                    own[name] = pair[1]
                    if target.is_shared:
                        shared[id(pair[0])] = pair
                        spared.add(target.spared_module)
        for namespace in _namespaces() if shared else ():
            if namespace.get("__name__", "") not in spared:
                _rebind(namespace, shared)


_watcher = _imports.Watcher(_is_chosen, _take_over)


def _namespaces() -> Iterator[dict[str, Any]]:
    """The global names of every loaded module, and the hosts' registries."""
    for name, module in list(sys.modules.items()):
        # Neither `isinstance` nor `vars`, which would wake a module that loads lazily.
        if issubclass(type(module), ModuleType):
            yield (names := object.__getattribute__(module, "__dict__"))
            if name in REGISTRIES:
                yield from REGISTRIES[name](names)


def _rebind(namespace: dict[str, Any], pairs: dict[int, tuple[_Function, _Function]]) -> None:
    for name, value in list(namespace.items()):
        if (pair := pairs.get(id(value))) is not None:
            namespace[name] = pair[1]


def _replace(original: Any, target: Target) -> tuple[_Function, _Function] | None:
    """The original and its replacement. None if it is not the function that the target means."""
    if id(original) not in _replacements:
        is_class = inspect.isclass(original) and issubclass(original, torch.autograd.Function)
        function = _apply_of(original) if is_class else original
        if target.adapter is None or not inspect.isfunction(function):
            return None
        if (serve := target.adapter(function)) is None:
            return None
        replacement = _make_replacement(function, serve)
        if is_class:  # no subclass, whose `apply` torch.compile would pass over
            replacement = type(original.__name__, (), {"apply": staticmethod(replacement)})
        _replacements[id(original)] = original, replacement
        _originals[id(replacement)] = replacement, original
    return _replacements[id(original)]


def _apply_of(kind: Any) -> _Function:
    """An autograd.Function's `apply`, with the parameters of its `forward`."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        return kind.apply(*args, **kwargs)

    _, *parameters = inspect.signature(kind.forward).parameters.values()
    apply.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return apply


def _make_replacement(original: _Function, serve: _Function) -> _Function:
    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        result = serve(*args, **kwargs) if _is_on() else None
        return original(*args, **kwargs) if result is None else result

    return replacement
