"""Single instructions against the ISA's definitions and against PyTorch."""

import math
import struct

import pytest
import torch

from tests.ptx_interpreter import Kernel, Memory
from tests.ptx_interpreter.snippets import rule_broken_by, run

NAN = 0x7FFFFFFF
OWN_HALF = "and.b32 %r1, thread, 16; shl.b32 %r1, 0xFFFF, %r1"  # of the warp, as a member mask

_MAP = """
.entry map(.param .u64 input, .param .u64 output) {
  .reg .b32 %r<2>;
  .reg .b16 %h<1>;
  .reg .b64 %d<3>;
  mad.lo.u32 %r0, %ctaid.x, 1024, %tid.x;
  ld.param.u64 %d0, [input];
  ld.param.u64 %d1, [output];
  mad.wide.u32 %d0, %r0, 4, %d0;
  mad.wide.u32 %d1, %r0, 4, %d1;
  ld.global.b32 %r0, [%d0];
  BODY
  st.global.b32 [%d1], %r1;
}
"""


def bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def literal(value):
    return f"0f{bits(value):08X}"


def results(code):
    """What each lane of a warp leaves in %r0."""
    tensors = run(f"{code}; st.global.b32 [own_out], %r0;", threads=32)
    return [word % 2**32 for word in tensors.out.tolist()]


