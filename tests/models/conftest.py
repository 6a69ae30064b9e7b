import pytest
import torch

from b200_attn import _C
from tests.support.imitations import install  # noqa: F401
from tests.support.simulated_gpu import Preferences, fresh_state, pinned_gpu, simulated_gpu  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated(fresh_state):  # noqa: F811
    torch.manual_seed(0)


@pytest.fixture
def eight_bit_wishes(monkeypatch, simulated_gpu):  # noqa: F811
    """The launches that ask for 8 bits. The tiny pipelines' heads are too small to get them."""
    wishes, original = [], _C.forward

    def record(*arguments):
        if Preferences(*arguments[13:]).precision:
            wishes.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(_C, "forward", record)
    return wishes
