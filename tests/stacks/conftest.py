import pytest
import torch

import b200_attn
from tests.support.simulated_gpu import fresh_state, pinned_gpu, serve_any_size, simulated_gpu  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    serve_any_size(monkeypatch)
    if request.param == "cpu":
        request.getfixturevalue("simulated_gpu")
    torch.manual_seed(0)
    b200_attn.stats(reset=True)
    with torch.no_grad():
        yield request.param
    b200_attn.unpatch()
