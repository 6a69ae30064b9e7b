"""torch.compile and torch.export, with the launch simulated."""

import io
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import b200_attn
from tests.support.oracle import Inputs, check
from tests.support.sparse import check_varlen, coin_blocks, pack
from tests.support.tensors import as_transposed, normal, qkv

LENGTHS = (30, 77, 200)
_LAYOUTS = {
    "packed": lambda length: qkv(2, 3, length),
    "transposed": lambda length: [as_transposed(each) for each in qkv(2, 3, length)],
    "fused": lambda length: normal(2, length, 3, 3, 64).permute(2, 0, 3, 1, 4).unbind(),
    "3d": lambda length: [each[0] for each in qkv(1, 3, length)],
    "5d_broadcast": lambda length: [normal(2, 3, heads, length, 64) for heads in (4, 1, 1)],
}


@pytest.fixture
def compiler():
    """Compiles as users are told to, and counts the compilations.

    One that starts over, as on meeting a float argument, adds to `frame_count` twice.
    """
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    counter.compilations = set()

    def backend(graph, inputs):
        counter.compilations.add(torch._guards.CompileContext.current_compile_id())
        return counter(graph, inputs)

    counter.compile = torch.compile(fullgraph=True, dynamic=True, backend=backend)
    return counter


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_one_graph_serves_every_length(simulated_gpu, compiler, layout):
    compiled = compiler.compile(b200_attn.attention_with_lse)
    for length in LENGTHS:
        inputs = Inputs(*_LAYOUTS[layout](length), torch.rand(1, length) > 0.2, True, scale=0.2)
        with b200_attn.strict():
            check(inputs, *compiled(**inputs.arguments()))
    assert len(compiler.compilations) == 1
    assert b200_attn.stats().served == len(LENGTHS)


def test_a_constant_scale_does_not_make_the_compiler_start_over(simulated_gpu, compiler):
    compiled = compiler.compile(lambda *tensors: b200_attn.attention(*tensors, scale=0.05))
    tensors = qkv(2, 3, LENGTHS[0])
    assert torch.equal(compiled(*tensors), b200_attn.attention(*tensors, scale=0.05))
    assert compiler.frame_count == 1


def test_inductor_agrees_with_eager_on_values_and_strides(simulated_gpu):
    torch.compiler.reset()
    compiled = torch.compile(b200_attn.attention, fullgraph=True, dynamic=True)
    for length in LENGTHS:
        tensors = _LAYOUTS["fused"](length)
        out, eager = compiled(*tensors), b200_attn.attention(*tensors)
        assert torch.equal(out, eager)
        assert out.stride() == eager.stride()


def test_autocast_and_grouped_heads(simulated_gpu, compiler):
    tensors = [normal(1, heads, 30, 64, dtype=torch.float32) for heads in (4, 2, 2)]
    tensors.append(normal(30, 30, dtype=torch.float32))
    with b200_attn.strict(), torch.autocast("cpu", dtype=torch.bfloat16):
        out = compiler.compile(b200_attn.attention)(*tensors, enable_gqa=True)
    check(Inputs(*(each.bfloat16() for each in tensors), enable_gqa=True), out)


@pytest.mark.parametrize("function", [b200_attn.attention, b200_attn.attention_with_lse])
def test_the_fallback_is_one_graph_too_and_strict_is_honoured(compiler, function):
    compiled = compiler.compile(function)
    for length in LENGTHS:
        tensors = qkv(2, 3, length)
        results = compiled(*tensors, is_causal=True)
        check(Inputs(*tensors, is_causal=True), *torch.utils._pytree.tree_leaves(results))
    assert len(compiler.compilations) == 1
    assert list(b200_attn.stats().reasons) == [b200_attn.explain(*tensors).reason]

    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match="cpu"):
        compiled(*tensors, is_causal=True)
    compiled(*tensors, is_causal=True)
    assert len(compiler.compilations) == 2


