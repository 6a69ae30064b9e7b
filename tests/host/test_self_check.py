"""The check that guards a Blackwell kernel's first use, with wrong results injected."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import b200_attn
from b200_attn._kernels import devices, table
from b200_attn._selfcheck import admission, errors, probes, stress
from tests.support.oracle import Inputs, check
from tests.support.plan import FOR_EIGHT_BITS, PRECISIONS, plan
from tests.support.simulated_gpu import as_in_a_new_process
from tests.support.tensors import as_transposed, normal, qkv

UNDER_LOAD = 2  # launches, whose bits are compared
PROBES = 2 * (7 + UNDER_LOAD)  # with no mask at head size 64: the default's, and the narrow one's
MASKED_PROBES = 8 + UNDER_LOAD  # of a masked one, on Blackwell


@pytest.fixture
def b200(simulated_gpu):
    simulated_gpu.arch = 100
    return simulated_gpu


def zeros(inputs, out, lse):
    out.zero_()


def last_row_off_by_3_percent(inputs, out, lse):
    out[-1, -1, -1] *= 1.03


def one_nan(inputs, out, lse):
    out[0, 0, 5, 5] = math.nan


def lse_offset(inputs, out, lse):
    lse += 0.01


def wrong_when_causal(inputs, out, lse):
    if inputs.is_causal:
        out.neg_()


def overflow_in_a_rescale(inputs, out, lse):
    out[lse > 88] = math.inf


def wrong_when_packed(inputs, out, lse):
    if inputs.cu_seq_q is not None:
        out[:, :, -1] = 1  # a row of no sequence


def wrong_at_the_lower_right(inputs, out, lse):
    if inputs.lower_right and inputs.cu_seq_q is None:
        out.neg_()


def is_under_load(inputs):
    return inputs.key.size(2) == stress.KEYS and inputs.query.size(1) == stress.HEADS


def one_tile_wrong_under_load(inputs, out, lse):
    if is_under_load(inputs):
        out[0, 1, 384:512] *= 1.03


def lse_wrong_under_load(inputs, out, lse):
    if is_under_load(inputs):
        lse += 0.01


_flips = itertools.cycle([0, 1])


def one_bit_varies_under_load(inputs, out, lse):
    if is_under_load(inputs):
        out.view(torch.int16)[0, 1, 5, 5] ^= next(_flips)


def launch_error(inputs, out, lse):
    raise RuntimeError("could not launch")


def test_each_variant_is_checked_once_and_leaves_no_trace(b200):
    tensors, random_state = qkv(), torch.get_rng_state()
    for _ in range(2):
        check(Inputs(*tensors), b200_attn.attention(*tensors))
    assert len(b200.launches) == PROBES + 2
    b200_attn.attention(*tensors, torch.zeros(9))
    assert len(b200.launches) == PROBES + MASKED_PROBES + 3
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (3, 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "fault",
    [
        zeros,
        last_row_off_by_3_percent,
        one_nan,
        lse_offset,
        wrong_when_causal,
        overflow_in_a_rescale,
        wrong_when_packed,
        wrong_at_the_lower_right,
        one_tile_wrong_under_load,
        lse_wrong_under_load,
        one_bit_varies_under_load,
        launch_error,
    ],
)
def test_a_fault_warns_and_sends_every_later_call_to_sdpa(b200, fault):
    b200.spoil, tensors = fault, qkv()
    with pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED for sm_100a/attention_bf16_d64"):
        out = b200_attn.attention(*tensors)
    assert torch.equal(out, F.scaled_dot_product_attention(*tensors))

    b200.launches.clear()
    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match="self-check"):
        b200_attn.attention(*qkv(head_dim=128))
    assert b200.launches == []


def test_the_narrow_variant_is_checked_before_the_plan_can_pick_it_and_is_not_raced(b200):
    narrow, tensors = "attention_bf16_d64_narrow", qkv(1, 4, 100)
    b200.times[narrow] = 2.0
    assert b200_attn.explain(*tensors, patched=True).kernel == f"sm_100a/{narrow}"
    assert b200.kernels.count(narrow) == PROBES // 2
    assert not admission.of(torch.device("cpu")).slower


def test_a_fault_of_the_narrow_variant_is_found(b200):
    b200.spoil = lambda inputs, out, lse: b200.kernels[-1].endswith("narrow") and out.neg_()
    with pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED for sm_100a/.*_narrow"):
        assert not b200_attn.explain(*qkv())


def test_a_failure_withdraws_the_variants_that_had_passed(b200):
    assert b200_attn.explain(*qkv())
    b200.spoil = lambda inputs, out, lse: out[lse.isneginf()].numel() and out.add_(1e-20)
    with pytest.warns(RuntimeWarning, match="masked"):
        assert not b200_attn.explain(*qkv(), torch.zeros(9))
    assert not b200_attn.explain(*qkv())


@pytest.mark.parametrize(
    ("arch", "variants"),
    [(100, ["masked", "masked", "sparse", "sparse"]), (90, ["masked"] * 3 + ["sparse"])],
)
def test_the_height_of_the_blocks_picks_the_variant_to_check(b200, monkeypatch, arch, variants):
    b200.arch = arch
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", "1")
    tensors, seen = qkv(), set()
    for rows, variant in zip((256, 512, 128, 64), variants, strict=True):
        blocks = {"block_mask": torch.tensor(True), "block_size": (rows, 128)}
        kernel = f"sm_{arch}a/attention_bf16_d64_{variant}"
        b200.launches.clear()
        assert b200_attn.explain(*tensors, **blocks).kernel == kernel
        assert bool(b200.launches) == (variant not in seen)
        seen.add(variant)
        b200_attn.attention(*tensors, **blocks)
        assert b200_attn.stats(reset=True).kernels == {kernel: 1}


FOR_THE_INDEX = {"bound_scores", "index_tiles"}
FOR_SOL = {"pool_blocks", "measure_blocks", "route_blocks"}
FOR_LISTS = {"list_blocks", *FOR_SOL}


@pytest.fixture
def undrawn(monkeypatch):
    """A plan depends on no values, and these would take seconds to draw at a whole GPU's sizes."""

    def empty(draw, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or draw.dtype)

    monkeypatch.setattr(probes.Draw, "normal", empty)


