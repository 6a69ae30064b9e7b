"""Counts the calls that were served and declined."""

import math
import threading
from collections import Counter
from dataclasses import dataclass

import torch

from b200_attn import _scope, _sol, _text
from b200_attn._kernels import table

# Lengths that vary from call to call must not grow the table without bound.
_MAX_ROWS = 1000
_NO_CALLS = "No call has been counted. docs/troubleshooting.md lists the causes."
_MOSTLY_DECLINED = "docs/troubleshooting.md says what to do about each reason."
# Only the GPU knows how much a mask keeps, and so which kernel such a call has run.
_DUALS: dict[str | None, str] = {
    table.name(index): f"{table.name(index)} (8 bits, or exact if too sparse)"
    for index, variant in table.VARIANTS.items()
    if variant.precision == _scope.EIGHT_BIT and variant.masking is not table.Masking.NONE
}

# The shapes of query and key, the dtype, whether the call is causal, whether it has an attn_mask,
# its pattern in words, and how many sequences it packs.
Signature = tuple[torch.Size, torch.Size, torch.dtype, bool, bool, str, int]
Fate = int | str  # the index of the kernel that served a call, or the reason for declining it


@dataclass(frozen=True)
class Row:
    """The calls of one shape that met one fate. Either `kernel` or `reason` is set."""

    shape: str
    calls: int
    copies: int
    kernel: str | None
    reason: str | None
    flops: int | None = None  # of all these calls, whatever their masks hide, if the shape is known


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of the counters. It prints as a table."""

    rows: tuple[Row, ...]

    @property
    def served(self) -> int:
        return sum(self.kernels.values())

    @property
    def declined(self) -> int:
        return sum(self.reasons.values())

    @property
    def sparse(self) -> int:
        """How many calls computed Sol-Attn. Their rows give `tau` and the sinks."""
        return sum(row.calls for row in self.rows if _sol.IN_STATS in row.shape)

    @property
    def served_share(self) -> float | None:
        """The share of the arithmetic that the kernels did, over the calls of known shape."""
        total = sum(row.flops or 0 for row in self.rows)
        return sum(row.flops or 0 for row in self.rows if row.kernel) / total if total else None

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
        if not self.rows:
            return f"{summary}\n{_NO_CALLS}"
        lines = [("query x key", "served", "declined", "copies", "kernel or reason")]
        for row in self.rows:
            served, declined = (row.calls, 0) if row.kernel else (0, row.calls)
            fate = _DUALS.get(row.kernel, row.kernel or row.reason or "")
            lines.append((row.shape, str(served), str(declined), str(row.copies), fate))
        return "\n".join([summary, *_text.columns(lines, "<>>><"), *self._share_in_words()])

    def _share_in_words(self) -> list[str]:
        if (share := self.served_share) is None:
            return []
        unknown = sum(row.calls for row in self.rows if row.flops is None)
        caveat = f", apart from {unknown} calls of unknown shape" if unknown else ""
        advice = [_MOSTLY_DECLINED] if share < 0.5 else []
        return [f"The kernels did {share:.1%} of attention's arithmetic{caveat}.", *advice]


_lock = threading.Lock()
# [calls, copies]. Names are worked out when the table is read, to keep that work from the calls.
_counts: dict[tuple[Signature | None, Fate], list[int]] = {}


def count(signature: Signature | None, fate: Fate, copies: int = 0) -> None:
    with _lock:
        counts = _counts.get((signature, fate))
        if counts is None:
            has_room = len(_counts) < _MAX_ROWS
            counts = _counts.setdefault((signature if has_room else None, fate), [0, 0])
        counts[0] += 1
        counts[1] += copies


def stats(*, reset: bool = False) -> Stats:
    """The calls served and declined in this process. With `reset`, counting then starts afresh."""
    with _lock:
        rows = [_row(*key, *counts) for key, counts in _counts.items()]
        if reset:
            _counts.clear()
    return Stats(tuple(sorted(rows, key=lambda row: (row.kernel is None, -row.calls))))


def _row(signature: Signature | None, fate: Fate, calls: int, copies: int) -> Row:
    kernel, reason = (None, fate) if isinstance(fate, str) else (table.name(fate), None)
    flops = None if signature is None else calls * _flops(signature)
    return Row(_describe(signature), calls, copies, kernel, reason, flops)


def _flops(signature: Signature) -> int:
    """Two matrix products. Packed sequences are taken to be equally long."""
    query_shape, key_shape, _, causal, _, pattern, sequences = signature
    *_, q_len, head_dim = query_shape
    kv_len = key_shape[-2]
    scores = q_len * kv_len
    if causal:
        triangle = min(q_len, kv_len) ** 2 // 2
        is_lower_right = "packed" in pattern or "lower-right" in pattern
        has_full_rows = kv_len > q_len if is_lower_right else q_len > kv_len
        scores = scores - triangle if has_full_rows else triangle
    return 4 * math.prod(query_shape[:-2]) * scores * head_dim // max(sequences, 1)


def _describe(signature: Signature | None) -> str:
    if signature is None:
        return "(other)"
    query_shape, key_shape, dtype, causal, masked, pattern, _ = signature
    shapes = " x ".join(f"[{','.join(map(str, shape))}]" for shape in (query_shape, key_shape))
    name = table.dtype_name(dtype)
    return f"{shapes} {name}{' causal' if causal else ''}{' masked' if masked else ''}{pattern}"
