"""Which runs of the cases are made by default. `--exhaustive` makes the others too."""

import random
import re

import pytest

from tests.interpreted.checks import seed_of
from tests.ptx_interpreter import SCHEDULES
from tests.support.interpreter import ARCHITECTURES

# These few have 130 to 3,130 tiles each, and would take most of the time.
_LARGE = re.compile(
    r"(split|causal|mask_blocks)_long|.*_(large|pairs|pairs_causal|last_wave|late_waves)"
    r"|nan_each_key.*|one_head_4096|row_offsets_past_2_32|jump_at_each_column|climb_slowly"
)


def by_name(cases):
    """The variants of each case."""
    variants = {}
    for case in cases:
        variants.setdefault(case.name.rpartition("-")[0], []).append(case)
    return variants


def is_large(name):
    return _LARGE.fullmatch(name) is not None


def pick(choices, *names):
    """One of them, by a seed that the names give."""
    return random.Random(seed_of(*names)).choice(choices)


def one_in(count, *names):
    """True for one in so many names."""
    return random.Random(seed_of(*names)).randrange(count) == 0


def one_schedule(*names):
    """A race is found under any schedule, so most runs get just one."""
    return [pick(SCHEDULES, "schedule", *names)]


def run(*values, is_sampled):
    """A parameter set, named after its values."""
    marks = [] if is_sampled else [pytest.mark.exhaustive]
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


# For a test of code that sm_103a shares with sm_100a, which is all but the softmax.
one_of_each_family = pytest.mark.parametrize(
    "arch", [run(arch, is_sampled=arch != 103) for arch in ARCHITECTURES]
)
