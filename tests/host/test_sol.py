"""Sol-Attn's API, its fallback against float64, and the rule of the patches. No kernel runs."""

import importlib
import io
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import b200_attn
from b200_attn import _C, InvalidArgument, Sol
from b200_attn._core import sparsity
from b200_attn.integrations.flash_attn import flash_attn_func
from tests.support import sol_oracle
from tests.support.oracle import assert_rows_close, relative_l2
from tests.support.simulated_gpu import expected_sol
from tests.support.tensors import qkv

LENGTH = 600


def inputs(length=LENGTH, head_dim=128, **options):
    return qkv(1, 2, length, head_dim=head_dim, **options)


def long_inputs():
    return [torch.empty(1, 12, 32768, 128, dtype=torch.bfloat16)] * 3


def keys_mask():
    """A ragged start, a block with no live key, and a padded end."""
    mask = torch.ones(1, 1, 1, LENGTH, dtype=torch.bool)
    mask[..., :10] = mask[..., 128:200] = mask[..., 570:] = False
    return mask


def kernel_for_blocks(precision="exact"):
    blocks = {"block_mask": torch.ones(1, 1, dtype=torch.bool), "block_size": 64}
    return b200_attn.explain(*long_inputs(), **blocks, precision=precision).kernel


def sparse_shapes():
    rows = b200_attn.stats(reset=True).rows
    return [row.shape.partition("bfloat16 ")[2] for row in rows if "Sol" in row.shape]


@pytest.fixture
def short_calls(simulated_gpu, monkeypatch):
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", LENGTH)


class Layer(torch.nn.Module):
    def __init__(self, sparse=None):
        super().__init__()
        self.sparse = sparse

    def forward(self, q, k, v):
        if self.sparse is None:
            return F.scaled_dot_product_attention(q, k, v)
        return b200_attn.attention(q, k, v, sparse=self.sparse)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("tau", "sinks", "is_masked"),
    [(1.0, None, False), (0.3, range(120, 130), True), (2.0, range(-70, 0), True)],
)
def test_the_fallback_computes_the_oracle_s_function(dtype, tau, sinks, is_masked):
    q, (k, v) = (
        torch.randn(2, 4, LENGTH, 32, dtype=dtype),
        torch.randn(2, 2, 2, LENGTH, 32).to(dtype),
    )
    mask = None
    if is_masked:
        mask = keys_mask().repeat(2, 4, 1, 1)
        mask[1, 0] = False
        mask[1, 1, :, 300:400] = False
        k[:, :, 128:200] = v[:, :, 570:] = torch.nan
    options = {"scale": 0.4, "enable_gqa": True, "sparse": Sol(tau, sinks)}
    out, lse = b200_attn.attention_with_lse(q, k, v, mask, **options)
    tokens = sinks and range(sinks.start % LENGTH, sinks.stop or LENGTH)
    expected, expected_lse = expected_sol(q, k, v, mask, 0.4, tau, tokens)
    if dtype == torch.float64:
        torch.testing.assert_close(out, expected, rtol=0, atol=1e-12)
    else:
        assert_rows_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-3)
    assert b200_attn.stats().sparse == 1
    assert 0.2 < sol_oracle.routing(q[:1, :1], q[:1, 1:2], tau=tau)[0].float().mean() < 0.8


def test_the_op_can_leave_the_sinks_own_rows_sparse(simulated_gpu):
    tensors = inputs(head_dim=64)  # which is for the fallback
    setting = {"sol_tau": 1.0, "sink_start": 200, "sink_stop": 300, "dense_sink_rows": False}
    out, _ = torch.ops.b200_attn.attention(*tensors, **setting)
    assert_rows_close(out, expected_sol(*tensors, None, None, 1.0, range(200, 300), False)[0])
    assert b200_attn.stats().declined == 1


@pytest.mark.parametrize("length", [0, 1, 130])
def test_a_call_in_which_every_block_is_a_neighbour_or_a_sink_is_dense(length):
    q, k, v = torch.randn(3, length, 16)
    out = b200_attn.attention(q, k, v, sparse=Sol(9, range(min(length, 1))))
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v))


def test_the_fallback_s_memory_is_linear_in_the_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    tensors = torch.randn(3, 2048, 8)
    with Largest() as largest:
        b200_attn.attention(*tensors, sparse=Sol())
    assert largest.size <= 64 * (2048 + 32)


@pytest.mark.parametrize("precision", ["exact", "8bit"])
def test_a_served_call_gets_the_sparse_kernel_its_setting_and_a_row_in_stats(pinned_gpu, precision):
    tensors, mask = inputs(), keys_mask()
    options = {"sparse": Sol(0.5, range(-100, 0)), "precision": precision}
    out = b200_attn.attention(*tensors, mask.expand(-1, -1, LENGTH, -1), **options)
    assert_rows_close(out, expected_sol(*tensors, mask, None, 0.5, range(500, 600))[0])
    [kernel] = b200_attn.stats().kernels
    assert kernel == kernel_for_blocks(precision) and ("8bit" in kernel) == (precision == "8bit")
    assert sparse_shapes() == ["masked Sol tau=0.5 sinks=500:600"]
    assert b200_attn.explain(*long_inputs(), **options).kernel == kernel


