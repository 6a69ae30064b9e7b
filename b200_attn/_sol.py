"""Sol-Attn's settings, and the words in which a patch says them."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from b200_attn import _scope
from b200_attn._arguments import InvalidArgument

BLOCK = 64
HEAD_DIM = 128  # the one that the kernels serve
DENSE_STEPS = 0.2  # the paper's
END = 2**31 - 1  # as the end of the sinks: the sequence's own

Bounds = tuple[int, int]  # of the sinks, as of a slice. (0, 0) is none.
Setting = tuple[float, int, int, bool]  # tau, those bounds, and whether the sinks' rows are dense

IN_STATS = " Sol "
NO_RING = "sparse cannot go with ring attention, in which no rank sees all the keys; use Ulysses"

_TAU, _SINKS = "tau ", "sinks "  # pickles hold the words that begin with these


@dataclass(frozen=True)
class Sol:
    """Sol-Attn: each 64 queries attend to the blocks of 64 keys that score highest against them,
    and to the mean of each other block. It approximates attention, and needs no training.

    A block is kept if it scores `tau` standard deviations above the mean, so a higher `tau` is
    faster and less accurate. `sinks` are tokens such as a prompt's: every row keeps their blocks,
    and the rows of those blocks keep everything. `range(-256, 0)` is the last 256 tokens.
    """

    tau: float = 1.0
    sinks: range | None = None

    def __post_init__(self) -> None:
        tau, sinks = self.tau, self.sinks
        if isinstance(tau, bool) or not isinstance(tau, (int, float, Real)):
            raise TypeError(f"tau must be a number, not {type(tau).__name__}")
        if not -math.inf < tau < math.inf:
            raise InvalidArgument(f"tau must be finite, not {tau}")
        if sinks is None:
            return
        if not isinstance(sinks, range):
            raise TypeError(f"sinks must be a range of tokens or None, not {type(sinks).__name__}")
        if sinks.step != 1 or sinks.start > sinks.stop or sinks.start < 0 < sinks.stop:
            raise InvalidArgument(
                "sinks must be consecutive tokens, such as range(0, 256), or range(-256, 0) for "
                f"the last ones, not {sinks}"
            )


def check_dense_steps(dense_steps: Any) -> None:
    if isinstance(dense_steps, bool) or not isinstance(dense_steps, Real):
        raise TypeError(f"dense_steps must be a number, not {type(dense_steps).__name__}")
    if not (dense_steps >= 0 and (isinstance(dense_steps, Integral) or dense_steps <= 1)):  # type: ignore[operator]
        raise InvalidArgument(
            f"dense_steps must be a share from 0.0 to 1.0, or an int count, not {dense_steps}"
        )


def is_dense(step: int, steps: int, dense_steps: float) -> bool:
    return (step if isinstance(dense_steps, Integral) else step / steps) < dense_steps


def bounds(sinks: range | None) -> Bounds:
    if sinks is None or sinks.start == sinks.stop:
        return 0, 0
    return sinks.start, sinks.stop or END


def setting_of(sparse: object) -> Setting:
    if not isinstance(sparse, Sol):
        raise TypeError(
            f"sparse must be a b200_attn.Sol or None, not {sparse!r}. For one call, pass "
            "b200_attn.Sol(), with its sinks if some tokens are text."
        )
    return float(sparse.tau), *bounds(sparse.sinks), True


def says_of(tau: float, start: int, stop: int) -> _scope.Says:
    sinks = [f"{_SINKS}{start} {stop}"] if start or stop else []
    return frozenset({_scope.SPARSE, f"{_TAU}{tau}", *sinks})


def words_in(says: _scope.Says) -> list[str]:
    """All that is said of sparsity."""
    plain = _scope.SPARSE, _scope.DENSE
    return sorted(word for word in says if word in plain or word.startswith((_TAU, _SINKS)))


def setting_in(says: _scope.Says) -> Setting:
    """Of several patches the lowest tau holds, as the most accurate."""
    tau = min(float(word.removeprefix(_TAU)) for word in says if word.startswith(_TAU))
    sinks = sorted(word for word in says if word.startswith(_SINKS)) or [f"{_SINKS}0 0"]
    if len(sinks) > 1:
        raise InvalidArgument("the patches that cover this call name different sinks; remove one")
    start, stop = map(int, sinks[0].split()[1:])
    return tau, start, stop, True


def placed(setting: Setting, length: int) -> Setting:
    """With the sinks counted from the start of a sequence that must hold them."""
    tau, start, stop, dense_rows = setting
    if abs(start) > length or (abs(stop) > length and stop != END):
        sinks = range(start, 0 if stop == END else stop)
        raise InvalidArgument(f"sinks is {sinks}, but the call has only {length} tokens")
    start, stop, _ = slice(start, stop).indices(length)
    return (tau, start, stop, dense_rows) if start < stop else (tau, 0, 0, dense_rows)


def in_words(setting: Setting) -> str:
    """What `stats` adds to a call's shape."""
    tau, start, stop, _ = setting
    return f"{IN_STATS}tau={tau:g}" + (f" sinks={start}:{stop}" if stop else "")
