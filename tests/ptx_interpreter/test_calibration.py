"""Triton's kernels must give the right answers, and wrong ones if a layout is disturbed."""

import math
import re

import pytest
import torch

from tests.ptx_interpreter import SCHEDULES, Finding, gluon_kernel, triton_kernels
from tests.ptx_interpreter.triton_kernels import TILE
from tests.support.oracle import Inputs, assert_rows_close, oracle, relative_l2

# The contracts that Triton's code breaks. It must keep all the others.
WAIVERS = {
    90: {"mbarrier-init-fence"},
    100: {
        "generic-address",
        "mbarrier-init-fence",
        "proxy-fence-after-read",
        "same-value-store",
        "setmaxnreg-sync",
        "tcgen05-fence",
        "unobserved-commit",
    },
}
ROWS = 200  # the second tile is clipped
DEPTH = 5 * TILE

each_architecture = pytest.mark.parametrize("arch", WAIVERS)
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def normal(*row_counts, columns=TILE):
    generator = torch.Generator().manual_seed(columns)
    return [torch.randn(rows, columns, generator=generator).bfloat16() for rows in row_counts]


def attention(arch, specialised=False, **options):
    query, key, value = normal(ROWS, DEPTH, DEPTH)
    out = triton_kernels.run(
        triton_kernels.compile_attention(arch, specialised),
        [query, key, value],
        [DEPTH, math.log2(math.e) / math.sqrt(TILE)],
        waive=WAIVERS[arch],
        **options,
    )
    return out, oracle(Inputs(query, key, value)).out


@each_schedule
@pytest.mark.parametrize("b_is_k_major", [True, False], ids=["k_major", "mn_major"])
@each_architecture
def test_matmul(arch, b_is_k_major, schedule):
    a, b = normal(ROWS, TILE, columns=DEPTH)
    out = triton_kernels.run(
        triton_kernels.compile_matmul(arch, b_is_k_major),
        [a, b if b_is_k_major else b.T.contiguous()],
        [DEPTH],
        schedule=schedule,
        waive=WAIVERS[arch],
    )
    assert_rows_close(out, a.double() @ b.double().T)


@each_schedule
@each_architecture
def test_attention(arch, schedule):
    assert_rows_close(*attention(arch, schedule=schedule))


@each_schedule
def test_warp_specialised_attention(schedule):
    assert "setmaxnreg" in triton_kernels.compile_attention(100, True).asm["ptx"]
    assert_rows_close(*attention(100, specialised=True, schedule=schedule))


def change_descriptors(ptx, change):
    """Triton adds each address to a literal that holds the other fields."""

    def replace(match):
        value = int(match[0])
        return str(change(value)) if value >> 62 == 1 else match[0]

    return re.sub(r"\b\d{19}\b", replace, ptx)


def swap_offsets(ptx):
    def swap(descriptor):
        difference = (descriptor >> 16 ^ descriptor >> 32) & 0x3FFF
        return descriptor ^ difference << 16 ^ difference << 32

    return change_descriptors(ptx, swap)


def drop_swizzle(ptx):
    return change_descriptors(ptx, lambda descriptor: descriptor ^ 1 << 62)


def flip_major_bit(ptx):
    """V is then read as if it were K-major."""
    if "wgmma" in ptx:
        return re.sub(r"(wgmma\.mma_async.*), 1;", r"\1, 0;", ptx)
    return ptx.replace(str(0x08210490), str(0x08200490))


def swap_halves_of_p(ptx):
    """The conversions after the last MMA are those of the output, and stay as they are."""
    end = max(ptx.rfind("tcgen05.mma"), ptx.rfind("wgmma.mma_async"))
    pattern = r"(cvt\.rn\.bf16x2\.f32\s+%\w+), (%\w+), (%\w+);"
    return re.sub(pattern, r"\1, \3, \2;", ptx[:end]) + ptx[end:]


@pytest.mark.parametrize("edit", [swap_offsets, drop_swizzle, flip_major_bit, swap_halves_of_p])
@each_architecture
def test_a_disturbed_layout_breaks_attention(arch, edit):
    original = triton_kernels.compile_attention(arch).asm["ptx"]
    assert edit(original) != original
    try:
        error = relative_l2(*attention(arch, ptx=edit(original)))
    except Finding as finding:  # the operand now reaches memory that is not its own
        assert finding.rule in {"unwritten", "race", "out-of-bounds", "descriptor"}
        assert ".mma" in finding.message
    else:
        assert error > 0.5


@each_architecture
def test_another_swizzle_in_the_tensor_maps_breaks_attention(arch):
    assert relative_l2(*attention(arch, swizzle_bytes=0)) > 0.5


def small_integers(*row_counts):
    """Their products are exact in every 8-bit MMA."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, (rows, TILE), generator=generator).float() for rows in row_counts]


@pytest.mark.parametrize(
    ("arch", "dtype", "other_dtype", "c_is_k_major", "form"),
    [
        (90, torch.int8, torch.int8, True, r"k32\.s32\.s8\.s8 {[^}]*}, {"),
        (90, torch.float8_e4m3fn, torch.float8_e5m2, True, r"k32\.f32\.e4m3\.e5m2 {[^}]*}, {"),
        (100, torch.float8_e4m3fn, torch.float8_e5m2, False, "kind::f8f6f4"),
    ],
    ids=["90-int8", "90-fp8", "100-fp8"],
)
def test_8_bit_products(arch, dtype, other_dtype, c_is_k_major, form):
    """The second product has A in registers on Hopper, and an MN-major B on Blackwell."""
    compiled = triton_kernels.compile_two_products(arch, dtype, other_dtype, c_is_k_major)
    assert re.search(form, compiled.asm["ptx"])
    a, b, c = small_integers(ROWS, TILE, TILE)
    stored_c = c if c_is_k_major else c.T.contiguous()
    inputs = [a.to(dtype), b.to(other_dtype), stored_c.to(other_dtype)]
    out = triton_kernels.run(compiled, inputs, [], dtype=torch.float32, waive=WAIVERS[arch])
    assert torch.equal(out, (a @ b.T).to(dtype).float() @ c.T)


def test_8_bit_a_from_tensor_memory():
    ptx = gluon_kernel.compile_product().asm["ptx"]
    assert re.search(r"kind::f8f6f4 \[[^]]*\], \[", ptx)
    a, b = small_integers(TILE, TILE)
    out = gluon_kernel.run(*(x.to(torch.float8_e4m3fn) for x in (a, b)), waive=WAIVERS[100])
    assert torch.equal(out, a @ b.T)

    # Triton has no kind::i8, so this rests on the ISA's descriptor: D is s32, and A and B are s8.
    ptx = ptx.replace("kind::f8f6f4", "kind::i8").replace(str(0x08200010), str(0x082004A0))
    out = gluon_kernel.run(
        a.to(torch.int8), b.to(torch.int8), ptx=ptx, dtype=torch.int32, waive=WAIVERS[100]
    )
    assert torch.equal(out, (a @ b.T).int())
