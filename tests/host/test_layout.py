"""Under a patch the output has SDPA's layout, so every `.view` of it works as it did."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import b200_attn
from b200_attn import _torch
from tests.support.layouts import LAYOUTS, significant_strides
from tests.support.oracle import assert_rows_close
from tests.support.tensors import normal

SDPA = F.scaled_dot_product_attention
FLASH = SDPBackend.FLASH_ATTENTION

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@pytest.fixture(autouse=True)
def _cpu_backends(monkeypatch):
    """The CPU's flash backend allocates its output as cuDNN does, and not as the GPU's flash."""
    choose = _torch.choose_sdpa_backend

    def renamed(*args, **kwargs):
        backend = choose(*args, **kwargs)
        return int(SDPBackend.CUDNN_ATTENTION) if backend == int(FLASH) else backend

    monkeypatch.setattr(_torch, "choose_sdpa_backend", renamed)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_strides_are_sdpa_s(layout, compiled):
    torch.compiler.reset()
    tensors, attend = LAYOUTS[layout]("cpu"), b200_attn.sdpa
    if compiled:
        attend = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with b200_attn.strict():
        out = attend(*tensors)
    assert significant_strides(out) == significant_strides(SDPA(*tensors))
    assert_rows_close(out, SDPA(*(each.double() for each in tensors)))


# How each of the GPU's backends allocates its output, in PyTorch's source.
ALLOCATIONS = {
    FLASH: lambda query: torch.empty_like(query.transpose(1, 2)).transpose(1, 2),
    SDPBackend.CUDNN_ATTENTION: torch.empty_like,
    SDPBackend.EFFICIENT_ATTENTION: lambda query: torch.empty(
        query.transpose(1, 2).shape
    ).transpose(1, 2),
}


@pytest.mark.parametrize("backend", ALLOCATIONS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("sizes", [(2, 3, 4), (1, 3, 4), (2, 1, 4)], ids=str)
def test_the_strides_are_each_gpu_backend_s_for_any_order_of_strides(monkeypatch, backend, sizes):
    monkeypatch.setattr(_torch, "choose_sdpa_backend", lambda *args, **kwargs: int(backend))
    memory, key = normal(2**14), normal(*sizes, 64)
    for strides in itertools.product([0, 64, 256, 1024], repeat=3):
        query = memory.as_strided((*sizes, 64), (*strides, 1))
        expected = significant_strides(ALLOCATIONS[backend](query))
        with b200_attn.strict():
            first = b200_attn.sdpa(query, key, key)
        assert significant_strides(first) == expected, strides
        assert torch.equal(first, b200_attn.attention(query, key, key))


def test_the_efficient_backend_s_output_can_be_viewed_by_token(monkeypatch):
    efficient = int(SDPBackend.EFFICIENT_ATTENTION)  # which the CPU lacks
    monkeypatch.setattr(_torch, "choose_sdpa_backend", lambda *args, **kwargs: efficient)
    tensors = LAYOUTS["packed"]("cpu")
    by_token = b200_attn.sdpa(*tensors).transpose(1, 2).view(2, 130, -1)
    assert torch.equal(by_token, b200_attn.attention(*tensors).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("layout", ["packed", "transposed", "fused"])
def test_a_compiled_graph_holds_nothing_but_the_op_where_the_layouts_agree(layout):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    torch.compile(b200_attn.sdpa, dynamic=True, backend=backend)(*LAYOUTS[layout]("cpu"))
    operators = {str(node.target) for node in graphs[-1].graph.nodes if node.op == "call_function"}
    assert operators == {"b200_attn.attention.default", "<built-in function getitem>"}


def test_a_mask_that_sdpa_cannot_choose_a_backend_for_is_served():
    tensor, mask = normal(1, 2, 300, 64), torch.arange(300) < 200
    with b200_attn.strict():
        out = b200_attn.sdpa(tensor, tensor, tensor, mask)
    assert_rows_close(out, SDPA(*[tensor.double()] * 3, mask[None]))