def plan_of(probe, **gpu):
    tensors = probe.query, probe.key, probe.value, probe.mask
    options = probe.causal, probe.scale, True, *(probe.pattern or ())
    preferences = {"tuning": probe.tuning, "precision": PRECISIONS[probe.precision]}
    preferences.update(pinned=True, least_density=probe.least_density, sol=probe.sol)
    return plan(*tensors, *options, **preferences, **gpu)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(("arch", "sm_count"), [(90, 132), (100, 148), (103, 160)])
def test_on_a_whole_gpu_the_probes_choose_their_variant_and_every_helper(b200, arch, sm_count):
    b200.arch, b200.sm_count = arch, sm_count
    built = [each for each in table.KERNELS if each.arch == arch]
    helpers = {each.name for each in built if each.features is None}
    for variant in (each for each in built if each.name.startswith("attention_bf16")):
        launched = set()
        for probe in probes.probes(torch.device("cpu"), table.VARIANTS[variant.index]):
            planned = plan_of(probe, arch=arch, sm_count=sm_count)
            assert planned.kernel == variant.index, probe.name
            launched.update(each.kernel for each in planned.launches)
        features = variant.features
        unused = {"list_sequences", "reset_tickets"}
        if not features.masked:
            unused = {"classify_mask_tiles", "order_jobs", "mark_keys", "choose_precision"}
            unused |= FOR_THE_INDEX | FOR_LISTS
        elif features.sparse:
            unused |= FOR_THE_INDEX | {"merge_splits"}
        else:
            unused |= FOR_LISTS | ({"mark_keys"} if features.precision == 0 else set())
        if "pairs" in features.tuning_name:
            unused.add("list_sequences")
        if features.head_dim != 128:
            unused |= FOR_SOL
        if features.precision == 0:
            unused |= FOR_EIGHT_BITS
        else:  # it takes no packed sequences, and no mask but one of keys
            unused |= {"list_sequences", "bound_scores"}
            unused |= {"classify_mask_tiles"} if features.sparse else set()
        # A dual call launches the exact kernel too.
        attention = {variant.name, variant.name.replace("_8bit_", "_")}
        assert launched == attention | helpers - unused


def test_a_fault_of_the_sparse_variant_is_found(b200):
    def ignores_empty_rows(inputs, out, lse):
        if inputs.block_mask is not None and inputs.block_size[0] <= 128:
            lse.nan_to_num_(neginf=0.0)

    b200.spoil = ignores_empty_rows
    inputs = Inputs(*qkv(1, 2, 200), block_mask=torch.eye(2, dtype=torch.bool))
    assert b200_attn.explain(*qkv(), torch.zeros(9))
    with pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED for sm_100a/.*_sparse"):
        check(inputs, b200_attn.attention(**inputs.arguments()))
    assert b200_attn.stats().served == 0


@pytest.mark.parametrize(
    ("arch", "switch", "is_checked"),
    [(100, "0", False), (103, "", True), (90, "", False), (90, "1", True)],
)
def test_the_switch(b200, monkeypatch, arch, switch, is_checked):
    b200.arch = arch
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", switch)
    assert b200_attn.explain(*qkv())
    assert len(b200.launches) == (PROBES if is_checked else 0)


