"""A brief race of a kernel against its rival, on a GPU that may be cold, or busy with other work.

The rival is SDPA, and for an 8-bit kernel also the exact one. The two take turns call by call, in
shuffled order, so that they meet the same clock. Other work can only lengthen a call, so the kernel
counts as slower only if its best call is slower than the rival's typical one. A change of the clock
spoils one heat, and the others outvote it.
"""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.attention import SDPBackend

from b200_attn import _scope, _torch
from b200_attn._kernels import table
from b200_attn._selfcheck import errors, probes

CLEARLY_SLOWER = 1.05  # times SDPA's time
NO_GAIN = 1.0  # times the exact kernel's time: an 8-bit one has no other merit than speed

_HEATS = 5
_CALLS_PER_HEAT = 8  # for each of the two
_SECONDS_FOR_RERUNS = 0.5

Run = Callable[[], object]


@dataclass(frozen=True)
class Outcome:
    """Bounds on the kernel's time over the rival's. On a quiet GPU they lie close together."""

    at_least: float
    at_most: float
    rival: str = "SDPA"
    limit: float = CLEARLY_SLOWER  # beyond which the race is lost

    @property
    def is_lost(self) -> bool:
        return self.at_least > self.limit

    @property
    def is_open(self) -> bool:
        return self.at_least <= self.limit < self.at_most

    def __str__(self) -> str:
        return f"takes {self.at_least:.2f} to {self.at_most:.2f} times as long as {self.rival}"


def against_sdpa(probe: probes.Probe) -> Outcome | None:
    """None if SDPA, as it is set up, has no fused kernel that runs. It gets no block mask.

    The probe must be on the current device.
    """
    tensors = probe.query, probe.key, probe.value, probe.mask
    try:
        if _torch.choose_sdpa_backend(*tensors) == SDPBackend.MATH.value:
            return None  # it would need gigabytes
        _scope.stock_sdpa(*tensors)  # the first call loads and plans
    except RuntimeError as error:
        if errors.is_out_of_memory(error):
            raise
        return None
    return compare(lambda: probes.call(probe, False), lambda: _scope.stock_sdpa(*tensors))


def against_exact(probe: probes.Probe, tuning: int = table.DEFAULT) -> Outcome:
    """For an 8-bit probe, whose time includes the preparation of its operands."""
    exact = replace(probe, precision=_scope.EXACT, tuning=tuning)
    probes.call(exact, False)  # the first call loads
    outcome = compare(lambda: probes.call(probe, False), lambda: probes.call(exact, False), NO_GAIN)
    return replace(outcome, rival="the exact kernel")


def compare(ours: Run, theirs: Run, limit: float = CLEARLY_SLOWER) -> Outcome:
    """Races again, for a while, if the outcome is open: the other work may end."""
    shuffler = random.Random(0)
    deadline = time.monotonic() + _SECONDS_FOR_RERUNS
    while True:
        heats = [_heat(ours, theirs, shuffler) for _ in range(_HEATS)]
        outcome = Outcome(
            statistics.median(heat.at_least for heat in heats),
            statistics.median(heat.at_most for heat in heats),
            limit=limit,
        )
        if not outcome.is_open or time.monotonic() > deadline:
            return outcome


def _heat(ours: Run, theirs: Run, shuffler: random.Random) -> Outcome:
    order = [run for _ in range(_CALLS_PER_HEAT) for run in shuffler.sample([ours, theirs], 2)]
    times: dict[Run, list[float]] = {ours: [], theirs: []}
    for run, milliseconds in zip(order, time_each(order), strict=True):
        times[run].append(milliseconds)
    return Outcome(
        min(times[ours]) / statistics.median(times[theirs]),
        statistics.median(times[ours]) / min(times[theirs]),
    )


def time_each(runs: Sequence[Run]) -> list[float]:
    """In milliseconds. The first runs once more beforehand, untimed.

    It waits only at the end, so that the host's time is not counted.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(runs) + 1)]
    for run, event in zip([runs[0], *runs], events, strict=True):
        run()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]
