"""The GPU tests' markers, a worker's settings, and a summary of the figures that tests record."""

import functools
import gc
import os

import pytest
import torch

SUPPORTED_CAPABILITIES = {(9, 0), (10, 0), (10, 3)}

# Inductor's pool of workers gains nothing on graphs this small, and can hang as the process exits.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Workers that each took every core would spend much of their time waiting for each other's threads.
if _workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    _threads = max(len(os.sched_getaffinity(0)) // _workers, 1)
    torch.set_num_threads(_threads)
    os.environ["OMP_NUM_THREADS"] = str(_threads)  # for the processes that tests start

pytest.register_assert_rewrite("tests.support.oracle")


@functools.cache
def _why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a Hopper or Blackwell GPU, and PyTorch sees no CUDA device"
    if torch.cuda.get_device_capability() not in SUPPORTED_CAPABILITIES:
        return f"needs a Hopper or Blackwell GPU, not {torch.cuda.get_device_name()}"
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that the kernels support")
    config.addinivalue_line("markers", "huge: needs up to 10 GB of GPU memory")
    config.addinivalue_line("markers", "memcheck: a short selection to run under compute-sanitizer")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off what the imports make: millions of objects that never die."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_terminal_summary(terminalreporter):
    """Prints what tests gave to `record_property("figure", text)`, also from xdist's workers."""
    figures = sorted(
        text
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        for name, text in report.user_properties
        if name == "figure"
    )
    if figures:
        terminalreporter.section("measured")
        for text in figures:
            terminalreporter.line(text)
