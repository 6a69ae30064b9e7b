"""Faults in the barriers, fences and tensor memory of each family, and of pairs."""

import math

from tests.interpreted.faults.edits import (
    ADDRESS,
    CLUSTER_SYNC,
    EXPECT_TX,
    MMA_INSTRUCTION,
    REST,
    WAIT,
    allowing,
    changed,
    dropped,
    no_last_cluster_sync,
    no_mbarrier_wait,
    only,
    partly_dropped,
    replaced,
)
from tests.interpreted.faults.reasons import (
    EXIT,
    MBARRIER,
    PEER_LAUNCH,
    PHASE,
    RACE,
    SAME_VALUE,
    STUCK_ON_MBARRIER,
    STUCK_ON_REGISTERS,
    TMEM,
    UNWAITED_WGMMA,
    UNWRITTEN,
    deadlock,
    race,
)
from tests.interpreted.mutation import CHANGED_BITS

NO_WAIT_FOR_PREVIOUS_KERNEL = dropped(
    "wait_for_previous_kernel", r"griddepcontrol\.wait", r"^\[grid-dependency\]"
)

_IN_BOTH = [
    replaced(
        "wrong_parity",
        WAIT,
        r"{ .reg .b32 wrong; xor.b32 wrong, \g<parity>, 1; "
        r"AGAIN: \g<wait>, wrong; @!\g<done> bra AGAIN; }",
        STUCK_ON_MBARRIER,
        RACE,
        UNWRITTEN,
        PHASE,
    ),
    dropped("arrive", r"mbarrier\.arrive\.shared", STUCK_ON_MBARRIER),
    replaced(
        "arrive_twice",
        r"mbarrier\.arrive\.shared" + REST,
        r"\g<0> \g<0>",
        PHASE,
        race("TMA write", "(MMA read|load)"),
        race("atomic access", "load"),  # the scheduler asks for an overflow too soon
    ),
    dropped("init", r"mbarrier\.init", r"^\[mbarrier\].* no initialised mbarrier"),
    changed("count_too_high", rf"mbarrier\.init\S* {ADDRESS}, ", "add.s32 1", STUCK_ON_MBARRIER),
    changed("too_many_bytes", EXPECT_TX, "add.s32 16", deadlock(".* and 16 bytes pending")),
    changed(
        "too_few_bytes",
        EXPECT_TX,
        "shr.u32 1",
        PHASE + ".* copy's completion",
        UNWRITTEN,
        RACE,
        deadlock(r".* and -\d+ bytes pending"),
    ),
    replaced(
        "every_lane_elected",
        r"elect\.sync _\|(\w+), \w+;",
        r"setp.eq.u32 \1, 0, 0;",
        PHASE + ".* this arrival",
        r"^\[mbarrier\].* arrivals on",
        race("TMA write", "TMA write"),
        race("MMA write", "MMA write"),
        SAME_VALUE,
        redundant_lines=math.inf,  # any lane may wait for stores
    ),
    dropped("init_fence", r"fence\.mbarrier_init", r"^\[mbarrier-init-fence\]"),
    dropped(
        "proxy_fence",
        r"fence\.proxy\.async",
        r"^\[proxy-fence\].* TMA read .* after the store",
        r"^\[proxy-fence-after-read\].* TMA write .* after the load",
    ),
    dropped("wait_for_staging", r"cp\.async\.bulk\.wait_group\.read", race("store", "TMA read")),
    dropped("bulk_commit", r"cp\.async\.bulk\.commit_group", race("store", "TMA read")),
    dropped(
        "wait_for_stores", r"cp\.async\.bulk\.wait_group ", race("TMA write", "TMA write"), EXIT
    ),
    NO_WAIT_FOR_PREVIOUS_KERNEL,
    partly_dropped("warp_sync", r"bar\.warp\.sync", race("TMA read", "store"), RACE),
    dropped("register_release", r"setmaxnreg\.dec", STUCK_ON_REGISTERS),
    replaced("too_many_registers", r"(setmaxnreg\.inc\S*) \d+;", r"\1 256;", STUCK_ON_REGISTERS),
    changed(
        "misaligned_tma_target",
        r"cp\.async\.bulk\.tensor\.\dd\.shared\S* \[",
        "add.s32 16",
        r"^\[misaligned\]",
    ),
]

