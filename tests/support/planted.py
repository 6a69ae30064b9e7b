"""Faults to plant in a kernel, by wrapping its launch. They work in a child process too."""

import itertools
import time

import pytest
import torch

from b200_attn import _C
from b200_attn._cli import child, tune
from b200_attn._kernels import table
from b200_attn._selfcheck import errors

_TRY_CANDIDATE = tune._try_candidate
_flips = itertools.cycle([0, 1])


def is_long(query, key):
    """Whether a call is beyond the small probes."""
    return min(query.size(2), key.size(2)) > 8000


def wrong_under_load(run, query, key):
    """One tile of one head."""
    out, *rest = run()
    if is_long(query, key):
        out[0, -1, 1280:1408] *= 1.05
    return out, *rest


def unsteady_under_load(run, query, key):
    """The last bit of one value, in every second call."""
    out, *rest = run()
    if is_long(query, key):
        out.view(torch.int16)[0, 0, 5, 5] ^= next(_flips)
    return out, *rest


def slow(run, query, key):
    """More work, and not a sleep, which would pass while another process has the GPU."""
    for _ in range(9 if is_long(query, key) else 0):
        run()
    return run()


def hanging(run, query, key):
    if query.is_cuda:
        torch.cuda._sleep(2**38)  # cycles: over two minutes
    else:
        time.sleep(600)
    return run()


def trapping(run, query, key):
    """A failed assertion on the GPU ends the context, as a trap does."""
    results = run()
    torch._assert_async(query.new_zeros(()))
    return results


def plant(monkeypatch, fault, tuning):
    """Gives the fault to every launch that prefers the tuning of this name."""
    forward = _C.forward

    def faulty(*arguments):
        preferred = arguments[13]
        if table.TUNING_NAMES[preferred] != tuning:
            return forward(*arguments)
        return fault(lambda: forward(*arguments), *arguments[:2])

    monkeypatch.setattr(_C, "forward", faulty)


def try_candidate(faults, prepare, device, variant):
    """What `tune` runs in a child, after `prepare(monkeypatch)`, with faults by tuning."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        prepare(monkeypatch)
        for tuning, fault in faults.items():
            plant(monkeypatch, fault, tuning)
        yield from _TRY_CANDIDATE(device, variant)


def in_this_process(work, *arguments, timeout):
    """Stands in for `child.run`, where a new process would only cost time."""
    try:
        yield from work(*arguments)
    except Exception as error:
        yield child.Failure(f"{type(error).__name__}: {error}", errors.is_out_of_memory(error))
