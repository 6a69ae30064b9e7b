"""Every test here runs in strict mode, so a fallback to SDPA can never pass for a kernel."""

import fcntl
import os

import pytest
import torch

import b200_attn
from b200_attn._kernels import table, tuning_file
from tests.support.gpu import architecture
from tests.support.imitations import install  # noqa: F401

_CACHE_LIMIT_BYTES = 2**30


@pytest.fixture(autouse=True)
def strict_mode():
    """A module about the fallback overrides this."""
    with b200_attn.strict():
        yield


@pytest.fixture(autouse=True, scope="package")
def untuned(tmp_path_factory):
    """The tests name the default kernels, whatever the user's `tune` has stored."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning_file, "_folder", lambda: folder)
        yield


@pytest.fixture
def has_eight_bits():
    if all(each.precision == "exact" for each in table.variants_of(architecture()).values()):
        pytest.skip("this GPU has no 8-bit kernels")


@pytest.fixture
def memory_turn(request, tmp_path_factory):
    """Of the tests marked `huge`, xdist's workers run one at a time."""
    if not request.node.get_closest_marker("huge"):
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "huge.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(autouse=True)
def clean_device(request, memory_turn):
    """Blames a kernel fault on the test that caused it, and leaves memory to the other workers."""
    torch.manual_seed(0)
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        # No later test could pass in this process.
        if hasattr(request.config, "workerinput"):
            os._exit(1)  # xdist fails this test, and starts a new worker for the others
        request.session.shouldfail = f"the CUDA context was lost: {error}"
        raise
    if torch.cuda.memory_reserved() > _CACHE_LIMIT_BYTES:
        torch.cuda.empty_cache()
