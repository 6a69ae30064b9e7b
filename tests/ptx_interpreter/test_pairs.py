"""tcgen05 and TMA with cta_group::2."""

import pytest
import torch

from tests.ptx_interpreter import SCHEDULES
from tests.ptx_interpreter.snippets import BOX_ROWS, check_claims, rule_broken_by, run

PAIR = {"cluster": 2, "threads": 128}
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
ALLOC = "@warp0 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [word], 64;"
DEALLOC = "@warp0 tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r8, 64;"
RELINQUISH = "@warp0 tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;"
MMA = "@%p1 tcgen05.mma.cta_group::2.kind::f16"
COMMIT = "@%p1 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"

# The base is in %r8, and the warp's own lanes at %r9. The even CTA's first thread has %p1,
# and no thread has %p3.
START = f"""
    @first mbarrier.init.shared.b64 [bar], 1;
    @first mbarrier.init.shared.b64 [bar+8], 1;
    fence.mbarrier_init.release.cluster;
    {SYNC}
    {ALLOC}
    bar.sync 0;
    ld.shared.u32 %r8, [word];
    mad.lo.u32 %r9, warp, 0x200000, %r8;
    and.pred %p1, first, rank0;
    setp.ne.u32 %p3, rank, rank;
    mov.b16 %h0, 3;
"""
END = f"{BEFORE} {SYNC} {AFTER} {DEALLOC}"

# Each CTA fills 128 rows with one bf16 value, in %r1 twice: 1 in the even CTA and 4 in the odd.
# Their descriptor is in %d0, and that of M = 256 and N = 32 in %r10.
FILL = """
    mad.lo.u32 %r0, thread, 32, tiles;
    selp.u32 %r1, 0x3F803F80, 0x40804080, rank0;
    st.shared.v4.u32 [%r0], {%r1, %r1, %r1, %r1};
    st.shared.v4.u32 [%r0+16], {%r1, %r1, %r1, %r1};
    bfe.u32 %r2, tiles, 4, 14;
    cvt.u64.u32 %d0, %r2;
    or.b64 %d0, %d0, 0x401000080000;
    mov.u32 %r10, 0x10080490;
"""


def report(column):
    """Writes one column of D to `out`: the even CTA's first 64 rows, then the odd CTA's last."""
    return f"""
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r4}}, [%r9+{column}];
        tcgen05.wait::ld.sync.aligned;
        shr.u32 %r5, thread, 6;
        setp.eq.u32 %p2, %r5, rank;
        @%p2 st.global.u32 [own_out], %r4;
    """


def rows_of_each_cta(tensors):
    return [set(half.tolist()) for half in tensors.out.view(torch.float32).chunk(2)]


@pytest.mark.parametrize(("column", "b"), [(15, 1), (16, 4)])
def test_each_cta_has_its_rows_of_a_and_d_and_half_of_b(column, b):
    body = f"""{START}{FILL}
        fence.proxy.async;                 // fence -> @rank0 fence: proxy-fence
        {SYNC}                             // {SYNC} -> bar.sync 0;: race
        {MMA} [%r8], %d0, %d0, %r10, 0;    // %r10 -> 0x08080490: descriptor, 0; -> 1;: unwritten
        {COMMIT}.b64 [bar], %h0;           // %h0 -> 1: deadlock, %h0 -> 7: out-of-bounds
        WAIT [bar], 0;                     // needed: unwritten
        {AFTER}                            // tcgen05 -> @rank0 tcgen05: tcgen05-fence
        {report(column)}{END}"""
    assert rows_of_each_cta(check_claims(body, **PAIR)) == [{16 * 1 * b}, {16 * 4 * b}]


def test_a_from_the_tensor_memory_of_both():
    eight = "{" + ", ".join(["%r1"] * 8) + "}"
    body = f"""{START}{FILL}
        fence.proxy.async;
        {SYNC}
        tcgen05.st.sync.aligned.32x32b.x8.b32 [%r9+32], {eight};
        tcgen05.wait::st.sync.aligned;     // tcgen05 -> @rank0 tcgen05: race
        {BEFORE}                           // tcgen05 -> @rank0 tcgen05: tcgen05-fence
        {SYNC}
        {AFTER}
        {MMA} [%r8], [%r8+32], %d0, %r10, 0;
        {COMMIT}.b64 [bar], %h0;
        WAIT [bar], 0;
        {AFTER}
        {report(0)}{END}"""
    assert rows_of_each_cta(check_claims(body, **PAIR)) == [{16}, {64}]


