"""Times SDPA with and without `patch()`, replayed from CUDA graphs, as when the host runs ahead."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import b200_attn
from benchmarks import baselines
from benchmarks.baselines import Call
from tests.support.oracle import Inputs, check, sample_rows

STOCK, PATCHED, KERNEL = "SDPA", "patched", "kernel"
CALLS_PER_GRAPH = 4


def as_graph(call: Call) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return graph.replay


def warm_up(inputs: Inputs) -> None:
    """Checks the kernel's output against float64, and lets cuDNN make its plan."""
    with b200_attn.strict():
        out = baselines.ours(inputs)()
    check(inputs, out, rows=sample_rows(inputs.query.size(2), inputs.query.device, count=8))
    baselines.sdpa(inputs)()


def contenders(inputs: Inputs) -> dict[str, Callable[[], None]]:
    """A graph for each. Where the patch leaves the call to SDPA, the kernel has one of its own."""
    graphs = {STOCK: as_graph(baselines.sdpa(inputs))}
    with b200_attn.patch():
        graphs[PATCHED] = as_graph(lambda: F.scaled_dot_product_attention(**inputs.arguments()))
    if b200_attn.explain(**inputs.arguments(), patched=True).reason is not None:
        with b200_attn.strict():
            graphs[KERNEL] = as_graph(baselines.ours(inputs))
    return graphs


def summary(graph_ms: dict[str, float]) -> dict:
    """Of a race between the `contenders`."""
    return {
        "us": {name: 1000 * ms / CALLS_PER_GRAPH for name, ms in graph_ms.items()},
        "speedup": graph_ms[STOCK] / graph_ms[PATCHED],
        "kernel_speedup": graph_ms[STOCK] / graph_ms.get(KERNEL, graph_ms[PATCHED]),
        "left_to_sdpa": KERNEL in graph_ms,
    }
