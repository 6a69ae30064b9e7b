"""When the plan picks a narrow variant, and that `explain` knows it."""

import pytest
import torch

import b200_attn
from b200_attn._kernels import table
from b200_attn._selfcheck import admission
from tests.support.plan import plan
from tests.support.tensors import normal

each_gpu = pytest.mark.parametrize(("arch", "sm_count"), [(90, 132), (100, 148)])


def tensors(heads, q_len, kv_len, head_dim=64):
    return [normal(head_dim).expand(1, heads, n, head_dim) for n in (q_len, kv_len, kv_len)]


def is_narrow(*arguments, **options):
    return table.KERNELS[plan(*arguments, **options).kernel].name.endswith("_narrow")


@each_gpu
@pytest.mark.parametrize(
    ("sizes", "on_hopper", "on_blackwell"),
    [
        # The default has 192 rows on Hopper and 256 on Blackwell, and the narrow one has 128.
        ((1000, 65, 1000), True, True),
        ((1000, 128, 1000), True, True),
        ((1000, 129, 1000), False, False),
        ((1000, 193, 1000), True, False),
        ((1000, 256, 1000), True, False),
        ((1000, 384, 1000), False, True),
        ((8, 1536, 512), True, True),  # either way there is one wave, in which more SMs work
        ((48, 17_776, 17_776), False, False),
    ],
    ids=str,
)
def test_it_is_picked_where_its_rows_fit_better(sizes, on_hopper, on_blackwell, arch, sm_count):
    expected = on_hopper if arch == 90 else on_blackwell
    assert is_narrow(*tensors(*sizes), arch=arch, sm_count=sm_count) == expected


@each_gpu
def test_a_pinned_masked_or_packed_call_keeps_the_default(arch, sm_count):
    call, gpu = tensors(8, 100, 300), {"arch": arch, "sm_count": sm_count}
    offsets = {"cu_seq_q": torch.tensor([0, 100]).int(), "cu_seq_k": torch.tensor([0, 300]).int()}
    assert is_narrow(*call, **gpu)
    assert not is_narrow(*call, pinned=True, **gpu)
    assert not is_narrow(*call, normal(1, 1, 1, 300), **gpu)
    assert not is_narrow(*call, **offsets, **gpu)
    assert is_narrow(*tensors(8, 192, 300), tuning=table.NARROW, pinned=True, **gpu)


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q_leading", "kv_leading"),
    [((), ()), ((3,), (3,)), ((2, 2), (2, 1)), ((1, 1), (2, 3)), ((2, 1, 2), (2, 1, 2))],
    ids=str,
)
def test_explain_names_the_kernel_that_runs(
    q_leading, kv_leading, is_causal, arch, simulated_gpu, monkeypatch
):
    """The choice depends on the heads of the whole batch, however they are broadcast."""
    simulated_gpu.arch = arch
    monkeypatch.setenv(admission.SWITCH, "0")
    for q_len in (100, 190, 250, 380, 760):
        call = normal(*q_leading, q_len, 64), *normal(2, *kv_leading, 140, 64)
        explained = b200_attn.explain(*call, is_causal=is_causal).kernel
        b200_attn.attention(*call, is_causal=is_causal)
        assert explained == f"sm_{arch}a/{simulated_gpu.kernels[-1]}"
        assert b200_attn.stats(reset=True).kernels == {explained: 1}
    assert set(simulated_gpu.kernels) == {"attention_bf16_d64", "attention_bf16_d64_narrow"}
