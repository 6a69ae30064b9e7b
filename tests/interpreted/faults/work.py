"""Faults in how a kernel finds its work: tickets, packed sequences and masks."""

import math
from dataclasses import replace

from tests.interpreted.faults.edits import (
    ADDRESS,
    BALLOT,
    EXPECT_TX,
    GLOBAL_LOAD,
    REST,
    allowing,
    changed,
    dropped,
    no_mbarrier_wait,
    only,
    partly_dropped,
    reads_zero,
    replaced,
)
from tests.interpreted.faults.protocol import (
    BLACKWELL,
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    with_second_try,
)
from tests.interpreted.faults.reasons import (
    OUT_OF_BOUNDS,
    OUT_OF_STEP,
    PHASE,
    RACE,
    STUCK_ON_MBARRIER,
    UNOBSERVED,
    UNWRITTEN,
    deadlock,
    race,
)
from tests.interpreted.mutation import CHANGED_BITS

_TICKET = rf"atom\.global\.add\.u32\s+(%\w+), ({ADDRESS}), 1;"

SCHEDULER = [
    replaced(
        "ticket_not_atomic",
        _TICKET,
        r"{ .reg .b32 next; ld.global.u32 \1, \2; add.s32 next, \1, 1; st.global.u32 \2, next; }",
        RACE,
    ),
    replaced("ticket_atomic_in_cta", _TICKET, r"atom.cta.global.add.u32 \1, \2, 1;", RACE),
    replaced("ticket_skipped", _TICKET, r"atom.global.add.u32 \1, \2, 2;", CHANGED_BITS),
    replaced("ticket_drawn_twice", _TICKET, r"\g<0> shr.u32 \1, \1, 1;", RACE),
    dropped("redo_request", r"atom\.shared\.or", CHANGED_BITS),
    dropped("store_to_queue", r"st\.shared(\.v4)?\.u32", UNWRITTEN, *OUT_OF_STEP),
]

_MAIL = rf"st\.async\S* {ADDRESS}, "

MAIL = [
    dropped("mail", r"st\.async", deadlock(".* and 4 bytes pending")),
    dropped("arrival_for_mail", r"mbarrier\.arrive\.expect_tx\.shared::cluster", STUCK_ON_MBARRIER),
    changed("mail_lacks_overflow", _MAIL, f"and.b32 {2**31 - 1}", *OUT_OF_STEP),
    changed("mail_lacks_ticket", _MAIL, f"and.b32 {2**31}", *OUT_OF_STEP, required_reasons=0),
    replaced(
        "mail_awaited_in_cta",
        r"(mbarrier\.try_wait\.parity)\.acquire\.cluster",
        r"\1",
        r"^\[cluster-scope\]",
    ),
]

PACKED = [
    reads_zero("sequence_reads_zero", GLOBAL_LOAD, CHANGED_BITS, *OUT_OF_STEP),
    replaced("no_sequence_found", BALLOT, r"mov.b32 \1, 0;", CHANGED_BITS),
    replaced(
        "no_wrap",
        r"(cp\.async\.bulk\.tensor\.5d[^;{]*\{(?:%\w+, ){4})%\w+\}",
        r"\g<1>0}",
        OUT_OF_BOUNDS,
    ),
]

# Mask entries are loaded by the same instruction, but in runs.
_TILE_GROUP = r"ld\.global\.v4\.u32\s+\{(%\w+), (%\w+), (%\w+), %\w+\}, \[%\w+\];(?!\s*ld\.global)"


def misread_group(name, field, value, **options):
    replacement = rf"\g<0> mov.b32 \{field}, {value};"
    return replaced(name, _TILE_GROUP, replacement, *OUT_OF_STEP, **options)


TILE_WALK = [
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    misread_group("group_keeps_nothing", 1, 0),
    misread_group("group_is_the_first", 3, -1, redundant_lines=math.inf),  # some groups are
    replaced(
        "group_alters_nothing",
        _TILE_GROUP,
        r"\g<0> mov.b32 \2, 0;",
        CHANGED_BITS,
        *OUT_OF_STEP,  # with the warp that buffers the mixed tiles' entries
        required_reasons=0,
        redundant_lines=math.inf,  # the other warps need no tile's kind
    ),
]

# On Hopper, K's loader walks for the consumers, and leaves them a note before it loads each tile.
_LOAD_FOLLOWS = rf"(?=(?:.*\n){{1,40}}.*{EXPECT_TX})"
_NOTE = rf"st\.shared\.u32\s+{ADDRESS}, {_LOAD_FOLLOWS}"

NOTED_WALK = [
    *TILE_WALK,
    dropped("note", _NOTE, UNWRITTEN),
    changed("note_lacks_kind", _NOTE, "and.b32 -4", *OUT_OF_STEP),
    changed("note_lacks_next", _NOTE, "and.b32 -5", *OUT_OF_STEP, required_reasons=0),
]

# Each warpgroup skips the other's private tiles, and their loader frees them in its place.
GATHERING = [
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    replace(
        no_mbarrier_wait(redundant_lines=math.inf), reasons=(RACE, UNWRITTEN, PHASE, UNOBSERVED)
    ),
    # Nobody waits for the slot of a worker's last V.
    *allowing(only(BLACKWELL, "no_arrive", "too_many_bytes"), no_arrive=1),
    reads_zero("list_reads_zero", GLOBAL_LOAD, CHANGED_BITS, *OUT_OF_STEP),
    dropped("store_of_output", r"st\.v2\.u32", CHANGED_BITS, sample=4),
]

MASK_ENTRIES = [
    reads_zero("mask_reads_zero", rf"(?!{_TILE_GROUP}){GLOBAL_LOAD}", CHANGED_BITS, sample=4),
]

# The loader fills a slot by TMA or by its own stores, and each warp of a group reads and frees it.
ENTRY_RING = [
    replace(no_mbarrier_wait(), reasons=(RACE, UNWRITTEN, PHASE, UNOBSERVED)),
    *only(BLACKWELL, "wrong_parity", "no_arrive", "too_many_bytes"),
    changed("too_few_bytes", EXPECT_TX, "shr.u32 1", deadlock(r".* and -\d+ bytes pending")),
    replaced(
        "arrive_twice", r"mbarrier\.arrive\.shared" + REST, r"\g<0> \g<0>", PHASE, UNOBSERVED, RACE
    ),
    dropped("proxy_fence", r"fence\.proxy\.async", r"^\[proxy-fence-after-read\]"),
    partly_dropped("warp_sync", r"bar\.warp\.sync", RACE),
    dropped("store_of_row", r"st\.shared", UNWRITTEN),
    reads_zero("entries_read_zero", r"ld\.shared" + REST, CHANGED_BITS, sample=6),
]

# Blackwell adds the entries as it loads the scores, and for some masks stores them back.
ENTRIES_IN_TMEM = with_second_try(only(BLACKWELL, "no_mbarrier_wait", "no_wait_ld", "no_wait_st"))

# The stages share Q instead of K and V, and are joined at the end.
SPARSE = [
    *only(BLACKWELL, "no_mbarrier_wait", "no_arrive", "no_commit"),
    # Whoever waits for one of these also waits for a later one, which covers it.
    *allowing(
        only(BLACKWELL, "arrive_in_place_of_commit", "no_wait_ld"),
        arrive_in_place_of_commit=4,
        no_wait_ld=2,
    ),
    # One of these reads a factor, and rescales O while a second try does.
    reads_zero(
        "total_reads_zero", r"ld\.shared\.f32" + REST, CHANGED_BITS, race("TMEM load", "TMEM store")
    ),
]
