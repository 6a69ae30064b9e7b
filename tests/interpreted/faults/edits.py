"""Patterns of PTX, and the ways to make a fault of a line that matches one."""

import math
import re
from dataclasses import replace
from functools import partial

from tests.interpreted.faults.reasons import PHASE, RACE, UNOBSERVED, UNWRITTEN, race
from tests.interpreted.mutation import Fault

REST = r"[^;\n]*;"
INFINITY = "0f7F800000"
ADDRESS = r"\[[^\]\n]*\]"
WAIT = rf"(?P<wait>mbarrier\.try_wait\.parity\S* (?P<done>\w+), {ADDRESS}), (?P<parity>%?\w+){REST}"
GLOBAL_LOAD = r"ld\.global" + REST
BALLOT = r"vote\.sync\.ballot\.b32\s+(%\w+)," + REST
_REGISTER_BITS = {"rs": 16, "r": 32, "f": 32, "rd": 64}  # by nvcc's names
EXPECT_TX = rf"mbarrier\.arrive\.expect_tx\.shared::cta\S* _, {ADDRESS}, "
CLUSTER_SYNC = r"barrier\.cluster\.arrive[^;]*; barrier\.cluster\.wait"
MMA_INSTRUCTION = rf"tcgen05\.mma\S* {ADDRESS}, \S+, \S+, "


def replaced(name, pattern, replacement, *reasons, **options):
    return Fault(name, pattern, replacement, reasons, **options)


def dropped(name, opcode, *reasons, **options):
    return Fault(f"no_{name}", opcode + REST, "", reasons, **options)


def changed(name, before, operation, *reasons, **options):
    """The operand that follows `before` first goes through `operation`, such as "add.s32 4"."""
    opcode, constant = operation.split()
    return Fault(
        name,
        rf"(?P<before>{before})(?P<operand>[^\s,;\[\]]+)(?P<after>{REST})",
        rf"{{ .reg .b{opcode[-2:]} wrong; {opcode} wrong, \g<operand>, {constant}; "
        r"\g<before>wrong\g<after> }",
        reasons,
        **options,
    )


def no_mbarrier_wait(**options):
    reasons = (race("MMA read", "TMA write"), RACE, UNWRITTEN, PHASE, UNOBSERVED)
    return Fault("no_mbarrier_wait", WAIT, r"setp.eq.u32 \g<done>, 0, 0;", reasons, **options)


def reads_zero(name, load, *reasons, **options):
    """A load that matches `load` gives zeros."""

    def zeros(match):
        registers = re.findall(r"%([a-z]+)(\d+)", match[0].partition("[")[0])
        return " ".join(f"mov.b{_REGISTER_BITS[kind]} %{kind}{n}, 0;" for kind, n in registers)

    return Fault(name, load, zeros, reasons, **options)


def no_last_cluster_sync(*reasons):
    pattern = rf"{CLUSTER_SYNC}{REST}(?!(?s:.*)griddepcontrol)"
    return replaced("no_last_cluster_sync", pattern, "", *reasons, all_at_once=True)


def only(faults, *names):
    by_name = {fault.name: fault for fault in faults}
    return [by_name[name] for name in names]


def allowing(faults, **redundant_lines):
    """The same faults, of which the named ones may leave this many survivors."""
    only(faults, *redundant_lines)
    return [
        replace(fault, redundant_lines=redundant_lines.get(fault.name, fault.redundant_lines))
        for fault in faults
    ]


partly_dropped = partial(dropped, redundant_lines=math.inf)