def test_a_call_that_no_kernel_serves_is_sparse_all_the_same(simulated_gpu):
    tensors = inputs(head_dim=64)
    assert_rows_close(b200_attn.attention(*tensors, sparse=Sol()), expected_sol(*tensors)[0])
    reason = "the call is sparse, and the head size is not 128"
    assert b200_attn.stats().reasons == {reason: 1}
    assert b200_attn.explain(*tensors, sparse=Sol()).reason == reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_causal": True}, "is causal"),
        ({"attn_mask": causal_lower_right(9, 9)}, "is causal"),
        ({"attn_mask": torch.zeros(1, 9)}, "not a bool mask"),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.bool)}, "a row for each query"),
        ({"block_mask": torch.ones(1, 1, dtype=torch.bool)}, "block_mask"),
        ({"dropout_p": 0.1}, "dropout"),
        ({"query": torch.zeros(1, 2, 8, 64).bfloat16()}, "differ in length"),
        ({"sparse": Sol(sinks=range(5, 10))}, r"range\(5, 10\), but the call has only 9"),
        ({"sparse": Sol(sinks=range(-10, 0))}, r"range\(-10, 0\), but the call has only 9"),
    ],
)
def test_a_call_for_which_it_is_not_defined_is_refused(options, message):
    arguments = dict(zip(("query", "key", "value"), qkv(), strict=True), sparse=Sol()) | options
    for function in (b200_attn.attention, b200_attn.explain):
        with pytest.raises(InvalidArgument, match=message):
            function(**arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sol("1"), "tau must be a number"),
        (lambda: Sol(float("nan")), "tau must be finite"),
        (lambda: Sol(sinks=(0, 9)), "must be a range"),
        (lambda: Sol(sinks=range(0, 9, 2)), "consecutive"),
        (lambda: Sol(sinks=range(-3, 3)), "consecutive"),
        (lambda: b200_attn.attention(*qkv(), sparse="sol"), "must be a b200_attn.Sol"),
        (lambda: b200_attn.patch(sparse=True), 'must be "sol"'),
        (lambda: b200_attn.patch(sparse="sol", dense_steps=0), "whole process.*Pass sparse="),
        (lambda: b200_attn.patch(Layer(), sparse="sol", dense_steps=0), "Layer.*Pass sparse="),
        (lambda: b200_attn.patch(sparse=Sol()), "dense_steps=0"),
        (lambda: b200_attn.patch(Layer(), sparse=Sol()), "dense_steps=0"),
        (lambda: b200_attn.patch(sparse=Sol(), dense_steps=1.5), "share from 0.0 to 1.0"),
        (lambda: b200_attn.patch(sparse=Sol(), dense_steps=-1), "share from 0.0 to 1.0"),
        (lambda: b200_attn.patch(dense_steps=3), "without sparse"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((TypeError, InvalidArgument), match=message):
        make()


@pytest.mark.parametrize("head_dim", [128, 32], ids=["served", "declined"])
def test_one_graph_and_one_stored_program_suit_every_length(simulated_gpu, head_dim):
    torch.compiler.reset()
    layer, counter = Layer(Sol(0.5, range(-70, 0))), CompileCounter()
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    shapes = [{2: torch.export.Dim("length", min=100)}] * 3
    program = torch.export.export(layer, tuple(inputs(300, head_dim)), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    for length in (400, 530):
        tensors = inputs(length, head_dim)
        expected, _ = expected_sol(*tensors, None, None, 0.5, range(length - 70, length))
        assert_rows_close(compiled(*tensors), expected)
        assert_rows_close(loaded(*tensors), expected)
    assert counter.frame_count == 1
    assert b200_attn.stats().served == (4 if head_dim == 128 else 0)


def test_a_patch_makes_only_long_self_attention_sparse(simulated_gpu):
    simulated_gpu.computes = False
    q, k, v = qkv(1, 1, 12288, head_dim=128)
    is_key = torch.ones(1, 12288, dtype=torch.bool)
    b200_attn.patch(sparse=Sol(), dense_steps=0)
    F.scaled_dot_product_attention(q, k, v)
    F.scaled_dot_product_attention(q, k, v, is_key)
    flash_attn_func(*(each.transpose(1, 2) for each in (q, k, v)))
    assert b200_attn.stats(reset=True).sparse == 3
    assert b200_attn.explain(q, k, v, patched=True).kernel == kernel_for_blocks()

    F.scaled_dot_product_attention(*(each[:, :, 1:] for each in (q, k, v)))
    F.scaled_dot_product_attention(*(each[..., :64] for each in (q, k, v)))
    F.scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:])
    F.scaled_dot_product_attention(q, k, v, is_causal=True)
    F.scaled_dot_product_attention(q, k, v, is_key.bfloat16())
    flash_attn_func(*(each.transpose(1, 2) for each in (q, k, v)), return_lse=True)
    b200_attn.attention(q, k, v)
    assert (b200_attn.stats().served, b200_attn.stats().sparse) == (7, 0)


