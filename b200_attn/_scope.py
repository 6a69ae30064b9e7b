"""What the patches and integrations that cover a call say of it.

Each says a set of words, and a call obeys their union, so neither order nor nesting matters.
torch.compile guards on the sets, and so compiles once for each that it meets.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from b200_attn import _torch
from b200_attn._arguments import InvalidArgument

_Result = TypeVar("_Result")

Says = frozenset[str]

EXACT, EIGHT_BIT = "exact", "8bit"
PRECISIONS = (EXACT, EIGHT_BIT)  # in the order of the extension's numbers for them
SERVE = "serve"  # SDPA's calls are for the kernels
STOCK = "stock"  # but not this one
FORCE = "force"
LIBRARIES = "libraries"
KEEP_IN_EXPORT = "keep in export"
SPARSE, DENSE = "sparse", "dense"  # `_sol` has the words that go with the first
SQUARE_MASK = "square mask"  # a mask's first row is that of every query that matters
SCHEDULED = "scheduled"  # a model's schedules have spoken for this run of it

NOTHING: Says = frozenset()
ONLY_DENSE = frozenset({DENSE})
_ONLY_STOCK = frozenset({STOCK})


class _Process:
    def __init__(self) -> None:  # not a class default, which torch.compile would read instead
        self.says = NOTHING


class _Thread(_Process, threading.local):
    pass


process, thread = _Process(), _Thread()


def check(precision: object) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InvalidArgument(f'precision must be "exact" or "8bit", not {precision!r}')
    return EXACT if precision == EXACT else EIGHT_BIT  # plain, also for a member of a str enum


def serving(precision: str | None = None) -> Says:
    """What a patch or an integration says. One with no precision has no say in that."""
    return frozenset({SERVE} if precision is None else {SERVE, check(precision)})


def in_force() -> Says:
    says = process.says | thread.says
    if not is_dynamo_compiling():
        return says
    from b200_attn import _compiler

    return says | frozenset(_compiler.first_arguments_of(call_under))


def call_under(
    says: Says, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result:
    """Covers one call of a function, in this thread alone.

    Traced, it assigns nothing, which a checkpoint would forbid: `in_force` finds it on the
    compiler's stack. The compiler cannot resume inside a `try`, so after a graph break it runs
    eagerly, and still covers the pieces.
    """
    outer = NOTHING if is_dynamo_compiling() else thread.says
    try:
        if not is_dynamo_compiling():
            thread.says = outer | says
        return function(*args, **kwargs)
    finally:
        if not is_dynamo_compiling():
            thread.says = outer


def stock_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own attention, also under a patch."""
    return call_under(_ONLY_STOCK, _torch.sdpa, *args, **kwargs)


@contextlib.contextmanager
def keep_in_export() -> Iterator[None]:
    """Makes `torch.export`, in this thread, record the kernels' op for the calls of a patch.

    Such a program, and what AOTInductor makes of it, runs only after `import b200_attn`.
    """
    outer = thread.says
    try:
        thread.says = outer | {KEEP_IN_EXPORT}
        yield
    finally:
        thread.says = outer