def test_an_unchecked_variant_is_not_captured(b200, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(admission, "_is_capturing", lambda device: True)
        assert "graph capture" in b200_attn.explain(*qkv()).reason
    assert b200.launches == []
    assert b200_attn.explain(*qkv())
    monkeypatch.setattr(admission, "_is_capturing", lambda device: True)
    assert b200_attn.explain(*qkv())


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("could not load attention_bf16_d64: CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_running_out_of_memory_is_no_verdict(b200, error):
    def no_memory(inputs, out, lse):
        raise error

    b200.spoil, tensors = no_memory, qkv()
    assert torch.equal(b200_attn.attention(*tensors), F.scaled_dot_product_attention(*tensors))
    assert "too little free memory" in b200_attn.stats().rows[0].reason
    del b200.spoil
    b200.launches.clear()
    assert b200_attn.explain(*tensors)
    assert len(b200.launches) == PROBES


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [("could not launch", False), ("could not launch", True), ("CUBLAS_STATUS_ALLOC_FAILED", True)],
)
def test_the_warning_promises_sdpa_only_if_the_context_lives(b200, monkeypatch, error, is_lost):
    def spoil(inputs, out, lse):
        raise RuntimeError(error)

    def wait_for(device):
        if is_lost and b200.launches:
            raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr(errors, "wait_for", wait_for)
    b200.spoil = spoil
    with pytest.warns(RuntimeWarning, match=error) as caught:
        assert not b200_attn.explain(*qkv())
    warning = str(caught[0].message)
    assert ("SDPA" in warning, "must be restarted" in warning) == (not is_lost, is_lost)


def test_the_callers_own_error_is_not_laid_on_the_kernel(b200, monkeypatch):
    def wait_for(device):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(errors, "wait_for", wait_for)
    with pytest.raises(RuntimeError, match="device-side assert"):
        b200_attn.attention(*qkv())
    assert b200.launches == []


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(("arch", "sm_count"), [(90, 132), (100, 148), (103, 160)])
def test_the_call_of_video_size_gives_every_sm_many_items(monkeypatch, arch, sm_count):
    monkeypatch.setattr(devices, "find_gpu", lambda device: devices.Gpu("whole", arch, sm_count))
    for index, variant in table.variants_of(arch).items():
        probe = stress.probe(torch.device("cpu"), variant)
        planned = plan_of(probe, arch=arch, sm_count=sm_count)
        assert planned.kernel == index
        assert sm_count in [each.grid for each in planned.launches]
        assert planned.out[..., 0].numel() / 256 / sm_count > 5.9
        assert probe.key.size(2) > 60 * 128


def test_the_callers_autocast_and_default_device_do_not_reach_the_check(b200):
    tensors = qkv(dtype=torch.float16)
    with torch.autocast("cpu", dtype=torch.float16), torch.device("meta"), torch.inference_mode():
        assert b200_attn.explain(*tensors)
    assert len(b200.launches) == PROBES


def test_a_compiled_first_call_is_checked_while_tracing(b200):
    torch.compiler.reset()
    b200.spoil, tensors = zeros, qkv()
    compiled = torch.compile(b200_attn.attention, fullgraph=True, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED"):
        check(Inputs(*tensors), compiled(*tensors))


class Attend(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, query, key, value, mask):
        return self.function(query, key, value, mask, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("function", [b200_attn.attention, b200_attn.attention_with_lse])
@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_failure_stops_the_graphs_that_hold_the_op(b200, monkeypatch, how, function):
    torch.compiler.reset()
    tensors = as_transposed(normal(2, 4, 9, 64)), *qkv(2, 2, 9)[1:], normal(9)
    if how == "compiled":
        graph = torch.compile(Attend(function), fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(Attend(function), tensors).module()
    served = tree_leaves(graph(*tensors))

    b200.spoil = zeros
    with pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED"):
        if how == "compiled":
            b200_attn.explain(*qkv(head_dim=128))
        else:  # as in a new process, which loads the program
            as_in_a_new_process(monkeypatch)
            graph(*tensors)
    b200.launches.clear()
    results = tree_leaves(graph(*tensors))
    check(Inputs(*tensors, is_causal=True, enable_gqa=True), *results)
    assert [(x.stride(), x.dtype) for x in results] == [(x.stride(), x.dtype) for x in served]
    assert b200.launches == []
    assert all("self-check" in reason for reason in b200_attn.stats().reasons)
    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match="self-check"):
        graph(*tensors)
