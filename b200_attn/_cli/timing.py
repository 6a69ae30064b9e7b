"""Times GPU work so that contenders can be compared on a power-limited card.

Such a card's clock lags its load, so a reading depends on what ran just before. Each contender
therefore runs untimed before it is timed, and the order is shuffled in every round.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping

from b200_attn._selfcheck.race import time_each

ROUNDS = 3
TURN_MS = 300.0


def race(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = ROUNDS,
    turn_ms: float = TURN_MS,
    seed: int = 0,
    on_turn: Callable[[], object] | None = None,
) -> dict[str, float]:
    """The median of each contender's `readings`."""
    taken = readings(contenders, rounds=rounds, turn_ms=turn_ms, seed=seed, on_turn=on_turn)
    return {name: statistics.median(times) for name, times in taken.items()}


def readings(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = ROUNDS,
    turn_ms: float = TURN_MS,
    seed: int = 0,
    on_turn: Callable[[], object] | None = None,
) -> dict[str, list[float]]:
    """Each contender's time per call in each round, in milliseconds, on the current CUDA stream.

    A turn is `turn_ms` untimed and then `turn_ms` timed. `on_turn` is called after each of the
    `rounds * len(contenders)` turns, for a progress bar.
    """
    calls = {name: _calls_per_turn(run, turn_ms) for name, run in contenders.items()}
    taken: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(seed)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            taken[name].append(_elapsed_ms(contenders[name], calls[name]) / calls[name])
            if on_turn is not None:
                on_turn()
    return taken


def _calls_per_turn(run: Callable[[], object], turn_ms: float) -> int:
    calls = 1
    while (elapsed := _elapsed_ms(run, calls)) < turn_ms / 20:
        calls *= 4
    return math.ceil(calls * turn_ms / elapsed)


def _elapsed_ms(run: Callable[[], object], calls: int) -> float:
    """Of so many calls, after as many untimed ones."""

    def turn() -> None:
        for _ in range(calls):
            run()

    return time_each([turn])[0]
