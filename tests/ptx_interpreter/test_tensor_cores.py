"""The rules of wgmma, tcgen05 and tensor memory. test_calibration.py checks their layouts."""

import struct

import pytest

from tests.ptx_interpreter import Finding, Kernel
from tests.ptx_interpreter.snippets import check_claims, rule_broken_by, run

# 128 rows of 64 ones in bf16, and in %d0 their wgmma descriptor. Every product is 16.
ONES = """
    mad.lo.u32 %r0, thread, 128, tiles;
    mov.u32 %r1, 0x3F803F80;
    mov.u32 %r2, 0;
fill:
    add.u32 %r3, %r0, %r2;
    st.shared.v4.u32 [%r3], {%r1, %r1, %r1, %r1};
    add.u32 %r2, %r2, 16;
    setp.lt.u32 %p0, %r2, 128;
    @%p0 bra fill;
    bfe.u32 %r2, tiles, 4, 14;
    cvt.u64.u32 %d0, %r2;
    or.b64 %d0, %d0, 0x4000004000000000;
"""
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r4, %r5, %r6, %r7}"

# The base is in %r8, and the warp's own lanes at %r9. The elected lane of warp 0 has %p1.
ALLOCATE = """
    @first mbarrier.init.shared.b64 [bar], 1;
    fence.mbarrier_init.release.cluster;
    @warp0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [word], 64;
    fence.proxy.async;
    bar.sync 0;
    ld.shared.u32 %r8, [word];
    mad.lo.u32 %r9, warp, 0x200000, %r8;
    elect.sync _|%p1, -1;
    and.pred %p1, %p1, warp0;
    or.b64 %d0, %d0, 0x400000000000;
    mov.u32 %r10, 0x08040490;
"""
FREE = """
    tcgen05.fence::before_thread_sync;
    bar.sync 0;
    tcgen05.fence::after_thread_sync;
    @warp0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r8, 64;
"""
MMA = "@%p1 tcgen05.mma.cta_group::1.kind::f16"
COMMIT = "@%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bar];"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32"
STORE = "tcgen05.st.sync.aligned.32x32b.x8.b32"
EIGHT_ONES = "{" + ", ".join(["%r1"] * 8) + "}"


def as_floats(words):
    return {struct.unpack("f", struct.pack("i", word))[0] for word in words.tolist()}


def test_wgmma():
    tensors = check_claims(
        f"""{ONES}
        fence.proxy.async;                   // needed: proxy-fence
        bar.sync 0;                          // needed: race
        add.u64 %d1, %d0, 0;                 // 0; -> 0x400000000000;: descriptor
        wgmma.fence.sync.aligned;            // needed: wgmma-fence
        {WGMMA}, %d0, %d1, 0, 1, 1, 0, 0;    // wgmma -> @!warp1 wgmma: divergence
        {WGMMA}, {{%r1, %r1, %r1, %r1}}, %d1, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned;     // needed: wgmma-register
        add.u32 %r2, %r2, 1;                 // %r2 -> %r1: wgmma-register
        wgmma.wait_group.sync.aligned 0;     // needed: wgmma-register, 0 -> 1: wgmma-register
        st.global.u32 [own_out], %r7;
        """,
        threads=128,
    )
    assert as_floats(tensors.out) == {32.0}


def test_wgmma_reads_shared_memory_until_its_wait():
    check_claims(
        f"""{ONES}
        fence.proxy.async;
        bar.sync 0;
        wgmma.fence.sync.aligned;
        {WGMMA}, %d0, %d0, 0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;     // needed: race
        bar.sync 0;
        st.shared.u32 [%r0], 0;
        """,
        threads=128,
    )


def test_an_mma_and_the_load_of_its_result():
    tensors = check_claims(
        f"""{ONES}{ALLOCATE}
        {MMA} [%r8], %d0, %d0, %r10, 0;      // 0; -> 1;: unwritten, %r8 -> %r8+56: tmem
        {MMA} [%r8], %d0, %d0, %r10, 1;      // %r8 -> %r8+16: unwritten
        {COMMIT}                             // needed: deadlock, @%p1 -> @warp0: mbarrier-phase
        WAIT [bar], 0;                       // needed: unwritten
        tcgen05.fence::after_thread_sync;    // needed: tcgen05-fence
        {LOAD} {{%r4}}, [%r9+15];            // 15 -> 16: unwritten, %r9 -> %r8: tmem
        tcgen05.wait::ld.sync.aligned;       // needed: race
        st.global.u32 [own_out], %r4;
        {FREE}""",
        threads=128,
    )
    assert as_floats(tensors.out) == {32.0}


