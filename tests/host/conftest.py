import pytest
import torch

import b200_attn
from b200_attn import _blockwise
from tests.support.imitations import install  # noqa: F401
from tests.support.simulated_gpu import fresh_state, pinned_gpu, real_speed_rule, simulated_gpu  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated(fresh_state):  # noqa: F811
    torch.manual_seed(0)
    yield
    b200_attn.unpatch()


@pytest.fixture(params=["served", "declined"])
def either_route(request, monkeypatch):
    """Runs a test with a simulated launch, and with the fallback in many short blocks of rows."""
    if request.param == "declined":
        monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 50_000)
        yield
    else:
        request.getfixturevalue("simulated_gpu")
        with b200_attn.strict():
            yield
