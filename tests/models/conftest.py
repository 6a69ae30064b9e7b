import inspect

import pytest
import torch

from b200_attn._kernels import launch, self_check
from tests.support.imitations import install  # noqa: F401
from tests.support.simulated_gpu import fresh_state, pinned_gpu, simulated_gpu  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated(fresh_state):  # noqa: F811
    torch.manual_seed(0)


@pytest.fixture
def eight_bit_wishes(monkeypatch):
    """The launches that ask for 8 bits. The tiny pipelines' heads are too small to get them."""
    wishes, original = [], launch.launch

    def record(*arguments, **options):
        call = inspect.signature(original).bind(*arguments, **options)
        if call.arguments.get("prefers_eight_bits"):
            wishes.append(call)
        return original(*arguments, **options)

    monkeypatch.setattr(self_check, "allows_eight_bits", lambda device, needs: True)
    monkeypatch.setattr(launch, "launch", record)
    return wishes
