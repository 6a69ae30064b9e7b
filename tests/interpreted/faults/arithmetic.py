"""Faults in the softmax and in the types of its operands."""

from dataclasses import replace

from tests.interpreted.faults.edits import (
    INFINITY,
    MMA_INSTRUCTION,
    REST,
    allowing,
    changed,
    dropped,
    no_last_cluster_sync,
    only,
    reads_zero,
    replaced,
)
from tests.interpreted.faults.protocol import BLACKWELL
from tests.interpreted.faults.reasons import EXIT, PHASE, race
from tests.interpreted.mutation import CHANGED_BITS

POLYNOMIAL = [
    replaced("fraction_of_nearest", r"add\.rm\.f32x2", "add.rn.f32x2", CHANGED_BITS, sample=8),
    replaced(
        "exponent_misplaced", r"(shl\.b32\s+%\w+, %\w+), 23;", r"\1, 22;", CHANGED_BITS, sample=8
    ),
    replaced(
        "no_clamp",
        r"min\.NaN\.xorsign\.abs\.f32 (%\w+), (%\w+)," + REST,
        r"mov.f32 \1, \2;",
        CHANGED_BITS,
        sample=8,
    ),
]

LOADED_MAXIMUM = [
    replaced("minimum_for_maximum", r"(tcgen05\.ld\.red\S*)\.max", r"\1.min", CHANGED_BITS),
]

HALVES_SWAPPED = replaced(
    "halves_swapped",
    r"(cvt\.rn\.b?f16x2\.f32 %\w+), (%\w+), (%\w+);",
    r"\1, \3, \2;",
    CHANGED_BITS,
    sample=6,
)
PACKED_AS_BF16 = replaced(
    "packed_as_bf16", r"cvt\.rn\.f16x2", "cvt.rn.bf16x2", CHANGED_BITS, sample=6
)
NO_EXPONENTIAL = replaced("no_exponential", r"ex2\.approx\S*", "mov.f32", CHANGED_BITS, sample=10)

LANES_DO_NOT_SHARE = replaced(
    "lanes_do_not_share",
    r"shfl\.sync\.bfly\.b32\s+(%\w+)\S*, (%\w+)," + REST,
    r"mov.b32 \1, \2;",
    CHANGED_BITS,
)

_IN_FP16 = [HALVES_SWAPPED, PACKED_AS_BF16, NO_EXPONENTIAL]

NO_LANE_VOTES = replaced(
    "no_lane_votes",
    r"vote\.sync\.any\.pred\s+(%\w+)," + REST,
    r"setp.ne.u32 \1, 0, 0;",
    CHANGED_BITS,
    race("MMA read", "TMA write"),  # Hopper's lanes vote on whether K has arrived
    PHASE,  # and on whether to leave the loop over an item's tiles
)
# Nothing uses the answer on whether to rescale on Blackwell, or in Hopper's first tile. Hopper's
# vote on rows with no keys only saves time, as that on an output that is not finite follows it.
HOPPER_VOTES = allowing([NO_LANE_VOTES], no_lane_votes=2)
BLACKWELL_VOTES = allowing([NO_LANE_VOTES], no_lane_votes=1)

# In fp16 the limits are a sum of 2^15, and for Blackwell's late keys an exponent of 15.
_SUM_UNCHECKED = replaced("sum_unchecked", r"\b0f47000000\b", INFINITY, CHANGED_BITS)
HOPPER_RANGE_CHECK = [_SUM_UNCHECKED]
BLACKWELL_RANGE_CHECK = [
    _SUM_UNCHECKED,
    replaced("late_keys_unchecked", r"\b0f41700000\b", INFINITY, CHANGED_BITS),
]


def _without_factor(match):
    """What is scaled is the first operand, unless the second is scaled in place."""
    is_pair, product, first, second = match.groups()
    return f"mov.b{64 if is_pair else 32} {product}, {second if second == product else first};"


_NO_FACTOR = replaced(
    "no_factor",
    r"mul(?:\.rn)?\.f32(x2)?\s+(%\w+), (%\w+), (%\w+);",
    _without_factor,
    CHANGED_BITS,
    sample=6,
)
HOPPER_SECOND_TRY = [HALVES_SWAPPED, NO_EXPONENTIAL, _NO_FACTOR]
# A softmax warp rescales O itself.
BLACKWELL_SECOND_TRY = [
    _NO_FACTOR,
    *(
        replace(fault, reasons=(race("TMEM store", r"(MMA|TMEM) \w+"),))
        for fault in only(BLACKWELL, "other_stages_tmem_column")
    ),
    dropped("wait_ld", r"tcgen05\.wait::ld", race("TMEM store", "TMEM load")),
    dropped("store_of_o", r"tcgen05\.st", CHANGED_BITS),
]

HOPPER_FP16 = [
    *_IN_FP16,
    no_last_cluster_sync(EXIT),  # in bf16 the schedulers' last mail does its work
    replaced(
        "mma_reads_bf16",
        r"(wgmma\.mma_async\S*)\.f16\.f16",
        r"\1.bf16.bf16",
        CHANGED_BITS,
        sample=6,
    ),
    LANES_DO_NOT_SHARE,
]

BLACKWELL_FP16 = [
    *_IN_FP16,
    changed(
        "mma_reads_bf16",
        MMA_INSTRUCTION,
        f"or.b32 {1 << 7 | 1 << 10}",  # the instruction descriptor's formats of A and B
        CHANGED_BITS,
        sample=6,
    ),
    reads_zero("factor_reads_zero", r"ld\.shared\.f32" + REST, CHANGED_BITS),
]