def elementwise(code, values):
    """Maps %r0 to %r1 over a float32 tensor."""
    out = torch.empty_like(values)
    pointers = [struct.pack("Q", tensor.data_ptr()) for tensor in (values, out)]
    kernel = Kernel(_MAP.replace("BODY", code))
    kernel.launch(Memory([values], [out]), pointers, grid=len(values) // 1024, block=1024)
    return out


def high(operation):
    return f"{operation}; mov.b64 {{%r1, %r0}}, %d0"


def fp8(operation):
    return f"{operation}; cvt.u32.u16 %r0, %h0"


def halves(opcode, *pairs):
    moves = "".join(f"mov.b32 %r{i}, {pair}; " for i, pair in enumerate(pairs))
    return f"{moves}{opcode} %r0, " + ", ".join(f"%r{i}" for i in range(len(pairs)))


def packed(operation):
    """The two halves of a 64-bit result, the high one subtracted from the low one."""
    return f"""
        mov.b64 %d0, {{{literal(1.5)}, {literal(-2.0)}}};
        mov.b64 %d1, {{{literal(2.0**23)}, {literal(8.0)}}};
        {operation};
        mov.b64 {{%r1, %r2}}, %d2;
        sub.f32 %r0, %r1, %r2"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mul.hi.u32 %r0, 0x80000000, 6", 3),
        ("mul.hi.s32 %r0, -2, 6", 0xFFFFFFFF),
        ("mul.wide.s32 %d0, -2, 0x40000000; shr.u64 %d0, %d0, 31; cvt.u32.u64 %r0, %d0", 2**32 - 1),
        ("div.s32 %r0, -7, 2", 2**32 - 3),
        ("rem.s32 %r0, -7, 2", 2**32 - 1),
        ("div.u32 %r0, -7, 2", 2**31 - 4),
        ("rem.u32 %r0, -7, 10", (2**32 - 7) % 10),
        (high("div.u64 %d0, -1, 3"), 0x55555555),
        (high("div.s64 %d0, -0x700000000, 2"), 2**32 - 4),
        (high("rem.u64 %d0, -1, 0x700000000"), (2**64 - 1) % (7 << 32) >> 32),
        (high("rem.s64 %d0, -0x900000000, 0x700000000"), 2**32 - 2),
        (high("mul.hi.u64 %d0, -1, 0x500000001"), 5),
        (high("mul.hi.s64 %d0, -1, 0x500000001"), 0xFFFFFFFF),
        (high("mad.wide.u32 %d0, -1, 4, 0x100000004"), 5),
        (high("mad.wide.s32 %d0, -1, 4, 0x100000003"), 0),
        ("dp4a.u32.u32 %r0, 0xFF030201, 0x02FF0101, 10", 10 + 1 + 2 + 3 * 255 + 255 * 2),
        ("dp4a.s32.u32 %r0, 0xFF030201, 0x02FF0101, 10", 10 + 1 + 2 + 3 * 255 - 2),
        ("dp4a.s32.s32 %r0, 0xFF030201, 0x02FF0101, 0", 2**32 + 1 + 2 - 3 - 2),
        ("min.s32 %r0, -1, 1", 2**32 - 1),
        ("min.u32 %r0, -1, 1", 1),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, 0x80000000, 40", 0xFFFFFFFF),
        ("shf.r.wrap.b32 %r0, 0x10, 0x1, 36", 0x10000001),
        ("bfe.s32 %r0, 0x0A0, 4, 4", 0xFFFFFFFA),
        ("bfe.u32 %r0, 0xA0000000, 28, 8", 0xA),
        ("bfe.s32 %r0, 0xA0000000, 28, 8", 0xFFFFFFFA),
        ("bfi.b32 %r0, 0xFF, 0, 4, 4", 0xF0),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8714", 0xFF771144),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xCA", 0xCA),
        ("popc.b32 %r0, 0xF0F", 8),
        ("clz.b32 %r0, 0x10000", 15),
        ("popc.b64 %r0, -2", 63),
        ("clz.b32 %r0, 0", 32),
        ("clz.b64 %r0, 1", 63),
        ("bfind.s32 %r0, -5", 2),
        ("bfind.u64 %r0, 0x500000000", 34),
        ("bfind.u32 %r0, 0", 0xFFFFFFFF),
        ("bfind.shiftamt.u32 %r0, 2", 30),
        ("brev.b32 %r0, 6", 0x60000000),
        ("mov.b16 %h0, 0x80; cvt.s32.s8 %r0, %h0", 0xFFFFFF80),
        (f"cvt.rzi.s32.f32 %r0, {literal(-1e20)}", 0x80000000),
        (f"cvt.rni.f32.f32 %r0, {literal(2.5)}", bits(2.0)),
        (f"cvt.rn.bf16x2.f32 %r0, {literal(1.0)}, {literal(-2.0)}", 0x3F80C000),
        (f"cvt.rn.f16x2.f32 %r0, {literal(1e5)}, {literal(1.0)}", 0x7C003C00),
        (f"cvt.rn.satfinite.f16x2.f32 %r0, {literal(1e5)}, {literal(-math.inf)}", 0x7BFFFBFF),
        (f"cvt.rn.satfinite.f16x2.f32 %r0, 0f7FC00000, {literal(1.0)}", 0x7FFF3C00),
        (f"cvt.rn.satfinite.bf16x2.f32 %r0, 0f7F7FFFFF, {literal(-math.inf)}", 0x7F7FFF7F),
        (f"cvt.rn.satfinite.bf16x2.f32 %r0, {literal(1.0)}, 0f7FC00000", 0x3F807FFF),
        ("cvt.pack.sat.u8.s32.b32 %r0, 300, -5, 0xABCD1234", 0x1234FF00),
        ("cvt.pack.sat.s8.s32.b32 %r0, -300, 200, 1", 0x0001807F),
        (f"cvt.rni.s32.f32 %r0, {literal(-2.5)}", 2**32 - 2),
        (f"cvt.rni.s32.f32 %r0, {literal(2.0**31)}", 0x7FFFFFFF),
        ("cvt.rni.s32.f32 %r0, 0f7FC00000", 0),
        (f"cvt.rni.sat.s8.f32 %r0, {literal(-200.0)}", 0xFFFFFF80),
        (f"cvt.rni.s8.f32 %h0, {literal(-3.5)}; mov.b32 %r0, {{%h0, %h0}}", 0xFFFCFFFC),
        (f"cvt.rni.sat.u8.f32 %r0, {literal(255.5)}", 255),
        (f"cvt.rni.u8.f32 %r0, {literal(-7.0)}", 0),
        ("cvt.rn.f32.s32 %r0, -16777219", bits(-16777220.0)),
        (fp8(f"cvt.rn.satfinite.e4m3x2.f32 %h0, {literal(-math.inf)}, 0f7FC00000"), 0xFE7F),
        (fp8("mov.b32 %r1, 0x3C007C00; cvt.rn.satfinite.e5m2x2.f16x2 %h0, %r1"), 0x3C7B),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0xB87F", 0xBC007FFF),
        (halves("add.f16x2", 0x3C00C000, 0x40003C00), 0x4200BC00),
        (halves("mul.rn.bf16x2", 0x40004040, 0xC0004000), 0xC08040C0),
        # The products are ties, which an addend far below a float's last bit decides.
        (halves("fma.rn.bf16x2", 0x3F883F88, 0x3F883F98, 0x00018001), 0x3F913FA1),
        (halves("fma.rn.f16x2", 0x50205020, 0x50105030, 0x00018001), 0x64316451),
        (halves("max.f16x2", 0x7E003C00, 0xC0004000), 0xC0004000),
        (halves("max.NaN.bf16x2", 0x7FC03F80, 0xC0000000), 0x7FFF3F80),
        (halves("max.xorsign.abs.bf16x2", 0xC000C000, 0x3F80C040), 0xC0004040),
        (halves("ex2.approx.ftz.bf16x2", 0xC2FE4000), 0x00004080),
        (f"max.abs.f32 %r0, {literal(1.0)}, {literal(2.0)}, {literal(-3.0)}", bits(3.0)),
        (f"fma.rm.f32 %r0, {literal(-0.25)}, {literal(1.0)}, 0f4B400000", 0x4B3FFFFF),
        (f"fma.rz.f32 %r0, {literal(0.75)}, {literal(1.0)}, 0fCB400000", 0xCB3FFFFF),
        ("testp.infinite.f32 %p0, 0fFF800000; selp.u32 %r0, 1, 0, %p0", 1),
        ("testp.finite.f32 %p0, 0f7FC00000; selp.u32 %r0, 1, 0, %p0", 0),
        ("setp.equ.f32 %p0, 0f7FC00000, 0f7F800000; selp.u32 %r0, 1, 0, %p0", 1),
        (f"max.f32 %r0, 0f7FC00000, {literal(-3.0)}", bits(-3.0)),
        (f"max.NaN.f32 %r0, 0f7FC00000, {literal(-3.0)}", NAN),
        (f"max.f32 %r0, {literal(-0.0)}, {literal(0.0)}", 0),
        (f"max.f32 %r0, {literal(1.0)}, 0f7FC00000, {literal(2.0)}", bits(2.0)),
        (f"min.NaN.xorsign.abs.f32 %r0, {literal(-5.0)}, {literal(3.0)}", bits(-3.0)),
        (f"min.NaN.xorsign.abs.f32 %r0, 0fFFC00000, {literal(3.0)}", NAN),
        (f"sub.f32 %r0, {literal(math.inf)}, {literal(math.inf)}", NAN),
        (f"mul.f32 %r0, 0f00000001, {literal(2.0)}", 2),
        (f"mul.ftz.f32 %r0, 0f00000001, {literal(2.0)}", 0),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", bits(2.0**-46)),
        (f"ex2.approx.ftz.f32 %r0, {literal(-127.0)}", 0),
        (f"ex2.approx.ftz.f32 %r0, {literal(128.0)}", bits(math.inf)),
        (f"lg2.approx.f32 %r0, {literal(0.0)}", bits(-math.inf)),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 0),
        (packed("add.rn.f32x2 %d2, %d0, %d1"), bits(2.0**23 + 2 - 6)),
        (packed("add.rm.f32x2 %d2, %d0, %d1"), bits(2.0**23 + 1 - 6)),
        (packed("fma.rn.f32x2 %d2, %d0, %d0, %d0"), bits(3.75 - 2)),
    ],
)
def test_scalars(code, expected):
    assert results(code) == [expected] * 32


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, thread, 2, 31, -1", lambda lane: lane ^ 2),
        ("shfl.sync.idx.b32 %r0, thread, 1, 0x1C1F, -1", lambda lane: lane // 4 * 4 + 1),
        ("shfl.sync.up.b32 %r0, thread, 3, 0, -1", lambda lane: lane - 3 * (lane >= 3)),
        ("shfl.sync.down.b32 %r0, thread, 3, 31, -1", lambda lane: lane + 3 * (lane < 29)),
        ("vote.sync.ballot.b32 %r0, !first, -1", lambda lane: 0xFFFFFFFE),
        ("vote.sync.any.pred %p0, first, -1; selp.u32 %r0, 1, 0, %p0", lambda lane: 1),
        ("vote.sync.all.pred %p0, first, -1; selp.u32 %r0, 1, 0, %p0", lambda lane: 0),
        ("redux.sync.add.u32 %r0, thread, -1", lambda lane: sum(range(32))),
        ("sub.u32 %r1, thread, 5; redux.sync.min.s32 %r0, %r1, -1", lambda lane: 2**32 - 5),
        ("sub.u32 %r1, thread, 5; redux.sync.min.u32 %r0, %r1, -1", lambda lane: 0),
        ("sub.u32 %r1, thread, 5; redux.sync.max.s32 %r0, %r1, -1", lambda lane: 26),
        ("sub.u32 %r1, thread, 5; redux.sync.max.u32 %r0, %r1, -1", lambda lane: 2**32 - 1),
        (f"{OWN_HALF}; redux.sync.or.b32 %r0, thread, %r1", lambda lane: lane | 15),
        (
            "rem.u32 %r0, thread, 4; match.any.sync.b32 %r0, %r0, -1",
            lambda lane: 0x11111111 << lane % 4,
        ),
        (f"{OWN_HALF}; match.any.sync.b64 %r0, out, %r1", lambda lane: 0xFFFF << (lane & 16)),
        ("shfl.sync.up.b32 %r0, thread, 1, 0x1800, -1", lambda lane: lane - (lane % 8 > 0)),
        (
            "shfl.sync.down.b32 %r1|%p0, thread, 2, 0x181F, -1; selp.u32 %r0, %r1, 99, %p0",
            lambda lane: lane + 2 if lane % 8 < 6 else 99,
        ),
        ("mov.u32 %r0, %lanemask_lt", lambda lane: 2**lane - 1),
        ("mov.u32 %r0, %lanemask_le", lambda lane: 2 * 2**lane - 1),
        ("mov.u32 %r0, %lanemask_eq", lambda lane: 2**lane),
        ("mov.u32 %r0, %lanemask_ge", lambda lane: 2**32 - 2**lane),
        ("mov.u32 %r0, %lanemask_gt", lambda lane: 2**32 - 2 * 2**lane),
        (
            "mad.lo.u32 %r0, thread, 0x20002, 0x10000;"  # each element is its own number
            "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0",
            lambda lane: (16 * (lane % 4) + lane // 4) * 0x10001 + 0x80000,
        ),
        ("bar.red.popc.u32 %r0, 0, !first", lambda lane: 31),
    ],
)
def test_across_lanes(code, expected):
    assert results(code) == [expected(lane) for lane in range(32)]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_rounding_to_16_bits(name, dtype):
    """Every exponent, with ties and their neighbours in both types."""
    generator = torch.Generator().manual_seed(0)
    high = torch.randint(-(2**19), 2**19, (2**15,), generator=generator, dtype=torch.int32)
    high[::2] &= ~7
    values = (high * 2**12 + torch.arange(2**15, dtype=torch.int32) % 3 - 1).view(torch.float32)
    actual = elementwise(f"cvt.rn.{name}.f32 %h0, %r0; cvt.f32.{name} %r1, %h0;", values)
    torch.testing.assert_close(actual, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_rounding_to_8_bits(name, dtype):
    """Every exponent, with ties and their neighbours."""
    steps = torch.arange(3 * 2**14, dtype=torch.int32)
    values = (steps // 3 * 2**18 + steps % 3 - 1).view(torch.float32)
    code = f"""
        cvt.rn.satfinite.{name}x2.f32 %h0, 0f00000000, %r0;
        cvt.rn.f16x2.{name}x2 %r1, %h0;
        cvt.f32.f16 %r1, %r1;"""
    largest = torch.finfo(dtype).max
    expected = values.clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(elementwise(code, values), expected, rtol=0, atol=0, equal_nan=True)


def test_exp2_is_within_the_two_ulps_that_the_isa_allows():
    values = torch.linspace(-126, 127.99, 2**14)
    actual = elementwise("ex2.approx.ftz.f32 %r1, %r0;", values)
    torch.testing.assert_close(actual.double(), values.double().exp2(), rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    "code",
    [
        "sin.approx.f32 %r0, %r1;",
        "add.cc.u32 %r0, %r1, %r2;",
        "add.u32 %r0, %r1, %r2, %r3;",
        "add.u32 %r0, %r1, %smid;",
        "add.u64 %d0, %d1, %r2;",
        "ld.acquire.gpu.global.u32 %r0, [out];",
        "tcgen05.shift.cta_group::1.down [%r0];",
        "bra nowhere;",
    ],
)
def test_what_is_not_modelled_is_an_error_even_if_it_never_runs(code):
    assert rule_broken_by(f"exit; {code}") == "unsupported"