@pytest.mark.parametrize(
    ("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)]
)
def test_causal_bias_objects(simulated_gpu, compiler, make_bias, diagonal):
    tensors = qkv(1, 2, 5, 8)
    out = compiler.compile(b200_attn.attention)(*tensors, make_bias(5, 8))
    check(Inputs(*tensors, torch.ones(5, 8, dtype=torch.bool).tril(diagonal)), out)


def test_export_keeps_the_op_and_the_length_symbolic(simulated_gpu):
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            return b200_attn.attention(query, key, value)

    shapes = [{2: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(Model(), tuple(qkv(2, 3, 30)), dynamic_shapes=shapes)
    assert "b200_attn.attention" in str(program.graph)
    tensors = qkv(2, 3, 77)
    check(Inputs(*tensors), program.module()(*tensors))


def sparse_inputs(q_len, kv_len, head_dim=64, size=(128, 64), **options):
    inputs = Inputs(*qkv(2, 3, q_len, kv_len, head_dim, **options))
    return replace(inputs, block_mask=coin_blocks(inputs, size), block_size=size)


_SPARSE_LENGTHS = (520, 400), (130, 333), (256, 128)
_PACKED_LENGTHS = (
    ([9, 0, 30, 7], [5, 8, 40, 0]),
    ([70, 3], [70, 3]),
    ([4] * 9, [6] * 9),
)
served_or_declined = pytest.mark.parametrize("head_dim", [64, 32], ids=["served", "declined"])


@served_or_declined
def test_one_graph_serves_every_block_mask(simulated_gpu, compiler, head_dim):
    compiled = compiler.compile(b200_attn.attention_with_lse)
    for lengths in _SPARSE_LENGTHS:
        inputs = replace(sparse_inputs(*lengths, head_dim), is_causal=True)
        check(inputs, *compiled(**inputs.arguments()))
    assert len(compiler.compilations) == 1
    assert b200_attn.stats().served == (3 if head_dim == 64 else 0)


def test_a_graph_follows_a_new_block_size(simulated_gpu, compiler):
    compiled = compiler.compile(b200_attn.attention)
    for size in (64, 128):
        inputs = sparse_inputs(300, 400, size=(size, size))
        with b200_attn.strict():
            check(inputs, compiled(**inputs.arguments() | {"block_size": size}))


@served_or_declined
def test_a_graph_names_the_expected_shape_when_it_runs(simulated_gpu, compiler, head_dim):
    compiled = compiler.compile(b200_attn.attention)
    arguments = sparse_inputs(520, 400, head_dim).arguments()
    compiled(**arguments)
    wrong = torch.ones(2, 3, 5, 8, dtype=torch.bool)
    with pytest.raises(b200_attn.InvalidArgument, match=r"broadcast to \[2, 3, 5, 7\]"):
        compiled(**arguments | {"block_mask": wrong})


@served_or_declined
def test_one_graph_serves_any_sequences(simulated_gpu, compiler, head_dim):
    compiled = compiler.compile(b200_attn.attention_varlen)
    for lengths in _PACKED_LENGTHS:
        arguments = pack(*lengths, kv_heads=2, head_dim=head_dim)
        results = compiled(*arguments, is_causal=True, return_lse=True)
        check_varlen(arguments, *results, is_causal=True)
    assert len(compiler.compilations) == 1
    assert b200_attn.stats().served == (3 if head_dim == 64 else 0)


def test_strict_mode_stops_compiled_block_masks_and_sequences(compiler):
    with b200_attn.strict():
        with pytest.raises(b200_attn.UnsupportedAttention, match="cpu"):
            compiler.compile(b200_attn.attention)(**sparse_inputs(200, 200).arguments())
        with pytest.raises(b200_attn.UnsupportedAttention, match="cpu"):
            compiler.compile(b200_attn.attention_varlen)(*pack([5, 9], [7, 3]))


def test_compiled_block_masks_and_sequences_have_eagers_gradients(simulated_gpu, compiler):
    sparse, packed = sparse_inputs(200, 130, requires_grad=True), pack([5, 0, 9], [7, 2, 3])
    leaves = [sparse.query, sparse.key, sparse.value, *(x.requires_grad_() for x in packed[:3])]

    def loss(sparse, packed):
        out, lse = b200_attn.attention_varlen(*packed, return_lse=True)
        return b200_attn.attention(**sparse).square().sum() + out.square().sum() + lse.sum()

    actual, expected = (
        torch.autograd.grad(function(sparse.arguments(), tuple(packed)), leaves)
        for function in (compiler.compile(loss), loss)
    )
    torch.testing.assert_close(actual, expected)


def export_and_reload(function, example, dynamic_dims):
    """The module of an exported program that has been saved and loaded."""

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in dynamic_dims)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), example, dynamic_shapes=(shapes,)), file)
    return torch.export.load(file).module()


@served_or_declined
def test_an_exported_program_takes_other_block_masks(simulated_gpu, head_dim):
    def attend(query, key, value, blocks):
        return b200_attn.attention(query, key, value, block_mask=blocks, block_size=(128, 64))

    first, second = (sparse_inputs(*lengths, head_dim) for lengths in _SPARSE_LENGTHS[:2])
    example, tensors = ((x.query, x.key, x.value, x.block_mask) for x in (first, second))
    module = export_and_reload(attend, example, [[2], [2], [2], [2, 3]])
    check(second, module(*tensors))
    assert b200_attn.stats().served == (1 if head_dim == 64 else 0)


@served_or_declined
def test_an_exported_program_takes_other_sequences(simulated_gpu, head_dim):
    def attend(*tensors):
        return b200_attn.attention_varlen(*tensors, 70, 70, is_causal=True, return_lse=True)

    first, second = (pack(*lengths, head_dim=head_dim) for lengths in _PACKED_LENGTHS[:2])
    module = export_and_reload(attend, first[:5], [[0]] * 5)
    check_varlen(second, *module(*second[:5]), is_causal=True)
    assert b200_attn.stats().served == (1 if head_dim == 64 else 0)