def test_the_mma_reads_the_peers_shared_memory_until_its_commit():
    body = f"""{START}{FILL}
        fence.proxy.async;
        {SYNC}
        {MMA} [%r8], %d0, %d0, %r10, 0;
        {COMMIT}.b64 [bar], %h0;
        @%p3 st.shared.u32 [%r0], 0;       // %p3 -> !rank0: race
        WAIT [bar], 0;
        st.shared.u32 [%r0], 0;
        {END}"""
    check_claims(body, **PAIR)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_cta_must_see_a_commit_arrive_on_its_own_barrier_before_it_exits(schedule):
    body = f"{START} {COMMIT}.b64 [bar], %h0; @!rank0 bra end; WAIT [bar], 0; end: {END}"
    options = {"schedule": schedule, "waive": ["unobserved-commit"], **PAIR}
    assert rule_broken_by(body, **options) == "exit"
    run(body.replace("@!rank0 bra end;", ""), **options)


def test_both_ctas_must_be_done_before_either_deallocates():
    body = f"""{START}
        tcgen05.st.sync.aligned.32x32b.x1.b32 [%r9], {{thread}};
        tcgen05.wait::st.sync.aligned;
        {BEFORE}
        {SYNC}                             // {SYNC} -> bar.sync 0;: race
        {AFTER}
        {RELINQUISH}                       // @warp0 -> @!rank0 bra over; @warp0: deadlock
    over:
        {DEALLOC}                          // needed: tmem, ::2 -> ::1: tmem
    """
    check_claims(body, **PAIR)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_warps_of_a_pair_may_block_each_other(schedule):
    body = f"{START} @rank0 bra even; {DEALLOC} {SYNC} exit; even: {SYNC} {DEALLOC}"
    assert rule_broken_by(body, schedule=schedule, **PAIR) == "deadlock"


def test_an_allocation_by_a_pair():
    body = f"""
        {SYNC}                             // needed: peer-launch
        mov.u32 %r0, 64;                   // mov.u32 %r0, 64 -> selp.u32 %r0, 64, 32, rank0: tmem
        {ALLOC.replace("64", "%r0")}
        bar.sync 0;
        ld.shared.u32 %r8, [word];
        {END}"""
    check_claims(body, **PAIR)
    check_claims(body, cluster=4)
    assert rule_broken_by(body, cluster=1) == "launch"


def test_loads_of_both_ctas_credit_the_even_ones_barrier():
    body = f"""{START}
        mapa.shared::cluster.u32 %r0, bar, 0;
        mul.lo.u32 %r1, rank, {BOX_ROWS};
        @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [bar], 4096;   // 4096 -> 6144: deadlock
        @first {LOAD} [tiles], [source, {{0, %r1}}], [%r0];         // ::2 -> ::1: mbarrier
        @!rank0 bra loaded;
        WAIT [bar], 0;                                              // needed: race
    loaded:
        {SYNC}                                                      // needed: race
        @first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [target, {{0, %r1}}], [tiles];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;
        {END}"""
    tensors = check_claims(body, rows=2 * BOX_ROWS, **PAIR)
    assert torch.equal(tensors.target, tensors.source)


def test_a_multicast_load_credits_one_barrier_in_each_pair():
    body = f"""{START}
        and.b32 %r0, rank, 1;
        setp.eq.u32 %p0, %r0, 0;
        and.pred %p2, %p0, first;
        @%p2 mbarrier.arrive.expect_tx.shared.b64 _, [bar], 4096;
        mov.b16 %h1, 15;                                            // 15 -> 7: deadlock
        @%p1 {LOAD}.multicast::cluster [tiles], [source, {{0, 0}}], [bar], %h1;
        @!%p0 bra end;
        WAIT [bar], 0;
    end:
        {END}"""
    check_claims(body, cluster=4)
