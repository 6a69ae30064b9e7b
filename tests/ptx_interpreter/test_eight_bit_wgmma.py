"""The arithmetic and the rules of the 8-bit wgmmas. tests/gpu/ holds them to the hardware."""

import math

import pytest
import torch

from tests.ptx_interpreter import SCHEDULES, Finding, Kernel, wgmma_cases
from tests.ptx_interpreter.one_wgmma import DEPTH, ROWS, Wgmma, interpret


@pytest.mark.parametrize("form", wgmma_cases.INTEGER_FORMS, ids=str)
def test_integers_wrap_or_saturate(form):
    inputs = wgmma_cases.integer_inputs(form)
    torch.testing.assert_close(form.run(*inputs), wgmma_cases.integer_result(form, *inputs))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_integers_add_to_the_bits_that_a_bf16_wgmma_wrote(schedule):
    form = wgmma_cases.SEEDED_FORM
    a, b, c = wgmma_cases.integer_inputs(form)
    seeds = wgmma_cases.seeds(len(a))
    expected = wgmma_cases.seeded_result(form, a, b, *seeds)

    def run(fence, waive=()):
        def launch(ptx, *arguments):
            edited = ptx.replace("wgmma.fence.sync.aligned;  // between shapes", fence)
            interpret(edited, *arguments, schedule=schedule, waive=waive)

        return form.run(a, b, c, seeds, launch)

    torch.testing.assert_close(run("wgmma.fence.sync.aligned;"), expected)
    with pytest.raises(Finding, match="wgmma-shape-fence"):
        run("")
    torch.testing.assert_close(run("", waive=["wgmma-shape-fence"]), expected)


def test_only_fp8_has_every_multiple_of_8_for_n():
    Kernel(Wgmma("f32.e4m3.e4m3", 136).ptx())
    with pytest.raises(Finding, match="an integer wgmma's N"):
        Kernel(Wgmma("s32.s8.s8", 136).ptx())


def exponents(values):
    """Subnormals have the least normal exponent, and zeros have none."""
    least = math.log2(torch.finfo(values.dtype).smallest_normal)
    found = (values.double().frexp().exponent - 1).double().clamp(min=least)
    return found.masked_fill(values.double() == 0, -1000)


def cut(values, exponent):
    unit = 2.0 ** (exponent - 13)
    return (values / unit).trunc() * unit


def fp8_result(a, b, c):
    """The three steps that src/product.cpp describes, in float64."""
    products = a.double()[:, None] * b.double()
    top = (exponents(a)[:, None] + exponents(b)).amax(-1).maximum(exponents(c))
    total = cut(products, top[..., None]).sum(-1) + cut(c.double(), top)
    plain = products.sum(-1) + c
    return cut(total, exponents(total.float())).where(plain.isfinite(), plain).float()


@pytest.mark.parametrize("form", wgmma_cases.FP8_FORMS, ids=str)
def test_fp8_follows_the_model(form):
    names, inputs = wgmma_cases.fp8_inputs(form)
    for name, actual, *tile in zip(names, form.run(*inputs), *inputs, strict=True):
        torch.testing.assert_close(
            actual, fp8_result(*tile), rtol=0, atol=0, equal_nan=True, msg=name
        )


@pytest.mark.parametrize(
    ("factors", "accumulator", "expected"),
    [
        ([(1, 1)] * 32, 2**13, 2**13 + 32),
        ([(1, 1)] * 32, 2**14, 2**14),  # each product is cut before the sum
        ([(-1, 1)] * 32, 2**14, 2**14),  # towards zero
        ([(128, 128)], 3, 2**14 + 2),  # and so is the accumulator
        ([(96, 192), (-96, 192), (1, 1)], 0, 1),  # 96 * 192 is above 2^14, but has the exponent 13
        ([(96, 192), (1, 1)], 0, 96 * 192),  # the sum is cut again
    ],
)
def test_fp8_keeps_13_fractional_bits(factors, accumulator, expected):
    a, b = torch.zeros(1, ROWS, DEPTH), torch.zeros(1, 8, DEPTH)
    a[..., : len(factors)], b[..., : len(factors)] = torch.tensor(factors).T
    c = torch.full((1, ROWS, 8), float(accumulator))
    out = Wgmma("f32.e4m3.e4m3", 8).run(a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), c)
    assert out.unique().tolist() == [expected]
