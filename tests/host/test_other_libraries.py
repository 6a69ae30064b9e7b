"""Another library's function in SDPA's place keeps running, unless it is set aside by force."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import b200_attn
from tests.support.oracle import Inputs, check
from tests.support.tensors import qkv

SDPA = F.scaled_dot_product_attention

pytestmark = [pytest.mark.usefixtures("simulated_gpu"), pytest.mark.filterwarnings("error:b200")]


@pytest.fixture(autouse=True)
def _restored():
    torch.compiler.reset()
    yield
    F.scaled_dot_product_attention = SDPA


class Model(torch.nn.Module):
    def forward(self, tensors, first=None):
        if first is not None:
            first()
        return F.scaled_dot_product_attention(*tensors)


def wrap():
    """Puts in a wrapper that shows in the result, around whatever has the name."""
    function = F.scaled_dot_product_attention

    def negated(*args, **kwargs):
        return -function(*args, **kwargs)

    F.scaled_dot_product_attention = negated
    return negated


def outcome(model, **options):
    """Whether the wrapper ran, and whether a kernel did."""
    tensors, before = qkv(q_len=130), b200_attn.stats().served
    out = model(tensors, **options)
    is_negated = bool((out * SDPA(*tensors)).sum() < 0)
    check(Inputs(*tensors), -out if is_negated else out)
    return is_negated, b200_attn.stats().served > before


WRAPPER_ONLY, KERNEL_ONLY, BOTH = (True, False), (False, True), (True, True)

each_place = pytest.mark.parametrize("whole_process", [True, False], ids=["process", "model"])


@pytest.fixture(params=["eager", "compiled", "with a graph break"])
def model_and_run(request):
    model = Model()
    if request.param == "eager":
        return model, model
    if request.param == "compiled":
        return model, torch.compile(model, fullgraph=True, backend="eager")
    compiled = torch.compile(model, backend="eager")
    return model, functools.partial(compiled, first=torch._dynamo.graph_break)


@each_place
@pytest.mark.parametrize("is_earlier", [True, False], ids=["earlier", "later"])
def test_a_wrapper_keeps_running_and_is_served(model_and_run, is_earlier, whole_process):
    model, run = model_and_run
    theirs = wrap() if is_earlier else None
    with b200_attn.patch(None if whole_process else model):
        theirs = theirs or wrap()
        assert outcome(run) == BOTH
        F.scaled_dot_product_attention = SDPA  # its library leaves, and comes back
        assert outcome(run) == KERNEL_ONLY
        F.scaled_dot_product_attention = theirs
    assert outcome(run) == WRAPPER_ONLY


@each_place
def test_force_sets_it_aside_and_puts_it_back(model_and_run, whole_process):
    theirs, (model, run) = wrap(), model_and_run
    with b200_attn.patch(None if whole_process else model, force=True):
        assert outcome(run) == outcome(run) == KERNEL_ONLY
        assert F.scaled_dot_product_attention is (SDPA if whole_process else theirs)
    assert F.scaled_dot_product_attention is theirs
    assert outcome(run) == WRAPPER_ONLY


def test_force_ends_with_the_last_forced_patch():
    wrap()
    with b200_attn.patch():
        handles = [b200_attn.patch(force=True) for _ in range(2)]
        for handle in handles:
            assert outcome(Model()) == KERNEL_ONLY
            handle.remove()
        assert outcome(Model()) == BOTH


def test_force_in_a_model_ends_with_an_exception():
    theirs = wrap()
    b200_attn.patch(model := Model(), force=True)
    with pytest.raises(ZeroDivisionError):
        outcome(model, first=lambda: 1 / 0)
    assert F.scaled_dot_product_attention is theirs


def test_a_function_that_arrives_during_a_forced_patch_outlasts_it():
    wrap()
    with b200_attn.patch(force=True):
        later = wrap()
    assert F.scaled_dot_product_attention is later


def test_a_declined_lower_right_bias_keeps_its_meaning_beside_another_function():
    wrap()
    tensors = qkv(1, 2, 5, 8, head_dim=32)
    out = b200_attn.attention(*tensors, causal_lower_right(5, 8))
    check(Inputs(*tensors, is_causal=True, lower_right=True), out)