def test_a_ring_s_step_through_another_library_stays_dense(short_calls, install):
    install("flash 3")
    library, tensors = importlib.import_module("flash_attn_interface"), qkv(1, LENGTH, 1, 1, 128)
    with b200_attn.patch(libraries=True, sparse=Sol(), dense_steps=0):
        for with_lse in (True, False):
            library.flash_attn_func(*tensors, return_attn_probs=with_lse)
            assert b200_attn.stats(reset=True).sparse == (not with_lse)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_patched_call_that_is_declined_is_dense(short_calls, monkeypatch, compiled):
    def refuse(*arguments):
        raise OverflowError("beyond the limits")

    torch.compiler.reset()
    tensors, layer = inputs(), Layer()
    dense = layer(*tensors)
    b200_attn.patch(layer, sparse=Sol(), dense_steps=0)
    layer = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    assert_rows_close(layer(*tensors), expected_sol(*tensors)[0])
    assert sparse_shapes() == ["Sol tau=1"]
    monkeypatch.setattr(_C, "forward", refuse)
    assert torch.equal(layer(*tensors), dense)
    assert (b200_attn.stats().reasons, b200_attn.stats().sparse) == ({"beyond the limits": 1}, 0)


def test_of_several_patches_the_most_accurate_holds_and_a_pickle_keeps_its_own(short_calls):
    tensors, layer = inputs(), Layer()
    b200_attn.patch(layer, sparse=Sol(1.5, range(64)), dense_steps=0)
    for other, expected in (
        ({}, ["Sol tau=1.5 sinks=0:64"]),
        ({"sparse": Sol(2), "dense_steps": 0}, ["Sol tau=1.5 sinks=0:64"]),
        ({"sparse": Sol(0.5), "dense_steps": 0}, ["Sol tau=0.5 sinks=0:64"]),
        ({"sparse": False}, []),
    ):
        with b200_attn.patch(**other):
            layer(*tensors)
        assert sparse_shapes() == expected
    with (
        b200_attn.patch(sparse=Sol(sinks=range(9)), dense_steps=0),
        pytest.raises(InvalidArgument, match="different sinks"),
    ):
        layer(*tensors)

    pickle.loads(pickle.dumps(layer))(*tensors)
    assert sparse_shapes() == ["Sol tau=1.5 sinks=0:64"]
    b200_attn.patch(layer, sparse=False)
    pickle.loads(pickle.dumps(layer))(*tensors)
    assert sparse_shapes() == []


class Pipeline:
    """As much of a diffusers pipeline as a patch looks at."""

    class Attention(Layer):
        def forward(self, x):
            return super().forward(x, x, x)

    class Transformer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(Pipeline.Attention() for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    def __init__(self):
        self.components = {"transformer": self.Transformer()}
        self.scheduler = SimpleNamespace(step_index=None, timesteps=range(12))

    def sparse_calls(self, x):
        for step in self.scheduler.timesteps:
            self.scheduler.step_index = step or None
            self.components["transformer"](x)
            yield b200_attn.stats(reset=True).sparse


@pytest.mark.parametrize("how", ["blocks", "in place", "before the patch", "after it"])
def test_a_compiled_pipeline_follows_the_steps_in_few_graphs(short_calls, simulated_gpu, how):
    torch.compiler.reset()
    simulated_gpu.computes = False
    pipeline, counter = Pipeline(), CompileCounter()
    model = pipeline.components["transformer"]
    options = {"backend": counter, "fullgraph": True, "dynamic": False}
    if how == "before the patch":
        pipeline.components["transformer"] = torch.compile(model, **options)
    b200_attn.patch(pipeline, sparse=Sol())
    if how == "after it":
        pipeline.components["transformer"] = torch.compile(model, **options)
    for module in {"blocks": model.blocks, "in place": [model]}.get(how, ()):
        module.compile(**options)
    assert list(pipeline.sparse_calls(inputs()[0])) == [0] * 3 + [2] * 9
    assert 2 <= counter.frame_count <= (4 if how == "blocks" else 2)


@pytest.mark.parametrize("sparse", [None, Sol()], ids=["patch", "argument"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_call_that_a_gradient_may_be_taken_of_is_dense(short_calls, sparse, reentrant):
    tensors, layer = inputs(requires_grad=True), Layer(sparse)
    dense = F.scaled_dot_product_attention(*(each.detach().double() for each in tensors))
    b200_attn.patch(layer, sparse=Sol(), dense_steps=0)
    if reentrant is None:
        out = layer(*tensors)
    else:
        out = checkpoint(layer, *tensors, use_reentrant=reentrant)
    assert_rows_close(out.detach(), dense)
    assert b200_attn.stats().sparse == 0
    with torch.no_grad():
        assert relative_l2(layer(*tensors), dense) > 0.1
