"""`precision` through the public API: patches, graphs, the compiler, and the first-use check."""

import io
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn._selfcheck import admission
from b200_attn.integrations.flash_attn import flash_attn_func
from b200_attn.integrations.sageattention import sageattn
from tests.support.gpu import assert_same_bits, normal, run_module
from tests.support.oracle import relative_l2
from tests.support.simulated_gpu import as_in_a_new_process

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("has_eight_bits")]

HEADS, LENGTH = 4, 66_000  # enough for 8 bits to pay, also with a block mask
BLOCKS = math.ceil(LENGTH / 128)
# On normal inputs 8 bits are about 4% from the exact result. Less would mean that they did not run.
LEAST_DISTANCE, MOST_DISTANCE = 0.01, 0.06


@pytest.fixture(autouse=True)
def _compiled_anew_and_unpatched():
    torch.compiler.reset()
    yield
    b200_attn.unpatch()


def tensors(length=LENGTH):
    inputs = normal(1, HEADS, length, length)
    return inputs.query, inputs.key, inputs.value


def eight_bit(*arguments, **options):
    return b200_attn.attention(*arguments, **options, precision="8bit")


def counts():
    """The calls since the last time: in 8 bits, and exact."""
    stats = b200_attn.stats(reset=True)
    in_eight_bits = sum(calls for name, calls in stats.kernels.items() if "8bit" in name)
    return in_eight_bits, stats.served - in_eight_bits


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Attention(), Attention()

    def forward(self, *inputs):
        return self.first(*inputs), self.second(*inputs)


def kept_keys(inputs):
    return replace(inputs, attn_mask=torch.arange(LENGTH, device="cuda")[None] < LENGTH - 300)


def with_blocks(inputs):
    kept = torch.rand(HEADS, BLOCKS, BLOCKS, device="cuda") < 0.6
    return replace(inputs, block_mask=kept | torch.eye(BLOCKS, dtype=torch.bool, device="cuda"))


def grouped(inputs):
    return replace(inputs, key=inputs.key[:, :2], value=inputs.value[:, :2], enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("change", [replace, kept_keys, with_blocks, grouped])
def test_explain_names_the_8_bit_kernel_whose_result_is_near_the_exact_one(change, dtype):
    arguments = change(normal(1, HEADS, LENGTH, LENGTH, dtype=dtype)).arguments()
    exact, exact_lse = b200_attn.attention_with_lse(**arguments)
    kernel = b200_attn.explain(**arguments, precision="8bit").kernel
    b200_attn.stats(reset=True)
    out, lse = b200_attn.attention_with_lse(**arguments, precision="8bit")
    assert "8bit" in kernel and b200_attn.stats().kernels == {kernel: 1}
    assert (out.dtype, out.stride()) == (exact.dtype, exact.stride())
    assert LEAST_DISTANCE < relative_l2(out, exact.double()) < MOST_DISTANCE
    assert (lse - exact_lse).abs().max() < 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda: normal(1, HEADS, LENGTH, 77),
        lambda: normal(1, HEADS, LENGTH, LENGTH, head_dim=64),
        lambda: normal(1, HEADS, LENGTH, LENGTH, is_causal=True),
        lambda: normal(1, HEADS, LENGTH, LENGTH, attn_mask=torch.randn(1, LENGTH, device="cuda")),
    ],
    ids=["few keys", "head size 64", "causal", "additive mask"],
)
def test_what_8_bits_do_not_serve_has_the_exact_call_s_bits(make):
    arguments = make().arguments()
    assert b200_attn.explain(**arguments, precision="8bit") == b200_attn.explain(**arguments)
    assert_same_bits(eight_bit(**arguments), b200_attn.attention(**arguments))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_an_exact_patch_keeps_a_layer_and_a_step_exact(is_compiled):
    inputs, model = tensors(), Model()
    exact, rounded = b200_attn.attention(*inputs), eight_bit(*inputs)
    b200_attn.patch(model, precision="8bit")
    b200_attn.patch(model.first, precision="exact")
    step = torch.compile(model, fullgraph=True) if is_compiled else model
    counts()
    for _ in range(3):
        assert_same_bits(step(*inputs), (exact, rounded))
        with b200_attn.patch(precision="exact"):
            assert_same_bits(step(*inputs), (exact, exact))
    assert counts() == (3, 9)


def test_one_compiled_graph_serves_lengths_on_both_sides_of_the_rule():
    compiled = torch.compile(eight_bit, fullgraph=True, dynamic=True)
    long, short = tensors(), tensors(300)
    assert_same_bits(compiled(*long), eight_bit(*long))
    counts()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(*short), b200_attn.attention(*short))
    assert counts() == (0, 2)


def test_a_cuda_graph_reads_new_inputs_and_keeps_its_precision():
    inputs, graph = tensors(), torch.cuda.CUDAGraph()
    with b200_attn.patch(precision="8bit"):
        F.scaled_dot_product_attention(*inputs)
        counts()
        with torch.cuda.graph(graph):
            out = F.scaled_dot_product_attention(*inputs)
    assert counts() == (1, 0)
    for factor in (3, 0.1):
        for each in inputs:
            each.normal_().mul_(factor)
        graph.replay()
        assert_same_bits(out, eight_bit(*inputs))


def test_an_exported_program_keeps_each_layer_s_precision():
    inputs, model, file = tensors(), Model(), io.BytesIO()
    b200_attn.patch(model.first, precision="exact")
    with b200_attn.patch(model, precision="8bit"), b200_attn.keep_in_export():
        torch.export.save(torch.export.export(model, inputs), file)
    counts()
    file.seek(0)
    results = torch.export.load(file).module()(*inputs)
    assert counts() == (1, 1)
    assert_same_bits(results, (b200_attn.attention(*inputs), eight_bit(*inputs)))


@pytest.mark.parametrize(
    ("function", "options"), [(flash_attn_func, {}), (sageattn, {"tensor_layout": "NHD"})]
)
def test_a_look_alike_is_exact_unless_asked(function, options):
    inputs = tensors()
    for asked, attend in (({}, b200_attn.attention), ({"precision": "8bit"}, eight_bit)):
        out = function(*(each.transpose(1, 2) for each in inputs), **options, **asked)
        assert_same_bits(out.transpose(1, 2), attend(*inputs))


@pytest.mark.filterwarnings("error:b200_attn. KERNEL SELF-CHECK")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("change", [replace, kept_keys, with_blocks])
def test_the_self_check_admits_it_within_its_memory(change, dtype, monkeypatch, record_property):
    arguments = change(normal(1, HEADS, LENGTH, LENGTH, dtype=dtype)).arguments()
    as_in_a_new_process(monkeypatch)
    monkeypatch.setenv(admission.SWITCH, "1")
    assert b200_attn.explain(**arguments)
    before = torch.cuda.memory_allocated()
    torch.cuda.empty_cache()  # a cached block may be larger than what is asked for
    torch.cuda.reset_peak_memory_stats()
    kernel = b200_attn.explain(**arguments, precision="8bit").kernel
    mebibytes = (torch.cuda.max_memory_allocated() - before) / 2**20
    record_property("figure", f"the self-check of {kernel}: {mebibytes:.0f} MiB")
    assert "8bit" in kernel
    assert mebibytes <= 256


def test_bench_names_the_kernel():
    shape = "1,12,16384,16384,128"
    report = run_module("b200_attn", "bench", "--precision", "8bit", "--shape", shape)
    assert "b200_attn, exact" in report and "attention_bf16_d128_8bit" in report