HOPPER = [
    *_IN_BOTH,
    no_mbarrier_wait(redundant_lines=3),  # these repeat a wait for V, only to steer ptxas
    replaced(
        "test_wait_always_passes",
        r"mbarrier\.test_wait\S* (\w+)," + REST,
        r"setp.eq.u32 \1, 0, 0;",
        race("MMA read", "TMA write"),
        UNWRITTEN,
    ),
    # The last one only takes back the baton.
    dropped("bar_sync", r"bar\.sync", r"^\[named-barrier\].* round of barrier", redundant_lines=1),
    dropped("bar_arrive", r"bar\.arrive", deadlock(r"barrier \d+ ")),
    dropped(
        "cluster_sync",
        CLUSTER_SYNC,
        race("mbarrier operation", "mbarrier init"),
        RACE,
        UNWRITTEN,
        redundant_lines=5,  # each role's last: a warp that exits counts as arrived
    ),
    dropped("wgmma_wait", r"wgmma\.wait_group", UNWAITED_WGMMA),
    replaced("wgmma_wait_too_lax", r"(wgmma\.wait_group\S*) 1;", r"\1 2;", UNWAITED_WGMMA),
    dropped("wgmma_commit", r"wgmma\.commit_group", UNWAITED_WGMMA),
    partly_dropped("wgmma_fence", r"wgmma\.fence", r"^\[wgmma-fence\]"),
]

# Single CTAs never use the barriers of the pair's mail.
_UNUSED_BARRIERS = 4

BLACKWELL = [
    *allowing(_IN_BOTH, no_init=_UNUSED_BARRIERS, count_too_high=_UNUSED_BARRIERS),
    no_mbarrier_wait(redundant_lines=2),  # the loaders' last, since here commits arrive in order
    dropped("bar_sync", r"bar\.sync", deadlock("barrier 0"), RACE, UNWRITTEN),
    dropped("commit", r"tcgen05\.commit", STUCK_ON_MBARRIER),
    replaced(
        "arrive_in_place_of_commit",
        rf"tcgen05\.commit\S* ({ADDRESS}){REST}",
        r"mbarrier.arrive.shared::cta.b64 _, \1;",
        race("TMA write", "MMA read"),
        race("TMEM load", "MMA write"),
    ),
    dropped(
        "wait_ld",
        r"tcgen05\.wait::ld",
        race("MMA write", "TMEM load"),
        race("TMEM store", "TMEM load"),
        race("deallocation", "TMEM load"),
    ),
    dropped(
        "wait_st",
        r"tcgen05\.wait::st",
        race("MMA read", "TMEM store"),
        race("MMA write", "TMEM store"),
        race("TMEM load", "TMEM store"),
    ),
    partly_dropped("fence_before", r"tcgen05\.fence::before", r"^\[tcgen05-fence\].*::before"),
    partly_dropped("fence_after", r"tcgen05\.fence::after", r"^\[tcgen05-fence\].*::after"),
    dropped("dealloc", r"tcgen05\.dealloc", r"^\[tmem\].* still allocated"),
    replaced(
        "allocation_too_small",
        r"(tcgen05\.alloc.*), 512;",
        r"\1, 256;",
        r"^\[tmem\].* is not allocated",
    ),
    changed(
        "other_warps_tmem_lanes",
        r"tcgen05\.ld\S* \{.*\}, \[",
        f"xor.b32 {32 << 16}",
        r"^\[tmem\].* this warp owns",
    ),
    changed(
        "other_stages_tmem_column",
        r"tcgen05\.st\S* \[",
        "xor.b32 128",
        race("MMA write", "TMEM store"),
        race("TMEM store", r"(MMA|TMEM) \w+"),
    ),
    replaced(
        "first_mma_accumulates",
        r"tcgen05\.mma[^;]*, (\w+);",
        r"setp.eq.u32 \1, 0, 0; \g<0>",
        UNWRITTEN + ".* MMA write .*needs TMEM",
        CHANGED_BITS,  # the first item's scores are still there when the second's are added
        required_reasons=2,
        redundant_lines=math.inf,  # the later ones do accumulate
    ),
    changed(
        "hopper_descriptor",
        rf"tcgen05\.mma\S* {ADDRESS}, {ADDRESS}, ",
        f"xor.b64 {1 << 46}",
        r"^\[descriptor\].* bits 46 to 48",
    ),
]


def with_second_try(faults):
    """Its rescale awaits the stores of O, which the wait for its P would cover too."""
    return allowing(faults, no_wait_st=1)


