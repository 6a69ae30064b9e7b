"""`tune`, the race and the self-check for real, with faults planted in the kernels' launches.

Other tests share the GPU, so nothing here depends on a timing, unless a fault makes it tenfold. The
long tests stand apart, so that xdist gives them to different workers.
"""

import contextlib
import os
import sys
import time
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn import _torch
from b200_attn._cli import child, timing, tune
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._selfcheck import admission, race
from tests.support import planted
from tests.support.cases import VARIANTS
from tests.support.gpu import normal, run_module
from tests.support.oracle import check
from tests.support.plan import TUNINGS
from tests.support.simulated_gpu import as_in_a_new_process

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def strict_mode():
    """Off, since it would override the race. The counters are checked instead."""


@pytest.fixture(autouse=True)
def new_user(monkeypatch, tmp_path):
    as_in_a_new_process(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning_file, "_folder", lambda: tmp_path / "b200_attn")
    monkeypatch.setenv(admission.SWITCH, "1")


@pytest.fixture
def gpu():
    return devices.supported_gpu(DEVICE)


@pytest.fixture
def candidates(gpu):
    """Their names, the default first."""
    return [table.TUNING_NAMES[each.tuning] for each in tune._candidates(gpu.arch, BF16)]


def stored(gpu):
    if not tuning_file.path(gpu, BF16).exists():
        return None
    return table.TUNING_NAMES[tuning_file.preferred(gpu, BF16)]


def rows(report):
    """The report's lines, by their first word."""
    lines = (line.split() for line in report.splitlines() if line.strip())
    return {words[0]: " ".join(words[1:]) for words in lines}


def shorten_turns(monkeypatch):
    monkeypatch.setattr(timing, "readings", partial(timing.readings, turn_ms=30))


@pytest.fixture
def tune_with(monkeypatch, capsys):
    """Runs `tune` with faults by candidate, which must pass or fail as said. Gives its rows."""

    def run(faults, *, passes, timeout=120):
        monkeypatch.setitem(sys.modules, "flash_attn", None)
        work = partial(planted.try_candidate, faults, shorten_turns)
        monkeypatch.setattr(tune, "_try_candidate", work)
        passed = tune.tune(DEVICE, BF16, timeout)
        report = capsys.readouterr().out
        assert passed == passes, report
        return rows(report)

    return run


def test_tune_stores_a_choice_that_later_calls_follow(gpu, candidates, record_property):
    start = time.monotonic()
    report = rows(run_module("b200_attn", "tune"))
    record_property("figure", f"tune, beside other tests, took {time.monotonic() - start:.0f} s")
    for name in candidates:
        record_property("figure", f"tune: {name} (ms, TFLOP/s, SDPA's ms): {report[name]}")
    winner = stored(gpu)
    assert report["Chosen"] == f"for bfloat16: {winner}."

    inputs = normal(1, 2, 512, 700)
    check(inputs, b200_attn.attention(**inputs.arguments()))
    suffix = "" if winner == "default" else f"_{winner}"
    assert b200_attn.stats().kernels == {f"sm_{gpu.arch}a/attention_bf16_d128{suffix}": 1}


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_self_check_passes_and_races_within_its_memory(variant, masked, monkeypatch):
    outcomes, compare = [], race.compare

    def recorded(ours, theirs):
        outcomes.append(compare(ours, theirs))
        return outcomes[-1]

    monkeypatch.setattr(race, "compare", recorded)
    mask = torch.ones(1, 300, dtype=torch.bool, device="cuda") if masked else None
    inputs = normal(1, 2, 300, 300, variant.head_dim, variant.dtype, attn_mask=mask)
    random_state, before = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    torch.cuda.empty_cache()  # a cached block may be larger than what is asked for
    torch.cuda.reset_peak_memory_stats()
    explanation = b200_attn.explain(**inputs.arguments())
    assert explanation, explanation.reason
    assert torch.cuda.max_memory_allocated() - before <= 256 * 2**20
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    (outcome,) = outcomes
    assert 0 < outcome.at_least <= outcome.at_most


def test_tune_reports_a_trap_and_a_hang_and_chooses_neither(tune_with, gpu, candidates):
    last = candidates[-1]
    tuning_file.store(gpu, BF16, TUNINGS[last])
    faults = {"default": planted.trapping, last: planted.hanging}
    report = tune_with(faults, passes=False, timeout=15)
    assert report["default"].startswith("FAILED")
    assert "without an answer" not in report["default"]
    assert report[last] == "FAILED: stopped after 15 s without an answer"
    assert stored(gpu) not in faults


