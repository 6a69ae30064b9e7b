"""Which calls are forks, and how `stats` learns what they ran. The GPU's part is simulated."""

import pytest
import torch

import b200_attn
from b200_attn import _C, _stats
from b200_attn._kernels import table, tallies
from tests.host.test_precision import LONG, keep, long_call
from tests.support.oracle import Inputs
from tests.support.plan import PRECISIONS, plan
from tests.support.tensors import misaligned, qkv

EIGHT_BIT, EXACT = "sm_90a/attention_bf16_d128_8bit_masked", "sm_90a/attention_bf16_d128_masked"
REAL_FETCH = tallies._fetch  # which the simulated GPU replaces


def attention_launches(arguments, arch, precision, **options):
    arguments = Inputs(**arguments).op_arguments()
    planned = plan(*arguments, 0, PRECISIONS[precision], **options, arch=arch, sm_count=132)
    return [each for each in planned.launches if each.kernel.startswith("attention")]


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize(
    "mask",
    [
        {"attn_mask": keep(LONG)},
        {"block_mask": keep(LONG // 128, 1)},
        {"block_mask": keep(LONG // 256, 1), "block_size": (256, 256)},
    ],
    ids=["keys", "low blocks", "high blocks"],
)
def test_a_long_masked_call_also_launches_the_exact_call_s_kernel(mask, arch):
    def outline(launch):
        boxes = [each.box[1:] for each in launch.tensor_maps]
        return launch.kernel, launch.grid, launch.cluster, boxes

    first, second = attention_launches(long_call(**mask), arch, "8bit")
    (exact,) = attention_launches(long_call(**mask), arch, "exact")
    assert "8bit" in first.kernel and outline(second) == outline(exact)


@pytest.mark.parametrize(
    ("arguments", "pinned"),
    [
        ({}, False),
        ({"attn_mask": keep(LONG)}, True),
        ({"attn_mask": keep(77), "kv_len": 77}, False),
    ],
    ids=["no mask", "pinned", "few keys"],
)
def test_any_other_call_has_one_kernel(arguments, pinned):
    assert len(attention_launches(long_call(**arguments), 90, "8bit", pinned=pinned)) == 1


@pytest.mark.parametrize("wrong", [-0.1, 1.1, float("nan")])
def test_a_density_is_a_share(wrong):
    with pytest.raises((ValueError, RuntimeError), match="least_density must be from 0 to 1"):
        attention_launches(long_call(), 90, "8bit", pinned=True, least_density=wrong)


def fork(gpu, is_too_sparse, length=9, change=lambda key: key):
    gpu.is_too_sparse = is_too_sparse
    query, key, value = qkv(1, 1, length, head_dim=128)
    b200_attn.attention(query, change(key), value, keep(length), precision="8bit")


def rows():
    return sorted((row.shape, row.kernel, row.calls) for row in b200_attn.stats().rows)


def shape(length):
    return f"[1,1,{length},128] x [1,1,{length},128] bfloat16 masked"


def test_each_call_counts_for_the_kernel_that_ran_in_the_row_of_its_shape(pinned_gpu):
    for is_too_sparse, length in [(True, 8), (False, 9), (True, 9), (False, 9), (False, 7)]:
        fork(pinned_gpu, is_too_sparse, length)
    b200_attn.attention(*qkv(1, 1, 9, head_dim=128), keep(9))
    assert rows() == [
        (shape(7), EIGHT_BIT, 1),
        (shape(8), EXACT, 1),
        (shape(9), EIGHT_BIT, 2),
        (shape(9), EXACT, 2),
    ]


def test_copies_are_counted_once(pinned_gpu):
    for is_too_sparse in (True, False, False):
        fork(pinned_gpu, is_too_sparse, change=misaligned)
    assert [(row.calls, row.copies) for row in b200_attn.stats().rows] == [(2, 2), (1, 1)]


def test_a_reset_forgets_earlier_runs(pinned_gpu):
    for is_too_sparse, kernel in [(True, EXACT), (False, EIGHT_BIT), (True, EXACT)]:
        for _ in range(3):
            fork(pinned_gpu, is_too_sparse)
        assert b200_attn.stats(reset=True).kernels == {kernel: 3}


def test_replays_of_a_graph_add_no_calls(pinned_gpu):
    fork(pinned_gpu, is_too_sparse=True)
    (tally,) = _stats._runs_at_reset
    pinned_gpu.tallies[tally.place][1] += 50
    assert b200_attn.stats().kernels == {EXACT: 1}


def test_when_the_tallies_run_out_the_totals_stay_right(pinned_gpu, monkeypatch):
    monkeypatch.setattr(tallies, "_tallies", {})
    monkeypatch.setattr(_C, "TALLIES", len(table.KERNELS) + 1)
    for is_too_sparse, length in [(True, 5), (True, 6), (False, 7), (True, 8), (True, 5)]:
        fork(pinned_gpu, is_too_sparse, length)
    assert rows() == [("(other)", EIGHT_BIT, 1), ("(other)", EXACT, 2), (shape(5), EXACT, 2)]


def test_no_gpu_is_waited_for_until_a_call_has_been_a_fork(simulated_gpu, monkeypatch):
    monkeypatch.setattr(tallies, "_fetch", lambda device: pytest.fail("it waited"))
    fork(simulated_gpu, is_too_sparse=False)  # too short for 8 bits
    assert b200_attn.stats().kernels == {EXACT: 1}


def test_a_gpu_that_has_failed_does_not_make_stats_raise(pinned_gpu, monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    fork(pinned_gpu, is_too_sparse=True)
    monkeypatch.setattr(tallies, "_fetch", REAL_FETCH)
    monkeypatch.setattr(torch.cuda, "device", fail)
    assert b200_attn.stats().served == 1
