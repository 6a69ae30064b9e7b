"""The interpreter's 8-bit wgmmas against the hardware: one PTX text must give the same bits."""

import pytest
import torch

from tests.gpu.probes import ptx
from tests.ptx_interpreter import wgmma_cases
from tests.ptx_interpreter.one_wgmma import THREADS

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has wgmma")

    def launch(text, inputs, out, shared_bytes):
        tensors = [tensor.cuda() for tensor in (*inputs, out)]
        cubin = ptx.assemble(text, tmp_path)
        ptx.launch(
            cubin, "one_wgmma", tensors, grid=len(out), block=THREADS, shared_bytes=shared_bytes
        )
        out.copy_(tensors[-1])

    return launch


@pytest.mark.parametrize("form", wgmma_cases.INTEGER_FORMS, ids=str)
def test_integers(form, on_gpu):
    inputs = wgmma_cases.integer_inputs(form)
    torch.testing.assert_close(form.run(*inputs), form.run(*inputs, launch=on_gpu))


@pytest.mark.parametrize("form", wgmma_cases.FP8_FORMS, ids=str)
def test_fp8(form, on_gpu):
    names, inputs = wgmma_cases.fp8_inputs(form)
    interpreted = form.run(*inputs).view(torch.int32)
    measured = form.run(*inputs, launch=on_gpu).view(torch.int32)
    counts = (interpreted != measured).sum((1, 2)).tolist()
    assert {name: count for name, count in zip(names, counts, strict=True) if count} == {}
