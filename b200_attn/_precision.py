"""The precisions, and which of them holds for a call that does not name one.

A patch or an integration makes a `Request`. The requests for one place are a `Scope`, which works
out its precision whenever they change. A call then only reads a string, on which torch.compile
guards, so code that goes back and forth between the precisions is compiled once for each.
"""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch.compiler import is_dynamo_compiling

from b200_attn._arguments import InvalidArgument

_Result = TypeVar("_Result")

EXACT, EIGHT_BIT = "exact", "8bit"
NAMES = (EXACT, EIGHT_BIT)  # in the order of the C++ op's numbers for them

WHOLE_PROCESS = math.inf  # a request's breadth


def check(precision: object) -> str:
    if not isinstance(precision, str) or precision not in NAMES:
        raise InvalidArgument(f'precision must be "exact" or "8bit", not {precision!r}')
    return EXACT if precision == EXACT else EIGHT_BIT  # plain, also for a member of a str enum


class Request(NamedTuple):
    precision: str
    breadth: float  # how many modules it covers, so a part of a model has less than the whole
    serial: int  # a newer request has a higher one


_serials = itertools.count()


def request(precision: str, breadth: float) -> Request:
    return Request(precision, breadth, next(_serials))


def _resolve(requests: Iterable[Request]) -> str:
    """8 bits if some request is for them, and no exact one is newer or narrower than that."""
    in_order = sorted(requests, key=lambda each: each.serial)
    standing = {each.breadth: each for each in in_order}.values()  # the newest of each breadth
    exact = [each for each in standing if each.precision == EXACT]
    for wish in (each for each in standing if each.precision == EIGHT_BIT):
        if not any(each.serial > wish.serial or each.breadth < wish.breadth for each in exact):
            return EIGHT_BIT
    return EXACT


class Scope:
    """The requests that cover one place. Those for the whole process count in every scope."""

    def __init__(self, precision: str = EXACT) -> None:
        self.requests: dict[object, Request] = {}  # by a token of their maker's
        self.precision = precision  # until there is a request

    def add(self, token: object, new: Request) -> None:
        with _lock:
            self.requests[token] = new
            self._update()

    def remove(self, *tokens: object) -> None:
        with _lock:
            for token in tokens:
                self.requests.pop(token, None)
            self._update()

    def asks_for_eight_bits(self) -> bool:
        return any(each.precision == EIGHT_BIT for each in self.requests.values())

    def _update(self) -> None:
        if self is not process and self.asks_for_eight_bits():
            _overrulable.add(self)
        for scope in (self, *_overrulable) if self is process else (self,):
            scope.precision = _resolve([*process.requests.values(), *scope.requests.values()])


_lock = threading.RLock()
process = Scope()
ALWAYS = {name: Scope(name) for name in NAMES}  # they take no requests
_overrulable: weakref.WeakSet[Scope] = weakref.WeakSet()  # by a newer request for the process


class _Thread(threading.local):
    def __init__(self) -> None:  # not a class default, which torch.compile would read instead
        self.scope: Scope | None = None  # of the innermost patched module or integration that runs


class _Trace:
    """Stands for the thread while torch.compile traces, which only simulates a change to it."""

    def __init__(self) -> None:
        self.scope: Scope | None = None


_thread, _trace = _Thread(), _Trace()


def in_force() -> str:
    """The precision of the drop-in, here and now."""
    scope = _thread.scope if _trace.scope is None else _trace.scope
    return process.precision if scope is None else scope.precision


def or_in_force(precision: str | None) -> str:
    """For a function of an integration, whose own argument comes first."""
    return in_force() if precision is None else check(precision)


def call_in(
    scope: Scope, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result:
    """Puts a scope's precision in force for one call of a function, and for its thread alone."""
    state = _trace if is_dynamo_compiling() else _thread
    outer = state.scope
    try:
        state.scope = scope
        return function(*args, **kwargs)
    finally:
        state.scope = outer


class Choice:
    """The precision that an integration was set up with. None leaves it to the patches.

    "exact" always holds. "8bit" gives way to a patched model, and to a newer patch of the process.
    It is pickled with the models that hold one, so its name, its argument and `call` are a stored
    format.
    """

    def __init__(self, precision: str | None) -> None:
        self.precision = None if precision is None else check(precision)
        self._scope = Scope()
        if self.precision == EIGHT_BIT:
            self._scope.add(None, request(EIGHT_BIT, WHOLE_PROCESS))

    def __reduce__(self) -> tuple[Any, ...]:
        return Choice, (self.precision,)

    def call(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        """Calls a function, in which `in_force` and the drop-in follow this choice."""
        is_in_model = _thread.scope is not None or _trace.scope is not None
        if self.precision is None or (self.precision == EIGHT_BIT and is_in_model):
            return function(*args, **kwargs)
        return call_in(self._scope, function, *args, **kwargs)
