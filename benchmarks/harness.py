"""What every benchmark does: it opens a row, checks its calls, races them and notes its targets."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import b200_attn
from b200_attn._cli import timing
from b200_attn._selfcheck import errors
from benchmarks.shapes import Shape
from tests.support import oracle
from tests.support.oracle import Inputs

Call = Callable[[], Tensor]
T = TypeVar("T")

OURS, SDPA, EXACT, EIGHT_BIT = "b200_attn", "SDPA", "exact", "8bit"
MIB = 2**20
# The clock of a power-limited GPU takes about this long to follow a new load.
LONG_TURN_MS = 150.0
TURN_MS = 50.0
# On the relative L2 error, which is about 4% on normal inputs.
EIGHT_BIT_TOLERANCE = 0.06
_TINY_LENGTH = 192


@dataclass
class Row:
    """One race. A row with a fault is saved, and never published."""

    ms: dict[str, float] = field(default_factory=dict)  # by contender
    facts: dict[str, Any] = field(default_factory=dict)
    targets: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def expect(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def at_least(self, name: str, value: float, target: float) -> None:
        self._judge(value >= target, f"{name} is {value:.4g}, for at least {target:.4g}")

    def at_most(self, name: str, value: float, limit: float) -> None:
        self._judge(value <= limit, f"{name} is {value:.4g}, for at most {limit:.4g}")

    def _judge(self, is_met: bool, words: str) -> None:
        self.targets.append(f"{'met' if is_met else 'MISSED'}: {words}")

    def checked(self, inputs: Inputs, precision: str = EXACT) -> Call:
        """Our call. It is a fault if it differs from float64, or is not of this precision."""
        call = partial(b200_attn.attention, **inputs.arguments(), precision=precision)
        out = call()
        if precision == EXACT:
            self.check(inputs, out)
        else:
            error = sampled_error(inputs, out)
            self.expect(error <= EIGHT_BIT_TOLERANCE, f"8 bits have an error of {error:.2%}")
            self.expect_eight_bits(out, call(precision=EXACT))
        return call

    def check(self, inputs: Inputs, out: Tensor) -> None:
        try:
            oracle.check(inputs, out, rows=oracle.sample_rows(out.size(2), out.device))
        except AssertionError as error:
            self.faults.append(str(error))

    def expect_eight_bits(self, out: Tensor, exact_out: Tensor) -> None:
        """Under a mask the GPU may choose the exact kernel, which shows only in the bits."""
        self.expect(not torch.equal(out, exact_out), "the exact kernel ran where 8 bits were due")


@dataclass
class Run:
    """The settings of a run, which hands each row to `on_row` as soon as it ends."""

    device: torch.device
    on_row: Callable[[str, Row], None]
    seed: int = 2  # of the sweeps
    sparse_peers: str | None = None  # a module's name
    is_tiny: bool = False  # a rehearsal of every path, whose figures mean nothing

    @contextmanager
    def row(self, label: str, strict: bool = True) -> Iterator[Row]:
        """An error in the body is the row's fault, and the next row still runs."""
        row = Row()
        torch.manual_seed(self.seed)
        try:
            with b200_attn.strict() if strict else nullcontext():
                yield row
        except Exception as error:
            traceback.print_exc()
            row.faults.append(errors.in_one_line(error))
        self.on_row(label, row)

    def race(
        self, calls: Mapping[str, Callable[[], object]], turn_ms: float = TURN_MS
    ) -> dict[str, float]:
        """Median milliseconds for each call."""
        return timing.race(calls, turn_ms=turn_ms)

    def sized(self, full: T, *, tiny: T) -> T:
        return tiny if self.is_tiny else full

    def fit(self, shape: Shape) -> Shape:
        q_len, kv_len = (min(each, _TINY_LENGTH) for each in (shape.q_len, shape.kv_len))
        tiny = replace(shape, batch=1, heads=shape.group, q_len=q_len, kv_len=kv_len)
        return self.sized(shape, tiny=tiny)

    def inputs(self, shape: Shape) -> Inputs:
        return self.fit(shape).inputs(self.device)


def sdpa(inputs: Inputs) -> Call:
    """It looks SDPA up in each call, as a model does."""
    arguments = inputs.arguments()
    return lambda: F.scaled_dot_product_attention(**arguments)


def sampled_errors(inputs: Inputs, calls: Mapping[str, Call]) -> dict[str, float]:
    """Each call's relative L2 error against float64, on sampled rows."""
    rows = oracle.sample_rows(inputs.query.size(2), inputs.query.device)
    expected = oracle.oracle(inputs, rows).out
    return {name: oracle.relative_l2(call()[:, :, rows], expected) for name, call in calls.items()}


def sampled_error(inputs: Inputs, out: Tensor) -> float:
    return sampled_errors(inputs, {OURS: lambda: out})[OURS]


@cache
def note(words: str) -> None:
    """Says each thing once."""
    print(words)
