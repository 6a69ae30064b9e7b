"""What a patch must not change, where that depends on SDPA's GPU backends."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn._selfcheck import admission
from tests.support.gpu import assert_same_bits, normal
from tests.support.launcher import ROOT, torchrun
from tests.support.layouts import LAYOUTS, significant_strides
from tests.support.oracle import check
from tests.support.sequence_parallel import ORDERS, check_ranks
from tests.support.simulated_gpu import as_in_a_new_process

pytestmark = pytest.mark.gpu

SDPA = F.scaled_dot_product_attention
_FUSED = {
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
}
BACKENDS = {**_FUSED, "all": [each for (each,) in _FUSED.values()]}


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_strides_are_sdpa_s(layout, backends, masked):
    tensors = LAYOUTS[layout]("cuda")
    mask = torch.arange(tensors[1].size(-2), device="cuda")[None] > 5 if masked else None
    with sdpa_kernel([*BACKENDS[backends], SDPBackend.MATH]):
        expected = SDPA(*tensors, mask)
        with b200_attn.patch():
            out = F.scaled_dot_product_attention(*tensors, mask)
    assert significant_strides(out) == significant_strides(expected)
    assert_same_bits(out.contiguous(), b200_attn.attention(*tensors, mask).contiguous())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_efficient_backend_s_output_can_be_viewed_by_token(compiled):
    def by_token(*tensors):
        return F.scaled_dot_product_attention(*tensors).transpose(1, 2).view(2, 130, -1)

    torch.compiler.reset()
    tensors = LAYOUTS["packed"]("cuda")
    run = torch.compile(by_token, fullgraph=True, dynamic=True) if compiled else by_token
    with b200_attn.patch(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = run(*tensors)
    assert_same_bits(out, b200_attn.attention(*tensors).transpose(1, 2).flatten(2))


def test_flops_are_counted_as_sdpa_s_are():
    def flops():
        with FlopCounterMode(display=False) as counter:
            F.scaled_dot_product_attention(*LAYOUTS["transposed"]("cuda"))
        return counter.get_total_flops()

    stock = flops()
    with b200_attn.patch():
        assert flops() == stock == 4 * 2 * 3 * 130 * 130 * 64


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16, device="cuda"))

    def forward(self, query, key, value):
        return SDPA(query, key, value) * self.gain  # imported by name, before any patch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["eager", "default", "reduce-overhead"])
@pytest.mark.parametrize("whole_process", [True, False], ids=["process", "model"])
def test_a_model_gets_the_kernel_s_bits_only_while_it_is_patched(whole_process, how, mode):
    torch.compiler.reset()
    model, arguments = Attention(), normal(1, 4, 700, 900).arguments()
    tensors = [arguments[name] for name in ("query", "key", "value")]
    run = model if how == "eager" else torch.compile(model, fullgraph=True, mode=how)
    ours = b200_attn.attention(*tensors)
    with mode():
        for _ in range(3):
            with b200_attn.patch(None if whole_process else model):
                assert_same_bits(run(*tensors), ours)
            assert not torch.equal(run(*tensors), ours)


@torch.no_grad()
def test_a_replica_has_its_own_weights_and_a_dropped_model_frees_its_own():
    inputs = normal(1, 2, 300, 300)
    b200_attn.patch(model := Attention())
    [replica] = torch.nn.parallel.replicate(model, [0])
    replica.gain = 2 * model.gain
    b200_attn.stats(reset=True)
    check(inputs, replica(inputs.query, inputs.key, inputs.value) / 2)
    assert b200_attn.stats().served == 1
    with_model = torch.cuda.memory_allocated()
    del model, replica
    assert torch.cuda.memory_allocated() < with_model


@pytest.mark.timeout(200)
def test_a_first_patched_call_passes_the_self_check(monkeypatch):
    as_in_a_new_process(monkeypatch)
    monkeypatch.setenv(admission.SWITCH, "1")
    inputs = normal(1, 2, 300, 300)
    with b200_attn.patch():
        check(inputs, SDPA(**inputs.arguments()))
    assert admission.of(inputs.query.device).admitted
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)


def test_two_patched_ranks_under_context_parallel_match_one_process(tmp_path, subtests):
    torchrun(2, "-m", "tests.gpu.library_rank", tmp_path, on_gpu=True)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for order in ORDERS:
        with subtests.test(order=order):
            check_ranks(ranks, order, served=0)  # its ring calls PyTorch's kernels directly


def test_a_program_under_run_chooses_its_allocator_and_its_worker_is_served(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"

def work():
    import torch
    x = torch.ones(1, 12, 2048, 128, dtype=torch.bfloat16, device="cuda")
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)

if __name__ == "__main__":
    work()
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
""")
    command = [sys.executable, "-m", "b200_attn", "run", tmp_path / "main.py"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)
    assert printed.count("b200_attn: 1 served, 0 declined") == 2
