"""Faults in the helper kernels."""

import math
from dataclasses import replace

from tests.interpreted.faults.arithmetic import (
    HALVES_SWAPPED,
    LANES_DO_NOT_SHARE,
    NO_EXPONENTIAL,
    NO_LANE_VOTES,
    PACKED_AS_BF16,
)
from tests.interpreted.faults.edits import (
    BALLOT,
    GLOBAL_LOAD,
    INFINITY,
    REST,
    allowing,
    dropped,
    only,
    reads_zero,
    replaced,
)
from tests.interpreted.faults.protocol import NO_WAIT_FOR_PREVIOUS_KERNEL
from tests.interpreted.faults.reasons import (
    DIVERGENCE,
    OUT_OF_BOUNDS,
    RACE,
    SAME_VALUE,
    UNWRITTEN,
    deadlock,
    race,
)
from tests.interpreted.mutation import CHANGED_BITS

_IN_HELPERS = [
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    replaced("every_cta_is_the_first", r"%ctaid\.x", "0", RACE, SAME_VALUE, all_at_once=True),
    replaced(
        "threads_off_by_one",
        r"mov\.u32\s+(%\w+), %tid\.x;",
        r"\g<0> add.s32 \1, \1, 1;",
        CHANGED_BITS,
        UNWRITTEN,
        race("store", "store"),
        SAME_VALUE,
        OUT_OF_BOUNDS,
        required_reasons=0,
        all_at_once=True,
    ),
    reads_zero("load_reads_zero", GLOBAL_LOAD, CHANGED_BITS),
]

_MINIMUM_FOR_MAXIMUM = replaced("minimum_for_maximum", r"\bmax\.f32", "min.f32", CHANGED_BITS)

MERGE = [
    *_IN_HELPERS,
    dropped("store", r"st\.global", CHANGED_BITS),
    HALVES_SWAPPED,
    PACKED_AS_BF16,
    NO_EXPONENTIAL,
    _MINIMUM_FOR_MAXIMUM,
]

_CTA_VOTE = r"bar\.red\.or\.pred\s+(%\w+), \w+, (%\w+);"

_THROUGH_SHARED_MEMORY = [
    dropped("shared_store", r"st\.shared", UNWRITTEN),
    dropped("bar_sync", r"bar\.sync", RACE, UNWRITTEN, required_reasons=0),
]

MASK_TILES = [
    # A glance that sees zeros settles nothing, and so leaves the tile to the whole CTA.
    *allowing(_IN_HELPERS, load_reads_zero=3),
    dropped("store", r"st\.global", CHANGED_BITS),
    replaced("no_vote", _CTA_VOTE, r"mov.pred \1, \2;", CHANGED_BITS, deadlock("barrier")),
    replaced("all_for_any", r"bar\.red\.or", "bar.red.and", CHANGED_BITS),
    *_THROUGH_SHARED_MEMORY,
]

_NO_REDUCTION = replaced(
    "no_reduction", r"redux\.sync\S*\s+(%\w+), (%\w+)," + REST, r"mov.b32 \1, \2;", CHANGED_BITS
)

BOUND = [
    *_IN_HELPERS,
    *_THROUGH_SHARED_MEMORY,
    *only(MASK_TILES, "all_for_any"),
    dropped("store", r"st\.global", CHANGED_BITS),
    replace(_MINIMUM_FOR_MAXIMUM, redundant_lines=2),  # the first warp's norms meet themselves
    _NO_REDUCTION,
    replace(LANES_DO_NOT_SHARE, sample=8),
]

# In index_tiles, with the constants of padding.cuh: kLargestScore squared, and kLowestAnchor.
PADDING = [
    replaced("scores_unbounded", r"\b0f4B704000\b", INFINITY, CHANGED_BITS),
    replaced("padding_is_an_anchor", r"\b0fC3000000\b", "0fFF800000", CHANGED_BITS),
    *only(_IN_HELPERS, "load_reads_zero"),
    _MINIMUM_FOR_MAXIMUM,
    replace(_NO_REDUCTION, reasons=(DIVERGENCE,)),
    NO_LANE_VOTES,
]

RESET = [NO_WAIT_FOR_PREVIOUS_KERNEL, dropped("store", r"st\.global", UNWRITTEN)]

INDEX = [
    *_IN_HELPERS,
    dropped("store", r"st\.global", UNWRITTEN),
    replaced("empty_ballot", BALLOT, r"mov.b32 \1, 0;", CHANGED_BITS),
]

LISTS = [
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    reads_zero("load_reads_zero", GLOBAL_LOAD, CHANGED_BITS, UNWRITTEN, RACE, required_reasons=0),
    dropped("store", r"st\.global", UNWRITTEN),
]

MARKS = [
    *only(_IN_HELPERS, "no_wait_for_previous_kernel", "every_cta_is_the_first", "load_reads_zero"),
    *_THROUGH_SHARED_MEMORY,
    dropped("store", r"st\.global", UNWRITTEN),
]

# Threads that disagree on the ranks store to the same place.
_MISPLACED = (RACE, SAME_VALUE, OUT_OF_BOUNDS)

RANKING = [
    *only(
        _IN_HELPERS, "no_wait_for_previous_kernel", "every_cta_is_the_first", "threads_off_by_one"
    ),
    reads_zero("load_reads_zero", GLOBAL_LOAD, *_MISPLACED, required_reasons=0),
    dropped("store", r"st\.global", CHANGED_BITS),
    dropped("shared_store", r"st\.shared", UNWRITTEN, *_MISPLACED),
    # Nothing overwrites what the last sum and the last maximum have read.
    dropped("bar_sync", r"bar\.sync", RACE, UNWRITTEN, redundant_lines=2),
    replaced(
        "lanes_do_not_share",
        r"shfl\.sync\.up\.b32\s+(%\w+)\S*, (%\w+)," + REST,
        r"mov.b32 \1, \2;",
        *_MISPLACED,
        redundant_lines=math.inf,  # steps for 32 warps, results that nobody reads, and an estimate
        sample=12,
    ),
]
