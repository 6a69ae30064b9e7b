"""Tells a function of each chosen module as soon as it has been imported.

`run` loads this file alone into every Python that a program starts, so it needs next to nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Watcher:
    """A finder that leaves the finding to the others, and only adds a step to the loading."""

    def __init__(
        self, is_chosen: Callable[[str], bool], on_import: Callable[[ModuleType], None]
    ) -> None:
        self.is_chosen = is_chosen
        self.on_import = on_import

    def start(self) -> None:
        """It also tells of the modules that are imported already, or are halfway there."""
        sys.meta_path.insert(0, self)
        for name, module in list(sys.modules.items()):
            if self.is_chosen(name) and isinstance(module, type(sys)):
                _when_whole(module, self.on_import)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not self.is_chosen(name) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.on_import)  # type: ignore[assignment]
                return spec
        return None


def after_import(name: str, action: Callable[[], object]) -> None:
    """Acts once: now if the module has been imported, and otherwise when it has."""

    def on_import(module: ModuleType) -> None:
        watcher.stop()
        action()

    watcher = Watcher(name.__eq__, on_import)
    watcher.start()


def _when_whole(module: ModuleType, on_import: Callable[[ModuleType], None]) -> None:
    """The only sign that a running import has ended is a flag that importlib then clears."""
    spec: Any = getattr(module, "__spec__", None)
    if not getattr(spec, "_initializing", False):
        on_import(module)
        return
    plain: Any = type(spec)

    class Watched(plain):
        def __setattr__(self, name: str, value: object) -> None:
            if name == "_initializing":
                object.__setattr__(self, "__class__", plain)
            plain.__setattr__(self, name, value)
            if name == "_initializing" and spec.name in sys.modules:  # or the import has failed
                on_import(module)

    spec.__class__ = Watched


class _Loader:
    def __init__(self, loader: Any, on_import: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # leaves no trace in the module
        self._loader.exec_module(module)
        self._on_import(module)
