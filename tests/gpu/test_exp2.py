"""The polynomial exp2, which the Blackwell kernel uses for a share of its columns."""

import math

import pytest
import torch

from tests.gpu.probes import compile_probe, pointer

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def exp2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    probe = compile_probe("exp2", folder, torch.cuda.get_device_capability())

    def apply(x):
        """Tries each value in both halves of a pair, beside an ordinary one."""
        pairs = torch.full((2, len(x), 2), 0.5, device="cuda")
        pairs[0, :, 0] = pairs[1, :, 1] = torch.as_tensor(x, device="cuda")
        results = torch.full_like(pairs, -1)
        assert probe.apply_exp2(pointer(pairs), pointer(results), pairs.numel() // 2) == 0
        return torch.stack([results[0, :, 0], results[1, :, 1]])

    return apply


def test_relative_error(exp2, record_property):
    integers = torch.arange(-125.0, 127, device="cuda")
    x = torch.cat(
        [
            torch.linspace(-126, 127, 2**22, device="cuda"),
            torch.arange(-(2**22), 2**22, device="cuda") / 2**22,
            integers.nextafter(integers - 1),
            integers.nextafter(integers + 1),
        ]
    )
    error = (exp2(x) / x.double().exp2() - 1).abs().max().item()
    record_property("figure", f"polynomial exp2, largest relative error: {error:.3e}")
    assert error <= 1e-4


def test_edge_values(exp2):
    assert (exp2([0.0, -0.0]) == 1).all()
    assert exp2([-126.0, -1.0, 8.0, 126.0])[0].tolist() == [2.0**-126, 0.5, 256, 2.0**126]
    assert (exp2([-127.0, -127.5, -128.0, -300.0, -1e10, -3e38, -math.inf]) == 0).all()
    assert (exp2([-126.9, -126.1]).abs() <= 2.0**-126).all()
    assert exp2([math.nan, -math.nan]).isnan().all()
    # The exponent must not wrap around, since the softmax checks P's range by its sum.
    assert (exp2([127.0, 128.0, 129.5, 256.0, 516.0, 1e10, 3e38, math.inf]) == 2.0**127).all()
