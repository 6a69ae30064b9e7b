"""Every private name that users' files hold. None may be renamed, or change its meaning.

Pickles also name public functions and classes by their modules, the attribute `_choice` of
HunyuanVideo 1.5's `Processor`, `comfyui._override` and `comfyui._run_sparse`. Exported programs
also hold the ops that `_core` defines. tests/host/released/ has a file of each kind.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from b200_attn import _patch, _scope, _sol, _torch
from b200_attn._core import op  # noqa: F401  (it defines the op)
from b200_attn._patch import claims, models

VERSION = 3  # of a patched module's record


def record_of(says: _scope.Says) -> dict[str, Any] | None:
    if not says:
        return None
    precision = next((each for each in _scope.PRECISIONS if each in says), None)
    record = {"version": VERSION, "precision": precision, "force": _scope.FORCE in says}
    return record | {"sparse": words} if (words := _sol.words_in(says)) else record


def load_module(record: Any, make: Callable[..., Module], arguments: tuple[Any, ...]) -> Module:
    """A copy or a pickle of a patched module. `make(*arguments)` is the module, as yet empty."""
    module = make(*arguments)
    if record is not None:
        if record["version"] > VERSION:
            raise ValueError("this model was patched and stored by a later release of b200_attn")
        _claim(module, record["precision"], record["force"], *record.get("sparse", ()))
    return module


def call_at(
    precision: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """What an integration puts in a model, as a `functools.partial`."""
    return _scope.call_under(_scope.serving(precision), function, *args, **kwargs)


def _claim(module: Module, precision: str | None, force: bool, *words: str) -> None:
    claims.claim([module], _scope.serving(precision).union(words, [_scope.FORCE] * force))


# Versions 1 and 2.

_OLD_FORCE = 2  # a level


class _Layer:
    """Stood in a patched module's attributes, and in a wrapper that was the module's `forward`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The module is still empty, and pickle will ask it for this method.
        vars(state["module"])["__setstate__"] = functools.partial(_migrate, state)


def _forward(layer: _Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """That wrapper. It is left where another library has wrapped it in turn."""
    return forward(*args, **kwargs)


def _migrate(layer: dict[str, Any], state: dict[str, Any]) -> None:
    module, attributes = layer["module"], vars(layer["module"])
    del attributes["__setstate__"]
    module.__setstate__(state)
    attributes.pop("_b200_attn_site", None)
    if layer["wrapper"] is not None and attributes.get("forward") is layer["wrapper"]:
        del attributes["forward"]
        if layer["previous"] is not None:
            attributes["forward"] = layer["previous"]
    if not layer["claims"]:
        return
    precision: str | None = _old_precision(list(layer.get("precisions", {}).values()))
    # The innermost patch used to decide, whereas "exact" now holds for all that lies inside.
    inside = (models.says_of(each) for each in module.modules())
    if precision == _scope.EXACT and any(_scope.EIGHT_BIT in says for says in inside):
        precision = None
    _claim(module, precision, layer.get("level") == _OLD_FORCE)


def _old_precision(patches: list[tuple[str, float]]) -> str:
    """Each has a precision and a count of modules, the oldest first, and hides earlier ones of its
    count. 8 bits held unless an exact patch was newer, or was of fewer modules.
    """
    standing = {count: (age, precision) for age, (precision, count) in enumerate(patches)}
    exact = [(age, count) for count, (age, each) in standing.items() if each == _scope.EXACT]
    for count, (age, precision) in standing.items():
        if precision == _scope.EIGHT_BIT and not any(a > age or c < count for a, c in exact):
            return _scope.EIGHT_BIT
    return _scope.EXACT


class _Choice:
    """Held an integration's precision, and loads as just that."""

    call = call_at

    def __new__(cls, precision: str | None) -> Any:
        return precision


vars(_patch).update(_Layer=_Layer, _forward=_forward, scaled_dot_product_attention=_torch.sdpa)
vars(sys.modules.setdefault("b200_attn._precision", ModuleType("b200_attn._precision"))).update(
    Choice=_Choice
)


def _as_attention(precision: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.b200_attn.attention.default(*arguments, precision)


for _name, _precision in (("_patterned", _scope.EXACT), ("_eight_bit", _scope.EIGHT_BIT)):
    torch.library.define(
        f"b200_attn::{_name}",
        "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, "
        "bool with_lse, bool lower_right, Tensor? block_mask, int block_rows, int block_keys, "
        "Tensor? cu_seq_q, Tensor? cu_seq_k) -> (Tensor, Tensor)",
    )
    _implementation = functools.partial(_as_attention, _precision)
    torch.library.impl(f"b200_attn::{_name}", "CompositeImplicitAutograd", _implementation)