_COMMIT_RANKS = rf"tcgen05\.commit\S* {ADDRESS}, "
_MAPA = r"mapa\.shared::cluster\.u32 (%\w+), (%\w+), "


def in_first_cta_alone(name, opcode, *reasons):
    guard = ".reg .pred first; .reg .b32 rank; mov.u32 rank, %ctaid.x; and.b32 rank, rank, 1;"
    replacement = rf"{{ {guard} setp.eq.u32 first, rank, 0; @first \g<0> }}"
    return replaced(f"{name}_in_first_cta_alone", opcode + REST, replacement, *reasons)


# What a pair that shares each MMA adds, or does in another way.
PAIR_PROTOCOL = [
    *only(_IN_BOTH, "no_init", "count_too_high", "no_init_fence", "wrong_parity"),
    *only(_IN_BOTH, "too_many_bytes", "too_few_bytes"),
    *with_second_try(only(BLACKWELL, "no_mbarrier_wait", "no_commit", "no_wait_ld", "no_wait_st")),
    *only(BLACKWELL, "no_fence_before", "no_fence_after", "no_dealloc", "allocation_too_small"),
    changed("commit_misses_second_cta", _COMMIT_RANKS, "and.b16 1", STUCK_ON_MBARRIER),
    changed("commit_misses_first_cta", _COMMIT_RANKS, "and.b16 2", STUCK_ON_MBARRIER),
    dropped("remote_arrive", r"mbarrier\.arrive\.shared::cluster", STUCK_ON_MBARRIER),
    replaced(
        "remote_arrive_twice",
        r"mbarrier\.arrive\.shared::cluster" + REST,
        r"\g<0> \g<0>",
        PHASE,
        RACE,
    ),
    replaced("own_barrier", _MAPA + REST, r"mov.b32 \1, \2;", STUCK_ON_MBARRIER, MBARRIER),
    changed("other_ctas_barrier", _MAPA, "xor.b32 1", STUCK_ON_MBARRIER, MBARRIER),
    replaced(
        "count_for_one_cta",
        r"mov\.b32\s+(%\w+), (8|16);(?=\s*// begin inline asm\s*mbarrier\.init\S* \S+, \1;)",
        lambda match: f"mov.b32 {match[1]}, {int(match[2]) // 2};",
        PHASE,
        RACE,
    ),
    replaced(
        "both_ctas_are_first",
        r"mov\.u32\s+(%\w+), %ctaid\.x;",
        r"\g<0> and.b32 \1, \1, -2;",
        MBARRIER,
    ),
    dropped(
        "cluster_sync",
        CLUSTER_SYNC,
        PEER_LAUNCH,
        RACE,
        UNWRITTEN,
        redundant_lines=5,  # the last of each role that frees nothing: its exit counts as arrival
    ),
    no_last_cluster_sync(race("deallocation", r"\w+ \w+")),
    replaced(
        "cta_sync",
        CLUSTER_SYNC + REST,
        "bar.sync 0;",
        PEER_LAUNCH,
        deadlock("barrier 0"),
        redundant_lines=1,  # after the allocation, if that covers both CTAs when it returns
    ),
    in_first_cta_alone("allocation", r"tcgen05\.alloc", deadlock("the cluster barrier")),
    in_first_cta_alone("release", r"tcgen05\.dealloc", TMEM + ".* still allocated"),
    replaced("load_for_one_cta", r"(cp\.async\.bulk\S*)\.cta_group::2", r"\1", MBARRIER),
    changed(
        "mma_has_128_rows",
        MMA_INSTRUCTION,
        f"xor.b32 {0b11000 << 24}",
        r"^\[descriptor\]",
        sample=8,
    ),
]

# A single CTA meets at another barrier, and frees a slot of the ring with no peer to tell.
SINGLE = [
    *only(HOPPER, "no_mbarrier_wait", "no_arrive", "too_few_bytes"),
    *only(BLACKWELL, "count_too_high"),
    dropped(
        "bar_sync",
        r"bar\.sync",
        r"^\[named-barrier\]",
        deadlock("barrier 0"),
        RACE,
        UNWRITTEN,
        MBARRIER,
        redundant_lines=1,  # the baton's last
    ),
]

PACED = [
    dropped(
        "bar_arrive", r"bar\.arrive", r"^\[named-barrier\]", deadlock("barrier"), required_reasons=0
    )
]
