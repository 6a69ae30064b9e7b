"""Helpers for code that torch.compile or torch.export may trace, where sizes are symbols."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

_Result = TypeVar("_Result")


def outside_graph(function: Callable[..., _Result], *args: object) -> _Result:
    """Calls a function of constants. Under torch.compile it runs once, and leaves no trace."""
    if not is_dynamo_compiling():
        return function(*args)
    from b200_attn import _compiler

    return _compiler.call_for_real(function, *args)


def always(condition: Any) -> bool:
    """Whether a condition holds for every size that the graph may meet. It adds no guard."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from b200_attn import _compiler

    return _compiler.statically_known_true(condition)


def known(condition: Any) -> bool:
    """Whether a condition holds, with a guard. False if it depends on a tensor's values."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from b200_attn import _compiler

    return _compiler.guard_or_false(condition)
