"""Plants a fault in one line of a kernel's PTX at a time, and judges each mutant."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tests.ptx_interpreter import SCHEDULES, Finding
from tests.support.interpreter import kernel_directory, plan_inputs, read_ptx, run_plan
from tests.support.oracle import Inputs

# The verdict on a mutant that breaks no rule, but whose result is not the original's.
CHANGED_BITS = "changed bits"


@dataclass(frozen=True)
class Fault:
    """Every executed line that matches `pattern` gives one mutant.

    `reasons` are patterns for a verdict. Changed bits always kill a mutant, but a Finding must
    match one of them. The first `required_reasons` must each be seen.
    """

    name: str
    pattern: str
    replacement: str | Callable[[re.Match], str]  # as for re.sub
    reasons: tuple[str, ...]
    required_reasons: int = 1
    redundant_lines: float = 0  # how many mutants may change nothing
    sample: int | None = None  # for unrolled code: at most this many lines of each opcode
    all_at_once: bool = False  # for inlined code whose copies stand in for each other


@dataclass(frozen=True, eq=False)
class Workload:
    """A call, and the size of the GPU that it runs on."""

    inputs: Inputs
    sm_count: int
    is_baseline: bool = False  # the lines that it executes get no mutants, so that the rest do
    is_valid: bool = True  # or it must fail an assertion


@dataclass(frozen=True, eq=False)
class Target:
    """A kernel, the calls that reach its code, and the faults that suit it.

    The result is the call's output and LSE. Neither can show the order of work, or a tile that is
    computed needlessly. So `by_workspace`, it is the workspace as the kernel leaves it.
    """

    arch: int
    kernel: str
    make_workloads: Callable[[], list[Workload]]
    faults: list[Fault]
    by_workspace: bool = False
    tuning: str = "default"

    def __str__(self):
        workloads = getattr(self.make_workloads, "func", self.make_workloads)
        return f"sm_{self.arch}a-{self.kernel}-{workloads.__name__}"

    @functools.cached_property
    def ptx(self):
        return read_ptx(kernel_directory(self.arch), self.kernel)

    @functools.cached_property
    def originals(self):
        """What the unchanged kernel does with each workload."""
        runs = []
        for workload in self.make_workloads():
            executed = {}
            result = self.run(workload, self.ptx, executed=executed, schedule=SCHEDULES[0])
            runs.append(Original(workload, result, executed[self.kernel]))
        return runs

    @functools.cached_property
    def _confirmed(self):
        return {(original.workload, SCHEDULES[0]) for original in self.originals}

    def confirm(self, original, schedule):
        """A mutant is to blame only for what the unchanged kernel does not do on that schedule."""
        if (original.workload, schedule) not in self._confirmed:
            result = self.run(original.workload, self.ptx, schedule=schedule)
            assert all(map(_same_bits, result, original.result)), f"{schedule} changes the original"
            self._confirmed.add((original.workload, schedule))

    def gpu(self, workload):
        return {"arch": self.arch, "sm_count": workload.sm_count, "tuning": self.tuning}

    def run(self, workload, ptx, **options):
        call = plan_inputs(workload.inputs, **self.gpu(workload))
        if self.by_workspace:
            position = [launch.kernel for launch in call.launches].index(self.kernel)
            call = replace(call, launches=call.launches[: position + 1])
        run_plan(
            call,
            arch=self.arch,
            edit=lambda kernel, original: ptx if kernel == self.kernel else original,
            **options,
        )
        return (call.workspace,) if self.by_workspace else (call.out, call.lse)


class CheckingTarget(Target):
    """A kernel that checks its input. If an assertion fails, the message is its result."""

    def run(self, workload, ptx, executed=None, **options):
        try:
            return super().run(workload, ptx, executed=executed, **options)
        except Finding as finding:
            if finding.rule != "assertion":
                raise
            if executed is not None:  # a launch that is cut short reports no lines
                executed[self.kernel] = self.checked_lines
            return (torch.tensor(list(str(finding).partition("fails: ")[2].encode())),)

    @functools.cached_property
    def checked_lines(self):
        """Those that the first workload runs, which must be valid."""
        super().run(self.make_workloads()[0], self.ptx, executed=(executed := {}))
        return executed[self.kernel]


class Original(NamedTuple):
    workload: Workload
    result: tuple[torch.Tensor, ...]
    executed_lines: set[int]


class Mutant(NamedTuple):
    line: int
    match: re.Match
    fault: Fault

    @property
    def ptx(self):
        match, replacement = self.match, self.fault.replacement
        if self.fault.all_at_once:
            return match.re.sub(replacement, match.string)
        text = replacement(match) if callable(replacement) else match.expand(replacement)
        return match.string[: match.start()] + text + match.string[match.end() :]


def mutants(fault, target):
    ptx = target.ptx
    executed = set().union(*(original.executed_lines for original in target.originals))
    for original in target.originals:
        if original.workload.is_baseline:
            executed -= original.executed_lines
    by_opcode = {}
    for match in re.finditer(fault.pattern, ptx):
        assert "\n" not in match[0], "a mutant must keep the original's line numbers"
        line = ptx.count("\n", 0, match.start()) + 1
        if line in executed:
            by_opcode.setdefault(match[0].split()[0], []).append(Mutant(line, match, fault))

    chosen = []
    for alike in by_opcode.values():
        chosen += alike[:: math.ceil(len(alike) / fault.sample) if fault.sample else 1]
    return chosen[:1] if fault.all_at_once else chosen


def verdict(target, mutant):
    """The text of the first Finding, CHANGED_BITS, or None if the mutant changes nothing."""
    ptx = mutant.ptx
    reaching = [each for each in target.originals if mutant.line in each.executed_lines]
    for schedule in SCHEDULES:
        for original in reaching:
            target.confirm(original, schedule)
            try:
                result = target.run(original.workload, ptx, schedule=schedule)
            except Finding as finding:
                return str(finding)
            if not all(map(_same_bits, result, original.result)):
                return CHANGED_BITS
    return None


def _same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))