READ_RESULT = f"""
    {COMMIT}
    WAIT [bar], 0;
    tcgen05.fence::after_thread_sync;
    {LOAD} {{%r4}}, [%r9];
    tcgen05.wait::ld.sync.aligned;
    st.global.u32 [own_out], %r4;
    {FREE}"""


def test_a_from_tensor_memory():
    tensors = check_claims(
        f"""{ONES}{ALLOCATE}
        {STORE} [%r9+32], {EIGHT_ONES};      // tcgen05 -> @!first tcgen05: divergence
        tcgen05.wait::st.sync.aligned;       // needed: race
        tcgen05.fence::before_thread_sync;   // needed: tcgen05-fence
        bar.sync 0;                          // needed: race
        tcgen05.fence::after_thread_sync;    // needed: tcgen05-fence
        {MMA} [%r8], [%r8+32], %d0, %r10, 0;  // 32 -> 33: unwritten, [%r8] -> [%r8+24]: tmem
        {READ_RESULT}""",
        threads=128,
    )
    assert as_floats(tensors.out) == {16.0}


def two_mmas(second):
    return f"""{ONES}{ALLOCATE}
        {STORE} [%r9+32], {EIGHT_ONES};
        tcgen05.wait::st.sync.aligned;
        tcgen05.fence::before_thread_sync;
        bar.sync 0;
        tcgen05.fence::after_thread_sync;
        {MMA} [%r8], [%r8+32], %d0, %r10, 0;
        {MMA} {second}, %d0, %r10, 0;
        {COMMIT}
        WAIT [bar], 0;
        {FREE}"""


def test_issue_order_covers_only_the_overwriting_of_a():
    overwrites_a = two_mmas("[%r8+32], %d0")
    assert rule_broken_by(overwrites_a, threads=128) == "mma-order"
    run(overwrites_a, threads=128, waive=["mma-order"])
    for second in ("[%r8+48], [%r8]", "[%r8+8], %d0"):
        assert rule_broken_by(two_mmas(second), threads=128, waive=["mma-order"]) == "race"


@pytest.mark.parametrize(
    "change",
    [
        "xor.b32 %r10, %r10, 0x4;",  # sparse
        "xor.b32 %r10, %r10, 0x40;",  # reserved
        "xor.b32 %r10, %r10, 0x10;",  # an f16 accumulator
        "xor.b32 %r10, %r10, 0x400;",  # A and B differ in type
        "xor.b32 %r10, %r10, 0x20000;",  # N = 24
        "xor.b64 %d0, %d0, 0x400000000000;",  # Hopper's form
        "xor.b64 %d0, %d0, 0x2000000000000;",  # a base offset
        "add.u64 %d0, %d0, 8;",  # the second row of a swizzle pattern
    ],
)
def test_descriptor_bits(change):
    body = f"{ONES}{ALLOCATE} {change} {MMA} [%r8], %d0, %d0, %r10, 0;"
    assert rule_broken_by(body, threads=128) == "descriptor"


# D is s32 or f32, N is 16 and M is 128. The bytes of a bf16 one are 0x80 and 0x3F.
I8, F8 = 0x08040020, 0x08040010
A_CODE, B_CODE, SATURATE = 1 << 7, 1 << 10, 1 << 3


def eight_bit_mma(kind, descriptor, accumulates=0):
    opcode = MMA.replace("f16", kind)
    return f"{opcode} [%r8], %d0, %d0, {descriptor}, {accumulates};"


def float_bits(value):
    return struct.unpack("i", struct.pack("f", value))[0]


