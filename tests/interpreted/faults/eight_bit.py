"""Faults in the 8-bit kernels, and in the passes that quantise for them."""

from tests.interpreted.faults import protocol
from tests.interpreted.faults.edits import (
    GLOBAL_LOAD,
    INFINITY,
    REST,
    allowing,
    changed,
    dropped,
    only,
    reads_zero,
    replaced,
)
from tests.interpreted.faults.reasons import RACE, UNWRITTEN
from tests.interpreted.mutation import CHANGED_BITS

_ZERO = "0f00000000"

# Faults of arithmetic. Each is planted in every line that it matches, as a wrong source would be.


def _constant(name, right, wrong):
    return replaced(name, rf"\b{right}\b", wrong)


# In mark_keys, whose only bytes from global memory are the masks'.
MASKS_IGNORED = replaced(
    "masks_ignored",
    r"ld\.global\.u8\s+(%\w+)," + REST,
    lambda load: f"mov.b{16 if load[1].startswith('%rs') else 32} {load[1]}, 1;",
)

# In measure_channels and quantise, whose only such words from global memory are KeyBits.
EVERY_KEY_IS_USED = replaced(
    "every_key_is_used",
    r"ld\.global\.u32\s+(%\w+), \[%\w+(\+\d+)?\];(?!\s*setp)",
    r"mov.b32 \1, -1;",
)

# In measure_channels.
NAN_IS_MEASURED = replaced(
    "nan_is_measured", rf"setp\.geu\.f32\s+(%\w+), %\w+, {INFINITY};", r"setp.ne.u32 \1, 0, 0;"
)

# In finish_channels: the test that tells K from V, the bounds on V's centre, and kSmallestScale.
_IS_KEY = r"setp\.lt\.s32(\s+%\w+)(, %\w+, %\w+;)(?=\s*max\.f32)"
EVERY_MEAN_TAKEN_OUT = replaced("every_mean_taken_out", _IS_KEY, r"setp.eq.s32\1, 0, 0;")
FIRST_VALUES_COUNT_AS_KEYS = replaced("first_values_count_as_keys", _IS_KEY, r"setp.le.s32\1\2")
NO_MEAN_TAKEN_OUT = replaced(
    "no_mean_taken_out", r"add\.f32(\s+%\w+), (%\w+), \2;", r"mov.b32\1, 0;"
)
CHANNEL_SCALE_OF_ZERO = _constant("channel_scale_of_zero", "0f00800000", _ZERO)

# In quantise.
NAN_SETS_NO_SCALE = replaced("nan_sets_no_scale", f"0f04800000, {INFINITY}", f"0f04800000, {_ZERO}")
KEYS_KEEP_THEIR_MEAN = reads_zero("keys_keep_their_mean", r"ld\.global\.f32" + REST)

# In attention, which loads a float for a tile of K, two for a row of Q, and four for V's channels.
FIRST_TILE_S_SCALE = changed("first_tile_s_scale", r"ld\.global\.f32\s+%\w+, \[", "and.b64 -256")
NEIGHBOUR_S_SCALE = changed(
    "neighbour_s_scale", r"ld\.global\.v2\.f32\s+\{[^}]*\}, \[", "and.b64 -16"
)
KEYS_MEAN_NOT_IN_LSE = replaced(
    "keys_mean_not_in_lse",
    r"ld\.global\.v2\.f32\s+\{%\w+, (%\w+)\}" + REST,
    r"\g<0> mov.b32 \1, 0;",
)
VALUES_MEAN_NOT_ADDED = replaced(
    "values_mean_not_added",
    r"ld\.global\.v4\.f32\s+\{%\w+, (%\w+), %\w+, (%\w+)\}" + REST,
    r"\g<0> mov.b32 \1, 0; mov.b32 \2, 0;",
)
# With Hopper's kLazyBits, and Blackwell's kSlackBits.
REFERENCE_NEVER_RISES = _constant("reference_never_rises", "0f42400000", "0f70000000")
REFERENCE_NEVER_FALLS = _constant("reference_never_falls", "0fC0A00000", "0fFF800000")
SUM_CARRIES_NO_NAN = replaced(
    "sum_carries_no_nan", rf"fma\.rn\.f32\s+(%\w+), %\w+, {_ZERO}, (%\w+);", r"mov.b32 \1, \2;"
)

# Faults of synchronisation, a line at a time, in the code that the exact kernels do not have.

_IN_CONSUMER = only(protocol.HOPPER, "no_mbarrier_wait", "no_wgmma_wait", "no_wgmma_commit")
_UNFENCED = (rf"^\[proxy-fence\].* {reader} read .* after the store" for reader in ("MMA", "TMA"))
HOPPER = [
    # One wait for the wgmmas is there for ptxas alone.
    *allowing(_IN_CONSUMER, no_mbarrier_wait=0, no_wgmma_wait=1),
    dropped("proxy_fence", r"fence\.proxy\.async", *_UNFENCED, required_reasons=2),
]
BLACKWELL = only(protocol.BLACKWELL, "no_wait_st")

FINISH = [protocol.NO_WAIT_FOR_PREVIOUS_KERNEL, dropped("store", r"st\.global", UNWRITTEN)]
MEASURE = [*FINISH, dropped("bar_sync", r"bar\.sync", RACE, UNWRITTEN, required_reasons=0)]

CHOOSE = [
    protocol.NO_WAIT_FOR_PREVIOUS_KERNEL,
    reads_zero("load_reads_zero", GLOBAL_LOAD, CHANGED_BITS),
    dropped("store", r"st\.global", CHANGED_BITS),
]