@pytest.mark.parametrize("is_alternative", [False, True], ids=["default", "alternative"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(planted.wrong_under_load, "twice: row error"), (planted.unsteady_under_load, "other bits")],
    ids=["wrong", "unsteady"],
)
def test_the_self_check_finds_a_fault_that_shows_only_under_load(
    fault, words, is_alternative, gpu, candidates, monkeypatch
):
    tuning_file.store(gpu, BF16, TUNINGS[candidates[1]])
    planted.plant(monkeypatch, fault, candidates[is_alternative])
    kernel = f"attention_bf16_d128_{candidates[1]}" if is_alternative else "attention_bf16_d128"
    inputs = normal(1, 2, 300, 300)
    with pytest.warns(RuntimeWarning, match=f"{kernel} on .*{words}.*uses PyTorch's SDPA"):
        check(inputs, b200_attn.attention(**inputs.arguments()))
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (0, 1)


def test_tune_reports_a_wrong_candidate_and_chooses_another(tune_with, gpu, candidates):
    report = tune_with({"default": planted.wrong_under_load}, passes=False)
    assert report["default"].startswith("FAILED: wrong in video size")
    assert stored(gpu) in candidates[1:]


def test_the_patch_leaves_the_calls_of_a_slow_kernel_to_sdpa(gpu, monkeypatch):
    planted.plant(monkeypatch, planted.slow, "default")
    inputs, kernel = normal(1, 8, 2048, 2048), f"sm_{gpu.arch}a/attention_bf16_d128"
    with b200_attn.patch():
        with pytest.warns(UserWarning, match="tune` may help") as caught:
            for _ in range(2):
                check(inputs, F.scaled_dot_product_attention(**inputs.arguments()))
        assert sum("tune" in str(each.message) for each in caught) == 1
        with b200_attn.strict():
            check(inputs, F.scaled_dot_product_attention(**inputs.arguments()))
    check(inputs, b200_attn.attention(**inputs.arguments()))
    assert b200_attn.stats().reasons == {f"SDPA was faster than {kernel} on this GPU": 2}
    assert b200_attn.stats().kernels == {kernel: 2}


def test_the_patch_keeps_a_kernel_that_wins_its_race(monkeypatch):
    stock = _torch.sdpa

    def slow_sdpa(*tensors):
        return planted.slow(lambda: stock(*tensors), *tensors[:2])

    monkeypatch.setattr(_torch, "sdpa", slow_sdpa)
    assert b200_attn.explain(**normal(1, 8, 2048, 2048).arguments(), patched=True)


def test_running_out_of_memory_is_no_verdict():
    inputs = normal(1, 2, 300, 300)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 100 * 2**20
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed / total)  # a limit of torch's allocator
    ballast = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):  # reserved memory may have room too
            while len(ballast) * 2**25 < allowed:
                ballast.append(torch.empty(2**25, dtype=torch.uint8, device="cuda"))
        explanation = b200_attn.explain(**inputs.arguments())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "too little free memory" in str(explanation)
    assert b200_attn.explain(**inputs.arguments())


def test_tune_passes_over_a_slow_candidate(tune_with, gpu, candidates):
    last = candidates[-1]
    report = tune_with({last: planted.slow}, passes=True)
    speed_ups = {name: float(report[name].split()[3].rstrip("x")) for name in ("default", last)}
    assert speed_ups[last] < speed_ups["default"] / 2
    assert stored(gpu) in candidates[:-1]


def first_call_with_a_trap():
    """Runs in a child, and yields its warnings."""
    os.environ[admission.SWITCH] = "1"
    planted.plant(pytest.MonkeyPatch(), planted.trapping, "default")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        b200_attn.explain(**normal(1, 2, 300, 300).arguments())
    yield from (str(each.message) for each in caught)


def test_after_a_trap_the_warning_does_not_promise_sdpa():
    messages = list(map(str, child.run(first_call_with_a_trap, timeout=120)))
    failures = [message for message in messages if "SELF-CHECK FAILED" in message]
    assert len(failures) == 1, messages
    assert "must be restarted" in failures[0]
    assert "SDPA" not in failures[0]
