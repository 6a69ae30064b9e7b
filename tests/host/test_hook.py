"""What can go wrong with hooks beneath SDPA's name. The launch is simulated."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import b200_attn
from b200_attn._selfcheck import admission, race
from tests.support.launcher import ROOT
from tests.support.oracle import Inputs, check
from tests.support.tensors import qkv

SDPA = F.scaled_dot_product_attention
SDPA_OP = torch.ops.aten.scaled_dot_product_attention.default

pytestmark = pytest.mark.usefixtures("simulated_gpu")

_PRELUDE = """
import sys, pytest, torch, b200_attn
from tests.support.simulated_gpu import SimulatedGpu
SimulatedGpu().install(pytest.MonkeyPatch())
x = torch.ones(1, 2, 9, 64, dtype=torch.bfloat16)

def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)

def served(function):
    function(x)
    return b200_attn.stats(reset=True).served
"""


class Model(torch.nn.Module):
    def forward(self, *tensors):
        return SDPA(*tensors)


@pytest.fixture(autouse=True)
def _compiled_anew():
    torch.compiler.reset()


def in_a_new_process(program, **variables):
    command = sys.executable, "-c", _PRELUDE + program
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, timeout=300)


def test_the_compiler_s_disk_cache_follows_the_patch(tmp_path, monkeypatch):
    """Dynamo's graph is its key, so the dispatcher must not serve what Dynamo has passed on."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for attend, is_seen in ((Model(), True), (lambda *tensors: SDPA_OP(*tensors), False)):
        for is_patched in (True, False, True):
            torch.compiler.reset()  # which leaves the disk alone
            if is_patched:
                b200_attn.patch()
            torch.compile(attend, fullgraph=True)(*qkv())
            b200_attn.unpatch()
            assert b200_attn.stats(reset=True).served == (is_patched and is_seen)


def test_export_still_decomposes_sdpa():
    b200_attn.patch().remove()
    for key in ("CPU", "CUDA"):
        assert not SDPA_OP.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
    program = torch.export.export(Model(), tuple(qkv())).run_decompositions()
    assert "scaled_dot_product" not in str(program.graph)


def test_patches_come_and_go_beside_another_thread_s_calls():
    tensors, is_over = qkv(head_dim=8), threading.Event()
    expected = SDPA(*tensors)

    def attend_throughout():
        while not is_over.is_set():
            assert torch.equal(SDPA(*tensors), expected)

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(attend_throughout)
        for _ in range(1000):
            b200_attn.patch().remove()
        is_over.set()
        calls.result()
    # A kernel that is taken out fails an assertion of torch's in one call of about 25.
    assert SDPA_OP.has_kernel_for_dispatch_key(torch.DispatchKey.BackendSelect)


@pytest.mark.timeout(60)
def test_the_self_check_races_pytorch_s_kernel_under_a_patch(simulated_gpu, monkeypatch):
    def compare(ours, theirs):
        theirs()
        return race.Outcome(0.9, 0.9)

    monkeypatch.setenv(admission.SWITCH, "1")
    monkeypatch.setattr(race, "compare", compare)
    with b200_attn.patch():
        SDPA(*qkv())
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)


def test_a_fallback_is_not_taken_back_by_a_patch(real_speed_rule):
    with b200_attn.patch():
        b200_attn.attention(*qkv(head_dim=72))
        b200_attn.sdpa(*qkv())
    assert b200_attn.stats().declined == 2


@pytest.mark.parametrize("attend", [SDPA, b200_attn.attention, b200_attn.sdpa])
def test_a_declined_call_compiles_inside_a_checkpoint(attend):
    def step(*tensors):
        return checkpoint(attend, *tensors, use_reentrant=False)

    tensors = qkv(head_dim=72, requires_grad=True)
    with b200_attn.patch():
        out = torch.compile(step, fullgraph=True, backend="aot_eager")(*tensors)
    gradients = (torch.autograd.grad(each.sum(), tensors) for each in (out, SDPA(*tensors)))
    assert all(map(torch.equal, *gradients))


def test_export_without_dynamo_keeps_the_op_and_leaves_the_name_alone():
    with b200_attn.patch(), b200_attn.keep_in_export():
        assert F.scaled_dot_product_attention is SDPA
        program = torch.export.export(Model(), tuple(qkv()), strict=False)
    assert "b200_attn.attention" in str(program.graph)


def test_the_compiler_is_hooked_when_it_is_loaded_and_no_sooner():
    in_a_new_process("""
b200_attn.patch()
assert served(attend) == 1
assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
import torch.distributed.tensor  # it imports the compiler, which imports it in turn
assert served(torch.compile(attend, fullgraph=True, backend="aot_eager")) == 1
assert not any("b200_attn" in type(each).__module__ for each in sys.meta_path)
""")


def test_a_graph_that_is_older_than_the_first_patch_follows_it():
    in_a_new_process("""
compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
assert served(compiled) == 0
with b200_attn.patch():
    assert served(compiled) == 1
assert served(compiled) == 0
""")


def test_the_hook_outlasts_a_clearing_of_dynamo_s_table():
    with b200_attn.patch():
        TorchInGraphFunctionVariable._get_handlers.cache_clear()
        torch.compile(Model(), fullgraph=True, backend="aot_eager")(*qkv())
    assert b200_attn.stats().served == 1


def test_without_dynamo_s_table_compiled_calls_stay_with_sdpa_and_the_user_is_told():
    in_a_new_process("""
from torch._dynamo.variables import TorchInGraphFunctionVariable as kind
table = kind._get_handlers()
kind._get_handlers = staticmethod(lambda: table)
with pytest.warns(UserWarning, match="leaves compiled and exported calls to SDPA"):
    b200_attn.patch()
assert "cannot be patched" in str(b200_attn.stats())
assert served(torch.compile(attend, fullgraph=True, backend="aot_eager")) == 0
assert served(attend) == 1
""")


def test_the_hook_is_not_compiled_where_a_frame_runs_eagerly():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def eagerly(*tensors):
        return SDPA(*tensors)

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    with b200_attn.patch():
        torch.compile(lambda *tensors: eagerly(*tensors), backend=keep)(*qkv())
    assert (graphs, b200_attn.stats().served) == ([], 1)


def test_a_lower_right_bias_is_right_under_a_patch_and_served_by_attention():
    """On a GPU PyTorch's bias calls a backend's op itself, beneath the hook."""
    tensors, bias = qkv(1, 2, 9, 20), causal_lower_right(9, 20)
    with b200_attn.patch():
        check(Inputs(*tensors, is_causal=True, lower_right=True), SDPA(*tensors, bias))
    assert b200_attn.explain(*tensors, bias)
