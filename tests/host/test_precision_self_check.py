"""The check and the race that guard an 8-bit kernel's first use, with faults injected."""

from dataclasses import replace

import pytest
import torch

import b200_attn
from b200_attn._cli import check, child, tune
from b200_attn._kernels import table
from b200_attn._selfcheck import admission, errors, probes
from tests.support import planted
from tests.support.oracle import oracle
from tests.support.tensors import qkv

CPU = torch.device("cpu")
EXACT_KERNEL, KERNEL = "attention_bf16_d128", "attention_bf16_d128_8bit"
KEYS_KEPT = torch.ones(1, 70, dtype=torch.bool)


@pytest.fixture
def b200(pinned_gpu):
    """Its exact kernels are admitted with no check, which has its own tests."""
    pinned_gpu.arch, pinned_gpu.sm_count = 100, 2
    exact = {index for index, each in table.VARIANTS.items() if each.precision == "exact"}
    admission.of(CPU).admitted.update(exact)
    return pinned_gpu


def plant(gpu, fault):
    """Gives the fault to the 8-bit kernels alone."""
    gpu.spoil = lambda *launch: "8bit" in gpu.kernels[-1] and fault(*launch)


def gets_eight_bits(gpu, mask=None, **options):
    with b200_attn.strict():
        b200_attn.attention(*qkv(1, 1, 70, head_dim=128), mask, precision="8bit", **options)
    return "8bit" in gpu.kernels[-1]


def as_if(change):
    """The fault of a kernel that computes other inputs than it was given."""

    def fault(inputs, out, lse):
        out.copy_(oracle(change(inputs)).out)

    return fault


def loses_a_tile(inputs):
    return replace(inputs, key=inputs.key[:, :, 128:], value=inputs.value[:, :, 128:])


def sees_past_the_end(inputs):
    padding = 0, 0, 0, -inputs.key.size(2) % 128
    key, value = (torch.nn.functional.pad(each, padding) for each in (inputs.key, inputs.value))
    return replace(inputs, key=key, value=value)


def swaps_neighbouring_values(inputs):
    return replace(inputs, value=inputs.value[:, :, torch.arange(inputs.key.size(2)) ^ 1])


def forgets_the_mean_of_k(inputs, out, lse):
    centred = inputs.key.float() - inputs.key.float().mean(2, keepdim=True)
    if lse is not None:
        lse.copy_(oracle(replace(inputs, key=centred.to(inputs.key.dtype))).lse)


def sums_3_percent_short(inputs, out, lse):
    out *= 0.97


def overflows_on_a_climb(inputs, out, lse):
    if lse is not None and inputs.key[..., 0].max() > 10:
        out[lse > 12] = torch.inf


def lets_masked_keys_set_a_scale(inputs):
    step = inputs.key.abs().max() / 127
    return replace(inputs, key=(inputs.key / step).round() * step)


def takes_the_next_row_of_blocks(inputs):
    if inputs.block_mask is None:
        return inputs
    return replace(inputs, block_mask=inputs.block_mask.roll(1, -2))


def rounds_the_values(inputs):
    return replace(inputs, value=inputs.value.to(torch.float8_e4m3fn).to(inputs.value.dtype))


def test_it_is_checked_once_and_only_when_asked_for_and_rounding_passes(b200):
    plant(b200, as_if(rounds_the_values))
    b200_attn.attention(*qkv(1, 1, 70, head_dim=128))
    assert len(b200.launches) == 1
    assert gets_eight_bits(b200)
    assert b200.kernels.count(KERNEL) > 5
    b200.launches.clear()
    assert gets_eight_bits(b200)
    assert len(b200.launches) == 1


@pytest.mark.parametrize(
    ("fault", "mask"),
    [
        (as_if(loses_a_tile), None),
        (as_if(sees_past_the_end), None),
        (as_if(swaps_neighbouring_values), None),
        (forgets_the_mean_of_k, None),
        (sums_3_percent_short, None),
        (overflows_on_a_climb, None),
        (as_if(lets_masked_keys_set_a_scale), KEYS_KEPT),
        (as_if(takes_the_next_row_of_blocks), KEYS_KEPT),
    ],
)
def test_a_fault_sends_every_8_bit_call_to_the_exact_kernels(b200, fault, mask):
    plant(b200, fault)
    with pytest.warns(RuntimeWarning, match=f"FAILED for sm_100a/{KERNEL}.*row error.*the exact"):
        assert not gets_eight_bits(b200, mask)
    b200.launches.clear()
    assert not gets_eight_bits(b200) and not gets_eight_bits(b200, KEYS_KEPT)
    assert len(b200.launches) == 2