@pytest.mark.parametrize(
    ("kind", "descriptor", "expected"),
    [
        ("i8", I8 | A_CODE | B_CODE, 16 * (-64 * -64 + 63 * 63)),
        ("i8", I8 | B_CODE, 16 * (192 * -64 + 63 * 63)),
        ("f8f6f4", F8, float_bits(16 * (4 + 1.875 * 1.875))),
        ("f8f6f4", F8 | A_CODE, float_bits(16 * (4 + 1.75 * 1.875))),
    ],
)
def test_8_bit_types(kind, descriptor, expected):
    operands = ONES.replace("0x3F803F80", "0x3FC03FC0")
    body = f"{operands}{ALLOCATE}{eight_bit_mma(kind, descriptor)}{READ_RESULT}"
    assert set(run(body, threads=128).out.tolist()) == {expected}


@pytest.mark.parametrize("saturates", [False, True])
def test_an_integer_mma_wraps_or_saturates(saturates):
    body = f"""{ONES}{ALLOCATE}
        mov.u32 %r1, 0x7FFFFFFF;
        {STORE} [%r9], {EIGHT_ONES};
        {STORE} [%r9+8], {EIGHT_ONES};
        tcgen05.wait::st.sync.aligned;
        tcgen05.fence::before_thread_sync;
        bar.sync 0;
        tcgen05.fence::after_thread_sync;
        {eight_bit_mma("i8", I8 | SATURATE * saturates, accumulates=1)}
        {READ_RESULT}"""
    wrapped = -(2**31) - 1 + 16 * (128 * 128 + 63 * 63)
    assert set(run(body, threads=128).out.tolist()) == {2**31 - 1 if saturates else wrapped}


def test_mmas_of_different_depths_are_not_ordered():
    body = f"""{ONES}{ALLOCATE}
        {MMA} [%r8], %d0, %d0, %r10, 0;
        {eight_bit_mma("i8", I8, accumulates=1)}
        {READ_RESULT}"""
    assert rule_broken_by(body, threads=128, waive=["mma-order"]) == "mma-shape-order"
    out = run(body, threads=128, waive=["mma-shape-order"]).out
    assert set(out.tolist()) == {float_bits(16.0) + 16 * (128 * 128 + 63 * 63)}


@pytest.mark.parametrize(
    ("kind", "descriptor"),
    [
        ("i8", F8),
        ("i8", I8 | 1 << 13),  # a negated A
        ("f8f6f4", I8),
        ("f8f6f4", F8 | SATURATE),
        ("f8f6f4", F8 | 5 * B_CODE),  # a 4-bit type
    ],
)
def test_8_bit_descriptor_bits(kind, descriptor):
    body = f"{ONES}{ALLOCATE}{eight_bit_mma(kind, descriptor)}"
    assert rule_broken_by(body, threads=128) == "descriptor"


def test_sm_103a_has_no_integer_mma():
    entry = """
        .entry mma() {
          .reg .b32 %r0;
          tcgen05.mma.cta_group::1.kind::i8 [%r0], 0, 0, 0, 0;
        }"""
    Kernel(f".target sm_100a{entry}")
    with pytest.raises(Finding, match="sm_103a has no kind::i8"):
        Kernel(f".target sm_103a{entry}")


def test_the_allocator():
    allocate = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32"
    free = "tcgen05.dealloc.cta_group::1.sync.aligned.b32"
    relinquish = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
    check_claims(
        f"""
        {allocate} [word], 256;              // 256 -> 96: tmem, 256 -> 512: deadlock
        {allocate} [word+4], 128;            // 128 -> 512: tmem, 128 -> 16: tmem
        {relinquish}                         // ; -> ; {allocate} [word+8], 32;: tmem
        bar.warp.sync -1;
        ld.shared.v2.u32 {{%r0, %r1}}, [word];
        {free} %r0, 256;                     // needed: tmem, 256 -> 128: tmem
        {free} %r1, 128;                     // %r1 -> %r0: tmem
        """,
        threads=32,
    )


def test_a_commit_must_arrive_before_the_cta_exits():
    check_claims(
        f"""{ONES}{ALLOCATE}
        cvt.u64.u32 %d1, bar;
        cvta.shared.u64 %d1, %d1;            // needed: generic-address
        @%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%d1];
        WAIT [bar], 0;                       // needed: unobserved-commit
        {FREE}""",
        threads=128,
    )
