"""Counts the calls that were served and declined."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import torch

from b200_attn._kernels import table, tallies

# Lengths that vary from call to call must not grow the table without bound.
_MAX_ROWS = 1000

# The shapes of query and key, the dtype, whether the call is causal, whether it has an attn_mask,
# and its pattern in words.
Signature = tuple[torch.Size, torch.Size, torch.dtype, bool, bool, str]
# The index of the kernel that served a call, the reason for declining it, or a fork's tally.
Fate = int | str | tallies.Tally


@dataclass(frozen=True)
class Row:
    """The calls of one shape that met one fate. Either `kernel` or `reason` is set."""

    shape: str
    calls: int
    copies: int
    kernel: str | None
    reason: str | None


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of the counters. It prints as a table."""

    rows: tuple[Row, ...]
    _hints: tuple[str, ...] = field(default=(), compare=False)  # why there may be no rows

    @property
    def served(self) -> int:
        return sum(self.kernels.values())

    @property
    def declined(self) -> int:
        return sum(self.reasons.values())

    @property
    def copies(self) -> int:
        """How many times a query, key or value was copied because of its layout."""
        return sum(row.copies for row in self.rows)

    @property
    def kernels(self) -> dict[str, int]:
        """Served calls by kernel."""
        return self._calls_by("kernel")

    @property
    def reasons(self) -> dict[str, int]:
        """Declined calls by reason."""
        return self._calls_by("reason")

    def _calls_by(self, attribute: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for row in self.rows:
            if (name := getattr(row, attribute)) is not None:
                totals[name] += row.calls
        return dict(totals)

    def __repr__(self) -> str:
        summary = (
            f"b200_attn: {self.served} served, {self.declined} declined, "
            f"{self.copies} copies of q, k or v"
        )
        if self._hints:
            hints = (f"- {hint}" for hint in self._hints)
            return "\n".join([summary, "No call has been counted. What may be the cause:", *hints])
        if not self.rows:
            return summary
        width = max(len("query x key"), *(len(row.shape) for row in self.rows))
        lines = [summary, f"{'query x key':<{width}}  served  declined  copies  kernel or reason"]
        for row in self.rows:
            served, declined = (row.calls, 0) if row.kernel else (0, row.calls)
            lines.append(
                f"{row.shape:<{width}}  {served:>6}  {declined:>8}  {row.copies:>6}  "
                f"{row.kernel or row.reason}"
            )
        return "\n".join(lines)


_lock = threading.Lock()
# [calls, copies]. Names are worked out when the table is read, to keep that work from the calls.
_counts: dict[tuple[Signature | None, Fate], list[int]] = {}
# Every tally that a fork has used, and what it held at the last reset.
_runs_at_reset: dict[tallies.Tally, tallies.Runs] = {}


def count(signature: Signature | None, fate: Fate, copies: int = 0) -> None:
    with _lock:
        counts = _counts.get((signature, fate))
        if counts is None:
            has_room = len(_counts) < _MAX_ROWS
            counts = _counts.setdefault((signature if has_room else None, fate), [0, 0])
        counts[0] += 1
        counts[1] += copies


def count_fork(signature: Signature, tally: tallies.Tally, copies: int) -> None:
    with _lock:
        _runs_at_reset.setdefault(tally, tallies.Runs())
    count(None if tally.is_shared else signature, tally, copies)


def snapshot(reset: bool) -> Stats:
    with _lock:
        used_tallies = list(_runs_at_reset)
    readings = tallies.read(used_tallies)  # it may wait, and must not hold up the calls
    with _lock:
        runs = {tally: now.since(_runs_at_reset[tally]) for tally, now in readings.items()}
        rows = _rows(runs)
        if reset:
            _counts.clear()
            _runs_at_reset.update(readings)
    return Stats(tuple(sorted(rows, key=lambda row: (row.kernel is None, -row.calls))))


def _rows(runs: dict[tallies.Tally, tallies.Runs]) -> list[Row]:
    """The counts, with those of each tally divided between its two kernels."""
    calls: Counter[tuple[Signature | None, int | str]] = Counter()
    copies = calls.copy()
    for (signature, fate), counts in _counts.items():
        for totals, count in zip((calls, copies), counts, strict=True):
            if isinstance(fate, tallies.Tally):
                exact = runs.get(fate, tallies.Runs()).exact_part_of(count)
                totals[signature, fate.eight_bit_kernel] += count - exact
                totals[signature, fate.exact_kernel] += exact
            else:
                totals[signature, fate] += count
    return [_row(*key, calls[key], copies[key]) for key in calls if calls[key] or copies[key]]


def _row(signature: Signature | None, fate: int | str, calls: int, copies: int) -> Row:
    if isinstance(fate, str):
        return Row(_describe(signature), calls, copies, kernel=None, reason=fate)
    return Row(_describe(signature), calls, copies, kernel=table.name(fate), reason=None)


def _describe(signature: Signature | None) -> str:
    if signature is None:
        return "(other)"
    query_shape, key_shape, dtype, causal, masked, pattern = signature
    shapes = " x ".join(f"[{','.join(map(str, shape))}]" for shape in (query_shape, key_shape))
    name = table.dtype_name(dtype)
    return f"{shapes} {name}{' causal' if causal else ''}{' masked' if masked else ''}{pattern}"
