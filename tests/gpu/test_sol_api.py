"""Sol-Attn through the public functions: graphs, compile, export, 8 bits and patched pipelines."""

import io

import pytest
import torch

import b200_attn
from b200_attn import Sol
from tests.support import sol_oracle
from tests.support.oracle import assert_rows_close, relative_l2
from tests.support.simulated_gpu import expected_sol
from tests.support.video_inputs import video

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SOL = Sol(1.2, range(-100, 0))


def inputs(length, heads=2):
    """Each block of keys, and of queries, leans one way or the other along one direction. So no
    score lies near the threshold, where rounding could flip a block.
    """
    q, k, v = torch.randn(3, 1, heads, length, 128, device=DEVICE)
    leans = torch.rand(2, 1, heads, -(-length // 64), device=DEVICE).argsort() % 4 == 0
    q[..., 0], k[..., 0] = (6.0 * leans - 3).repeat_interleave(64, -1)[..., :length]
    return [each.bfloat16() for each in (q, k, v)]


def expected(q, k, v, keys=None):
    sinks = range(q.size(2) - 100, q.size(2))
    kept, margin = sol_oracle.routing(q, k, tau=SOL.tau, sinks=sinks, keys=keys)
    assert margin.abs().min() > 0.1 and kept.float().mean() < 0.8
    return sol_oracle.attention(q, k, v, kept, keys=keys)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return b200_attn.attention(q, k, v, sparse=SOL)


@pytest.fixture(autouse=True)
def _unpatched():
    b200_attn.stats(reset=True)
    yield
    b200_attn.unpatch()


def test_a_call_with_padding_gives_the_output_and_the_lse_and_is_explained():
    q, k, v = inputs(2000)
    keys = torch.arange(2000, device=DEVICE) < 1950
    out, lse = b200_attn.attention_with_lse(q, k, v, keys[None], sparse=SOL)
    expected_out, expected_lse = expected(q, k, v, keys)
    assert_rows_close(out, expected_out)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-3)
    [row] = b200_attn.stats().rows
    assert row.shape.endswith("masked Sol tau=1.2 sinks=1900:2000")
    assert row.kernel == b200_attn.explain(q, k, v, keys[None], sparse=SOL).kernel


@pytest.mark.usefixtures("has_eight_bits")
def test_a_long_call_runs_in_8_bits():
    tensors = video(12, 32768, (30, 52))
    exact = b200_attn.attention(*tensors, sparse=Sol()).double()
    out = b200_attn.attention(*tensors, sparse=Sol(), precision="8bit")
    assert sorted("8bit" in kernel for kernel in b200_attn.stats().kernels) == [False, True]
    assert 0.005 < relative_l2(out, exact) < 0.06
    assert relative_l2(b200_attn.attention(*tensors), exact) > 0.12


def test_a_cuda_graph_routes_anew_in_each_replay():
    tensors, layer, graph = inputs(2000), Layer(), torch.cuda.CUDAGraph()
    layer(*tensors)
    with torch.cuda.graph(graph):
        out = layer(*tensors)
    for tensor, new in zip(tensors, inputs(2000), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_rows_close(out, expected(*tensors)[0])


def test_one_compiled_graph_and_one_exported_program_suit_every_length():
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*inputs(1000))
    shapes = [{2: torch.export.Dim("length", min=100)}] * 3
    program = torch.export.export(Layer(), tuple(inputs(1000)), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    tensors = inputs(1500)
    eager = Layer()(*tensors)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*tensors), eager)
    assert torch.equal(torch.export.load(file).module()(*tensors), eager)
    assert b200_attn.stats().sparse == 4


def test_the_op_can_leave_the_sinks_own_rows_sparse_as_nvidia_s_function_does():
    tensors, sinks = inputs(2000), range(500, 700)
    setting = {"sol_tau": SOL.tau, "sink_start": sinks.start, "sink_stop": sinks.stop}
    out, _ = torch.ops.b200_attn.attention(*tensors, **setting, dense_sink_rows=False)
    assert_rows_close(out, expected_sol(*tensors, None, None, SOL.tau, sinks, False)[0])


@pytest.fixture
def pipelines():
    pytest.importorskip("diffusers")
    from tests.support import sol_pipelines

    return sol_pipelines


@pytest.mark.parametrize("name", ["Wan", "HunyuanVideo", "HunyuanVideo 1.5", "LTX-2", "MiniMax-H3"])
def test_a_tiny_pipeline_of_each_known_model(pipelines, monkeypatch, name):
    pipelines.make_short_calls_sparse(monkeypatch)
    tiny = pipelines.build(name, DEVICE)
    b200_attn.patch(tiny.pipeline, sparse="sol")
    tiny.check(steps=3, dense=1)


@pytest.mark.usefixtures("has_eight_bits")
def test_wan_at_a_real_length_in_8_bits_with_compiled_blocks_and_twice(pipelines):
    tiny = pipelines.build("Wan", DEVICE, side=1680, heads=12)
    tiny.pipeline.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
    b200_attn.patch(tiny.pipeline, sparse="sol", dense_steps=1, precision="8bit")
    tiny.check(steps=3, dense=1)
    tiny.generate(3)
    rows = [row for row in b200_attn.stats().rows if "Sol" in row.shape]
    assert [("8bit" in row.kernel, row.calls) for row in rows] == [(True, 8)]
