"""The forms and inputs on which the 8-bit wgmmas are tried, here and on a GPU."""

import torch

from .one_wgmma import DEPTH, ROWS, Wgmma

INTEGER_FORMS = [
    Wgmma("s32.s8.s8", 128),
    Wgmma("s32.u8.s8", 144, a_in_registers=True, swizzle_bytes=64),
    Wgmma("s32.s8.u8.satfinite", 24, swizzle_bytes=0),
    Wgmma("s32.u8.u8.satfinite", 256, a_in_registers=True, swizzle_bytes=32),
]
FP8_FORMS = [
    Wgmma("f32.e4m3.e4m3", 136, a_in_registers=True),
    Wgmma("f32.e4m3.e5m2", 40, swizzle_bytes=0),
    Wgmma("f32.e5m2.e5m2", 8, swizzle_bytes=64),
]
SEEDED_FORM = Wgmma("s32.s8.s8", 128, seeded=True)


def _random_bytes(generator, *shape):
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8)


def integer_inputs(form):
    """A tile with any accumulator, and two with ones that about half of the sums overflow."""
    generator = torch.Generator().manual_seed(0)
    _, a_type, b_type = form.dtypes
    a = _random_bytes(generator, 3, ROWS, DEPTH).view(a_type)
    b = _random_bytes(generator, 3, form.columns, DEPTH).view(b_type)
    c = _random_bytes(generator, 3, ROWS, 4 * form.columns).view(torch.int32)
    c[1], c[2] = 2**31 - 1000, -(2**31) + 1000
    return a, b, c


def integer_result(form, a, b, c):
    exact = c.long() + a.long() @ b.long().mT
    return (exact.clamp(-(2**31), 2**31 - 1) if "satfinite" in form.types else exact).int()


def seeds(tiles):
    """Factors of floats near 1.5 * 2^23, where adding 1 to the bits adds 1 to the value."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-9, 10, (2, tiles, 8, 16), generator=generator).bfloat16()
    a[..., 0], b[..., 0] = 1.5 * 2**11, 2**12
    return a, b


def seeded_result(form, a, b, seed_a, seed_b):
    """With stride offsets of 0, the first eight rows and columns repeat."""
    start = (seed_a.double() @ seed_b.double().mT).repeat(1, ROWS // 8, form.columns // 8)
    return (start + a.double() @ b.double().mT).float().view(torch.int32)


def fp8_inputs(form):
    """Returns the names of tiles that show how a sum is rounded, and their A, B and C."""
    generator = torch.Generator().manual_seed(0)
    _, a_type, b_type = form.dtypes
    a_shape, b_shape, c_shape = (ROWS, DEPTH), (form.columns, DEPTH), (ROWS, form.columns)
    a, b, c = (torch.randn(shape, generator=generator) for shape in (a_shape, b_shape, c_shape))
    a_bits, b_bits = _random_bytes(generator, *a_shape), _random_bytes(generator, *b_shape)
    c_bits = _random_bytes(generator, ROWS, 4 * form.columns).view(torch.float32)

    def spread(low, high):
        return c * 2.0 ** torch.randint(low, high, c_shape, generator=generator)

    one_in_each_row = torch.eye(DEPTH).repeat(ROWS // DEPTH, 1)
    first = one_in_each_row[0]
    zero = torch.zeros(c_shape)
    tiles = {
        "no accumulator": (a, b, zero),
        "one large product": (a / 16 + 256 * one_in_each_row, b, zero),
        "accumulators of any size": (a, b, spread(-20, 24)),
        "positive terms": (a.abs(), b.abs(), 30 * c.abs()),
        "negative terms": (-a.abs(), b.abs(), -30 * c.abs()),
        "subnormal A": ((a_bits & 0x83).view(a_type), b, spread(-30, -4)),
        "subnormal A and B": ((a_bits & 0x83).view(a_type), (b_bits & 0x83).view(b_type), zero),
        "zero times a large factor": (a / 32 * (1 - first), b / 32 + 256 * first, spread(-30, -8)),
        "only an accumulator": (0 * a, b, spread(-140, 120)),
        "any bits": (a_bits.view(a_type), b_bits.view(b_type), c_bits),
    }
    all_a, all_b, all_c = zip(*tiles.values(), strict=True)

    def stack(matrices, dtype):
        return torch.stack([x.to(dtype).view(torch.uint8) for x in matrices]).view(dtype)

    return list(tiles), (stack(all_a, a_type), stack(all_b, b_type), torch.stack(all_c))