def test_a_failure_withdraws_the_8_bit_variants_that_had_passed(b200):
    assert gets_eight_bits(b200)
    plant(b200, lambda inputs, out, lse: out.neg_())
    with pytest.warns(RuntimeWarning, match="8bit_sparse"):
        assert not gets_eight_bits(b200, block_mask=torch.tensor(True))
    assert not gets_eight_bits(b200)


def test_a_trap_ends_the_exact_kernels_too(b200, monkeypatch):
    def trap(inputs, out, lse):
        raise RuntimeError("unspecified launch failure")

    plant(b200, trap)
    monkeypatch.setattr(errors, "is_context_lost", lambda: True)
    with pytest.warns(RuntimeWarning, match="must be restarted"):
        assert not b200_attn.explain(*qkv(head_dim=128), precision="8bit")
    assert not b200_attn.explain(*qkv(head_dim=128))


def test_one_that_loses_to_the_exact_kernel_gives_it_its_calls(b200):
    b200.times = {EXACT_KERNEL: 0.5, KERNEL: 0.51}
    with pytest.warns(UserWarning, match=f"{KERNEL} was slower than the exact kernel") as caught:
        assert not gets_eight_bits(b200) and not gets_eight_bits(b200)
    assert len(caught) == 1
    long = [torch.empty(1, 2, 16384, 128, dtype=torch.bfloat16)] * 3
    assert b200_attn.explain(*long, precision="8bit") == b200_attn.explain(*long)
    assert gets_eight_bits(b200, KEYS_KEPT)


@pytest.mark.filterwarnings("ignore:b200_attn")
@pytest.mark.parametrize(("time", "is_served"), [(0.8, True), (1.1, False)])
def test_a_patch_goes_by_the_race_of_the_variant_that_the_call_would_get(b200, time, is_served):
    gpu = admission.of(CPU)
    gpu.slower.update({each: each for each in gpu.admitted})  # every exact kernel has lost to SDPA
    b200.times = {EXACT_KERNEL: 1.2, KERNEL: time}
    tensors = [torch.empty(1, 2, 16384, 128, dtype=torch.bfloat16)] * 3  # where 8 bits pay
    assert b200_attn.explain(*tensors, precision="8bit")
    with b200_attn.patch(precision="8bit"):
        assert bool(b200_attn.explain(*tensors, patched=True)) == is_served
        assert not b200_attn.explain(*tensors, is_causal=True, patched=True)
        assert not b200_attn.explain(*qkv(1, 1, 70, head_dim=128), patched=True)
    assert not b200_attn.explain(*tensors, patched=True)


def test_an_unchecked_variant_is_not_captured_and_compiling_checks_it(b200, monkeypatch):
    torch.compiler.reset()
    with monkeypatch.context() as capture:
        capture.setattr(admission, "_is_capturing", lambda device: True)
        with pytest.warns(UserWarning, match="graph capture; warm up first"):
            assert not gets_eight_bits(b200)

    def captures_at_once(graph, inputs):
        monkeypatch.setattr(admission, "_is_capturing", lambda device: True)
        return graph

    compiled = torch.compile(b200_attn.attention, fullgraph=True, backend=captures_at_once)
    compiled(*qkv(1, 1, 70, head_dim=128), precision="8bit")
    assert b200.kernels[-1] == KERNEL


@pytest.mark.parametrize("arch", [90, 100])
def test_each_variant_s_probes_have_blocks_of_every_side_that_it_takes(b200, arch):
    b200.arch, b200.computes, sides = arch, False, set()
    for index, variant in table.variants_of(arch).items():
        if (variant.precision, variant.dtype) == ("8bit", torch.float16):
            for probe in probes.probes(CPU, variant):
                probes.call(probe)
                assert b200.kernels[-1] == table.KERNELS[index].name
                if probe.pattern is not None:
                    sides.add((probe.pattern.block_rows, probe.pattern.block_keys))
    assert {rows for rows, _ in sides} == {keys for _, keys in sides} == {64, 128, 256}


@pytest.mark.parametrize(("time", "remark"), [(0.7, "kernel\n"), (1.1, "aside"), (2, "TOO SLOW")])
def test_check_times_it_beside_the_exact_kernel(b200, monkeypatch, capsys, time, remark):
    only = {
        index: each
        for index, each in table.variants_of(100).items()
        if table.KERNELS[index].name == KERNEL
    }
    monkeypatch.setattr(table, "variants_of", lambda arch: only)
    monkeypatch.setattr(child, "run", planted.in_this_process)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 0)
    b200.times = {KERNEL: time}
    assert check.check_all(CPU, 1, verbose=True) == (remark != "TOO SLOW")
    report = capsys.readouterr().out
    assert f"{time:.2f} times as long as the exact kernel" in report and remark in report


@pytest.mark.parametrize("arch", [90, 100])
def test_tune_leaves_them_out(arch):
    assert {each.precision for each in tune._candidates(arch, torch.bfloat16)} == {"exact"}
