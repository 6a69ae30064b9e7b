"""Declined calls give SDPA's answer and a reason, and strict mode refuses them."""

import math
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import b200_attn
from b200_attn._core import fallback
from b200_attn._kernels import devices, table
from b200_attn._kernels.extension import _C
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal, qkv


class Subclass(torch.Tensor):
    pass


# A word of the reason, then the arguments and keyword arguments of a call that earns it.
_DECLINED = {
    "float32": lambda: (qkv(dtype=torch.float32), {}),
    "head size is not": lambda: (qkv(head_dim=72), {}),
    "head size of value": lambda: ([*qkv()[:2], normal(1, 2, 9, 128)], {}),
    "dropout": lambda: (qkv(), {"dropout_p": 0.5}),
    "scale": lambda: (qkv(), {"scale": math.inf}),
    "not finite": lambda: (qkv(), {"scale": math.nan}),
    "not bool": lambda: (qkv(requires_grad=True), {"attn_mask": normal(9, 9)}),
    "not positive": lambda: (qkv(requires_grad=True), {"scale": -0.1}),
    "a gradient": lambda: (qkv(), {"attn_mask": normal(9, 9, requires_grad=True)}),
    "key is a tensor subclass": lambda: (
        [normal(1, 2, 9, 64), normal(1, 2, 9, 64).as_subclass(Subclass), normal(1, 2, 9, 64)],
        {},
    ),
}


@pytest.mark.parametrize("word", _DECLINED)
def test_gives_sdpas_answer_and_the_reason(simulated_gpu, word):
    tensors, options = _DECLINED[word]()
    explanation = b200_attn.explain(*tensors, **options)
    assert not explanation
    assert word in explanation.reason

    torch.manual_seed(1)
    out = b200_attn.attention(*tensors, **options)
    torch.manual_seed(1)
    expected = F.scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert (type(out), out.requires_grad) == (type(expected), expected.requires_grad)
    assert b200_attn.stats().reasons == {explanation.reason: 1}

    for function in (b200_attn.attention, b200_attn.attention_with_lse):
        with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match=word):
            function(*tensors, **options)
    assert simulated_gpu.launches == []


@pytest.mark.parametrize(
    ("shape", "word"), [((1, 1, 2**31, 64), "length"), ((2**16, 2**15, 1, 64), "tiles")]
)
def test_sizes_beyond_the_limits_are_declined(simulated_gpu, shape, word):
    huge = normal(64).expand(shape)
    assert word in b200_attn.explain(huge, huge, huge).reason


def test_cpu_call_is_silent_and_reaches_the_original_after_a_patch(monkeypatch):
    tensors = qkv()
    expected = F.scaled_dot_product_attention(*tensors)
    monkeypatch.setattr(F, "scaled_dot_product_attention", b200_attn.attention)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(F.scaled_dot_product_attention(*tensors), expected)
    assert "cpu" in b200_attn.explain(*tensors).reason


def test_meta_tensors_give_shapes():
    tensors = qkv(device="meta")
    assert b200_attn.attention(*tensors).shape == (1, 2, 9, 64)
    assert b200_attn.attention_with_lse(*tensors)[1].shape == (1, 2, 9)


def test_warns_once_per_reason_at_the_callers_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reason in ("one", "two", "one"):
            fallback.report(None, reason, warn=True)
    assert [str(each.message).split()[-1] for each in caught] == ["one", "two"]
    assert {each.filename for each in caught} == {__file__}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_go_to_sdpa(simulated_gpu, layout):
    rows = [normal(length, 2, 64, dtype=torch.float32) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=layout).transpose(1, 2)
    if layout == torch.strided:
        nested = nested.contiguous()
    out = b200_attn.attention(nested, nested, nested)
    expected = F.scaled_dot_product_attention(nested, nested, nested)
    assert all(map(torch.equal, out.unbind(), expected.unbind()))
    with pytest.raises(ValueError, match="dense"):
        b200_attn.attention_with_lse(nested, nested, nested)


@sdpa_kernel(SDPBackend.MATH)  # the back end that every transform supports
def test_transforms_and_forward_mode_are_never_served(simulated_gpu):
    query, key, value = qkv(3)

    def results(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(query, torch.ones_like(query))
            tangent = forward_ad.unpack_dual(function(dual, key, value)).tangent
        gradient = torch.func.grad(lambda query: function(query, key, value).sum())(query)
        return tangent, gradient, torch.vmap(function)(query, key, value)

    assert all(
        map(torch.equal, results(b200_attn.attention), results(F.scaled_dot_product_attention))
    )
    assert simulated_gpu.launches == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript")
def test_jit_trace_records_sdpa(simulated_gpu):
    traced = torch.jit.trace(
        lambda *tensors: b200_attn.attention(*tensors), tuple(qkv()), check_trace=False
    )
    assert "aten::scaled_dot_product_attention" in str(traced.graph)


@pytest.mark.parametrize(
    ("capability", "driver", "word"),
    [((8, 0), 99000, "sm_80"), ((12, 0), 99000, "sm_120"), ((9, 0), 11080, "CUDA 11.8")],
)
def test_other_gpus_and_old_drivers_have_a_reason(monkeypatch, capability, driver, word):
    gpu = SimpleNamespace(name="X", major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(table, "ARCHITECTURES", [90, 100, 103])
    monkeypatch.setattr(_C, "driver_version", lambda: driver)
    assert word in devices.find_gpu.__wrapped__(torch.device("cuda", 0))


def test_strict_nests_spans_threads_and_ends_after_an_exception():
    tensors = qkv()
    with pytest.raises(b200_attn.UnsupportedAttention) as raised, b200_attn.strict():
        with b200_attn.strict():
            pass
        with ThreadPoolExecutor(1) as pool:
            pool.submit(b200_attn.attention, *tensors).result()
    assert pickle.loads(pickle.dumps(raised.value)).reason == b200_attn.explain(*tensors).reason
    assert torch.equal(b200_attn.attention(*tensors), F.scaled_dot_product_attention(*tensors))


@pytest.mark.parametrize("leading", [(3,), (2, 3), (2, 2, 3)])
@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.parametrize("how", ["direct", "drop-in", "compiled"])
def test_the_fallback_applies_a_mask_and_causality_together(how, is_bool, leading):
    torch.compiler.reset()
    attend = {
        "direct": b200_attn.attention,
        "drop-in": b200_attn.sdpa,
        "compiled": torch.compile(b200_attn.attention, fullgraph=True, backend="eager"),
    }[how]
    tensors = normal(*leading, 6, 64), normal(*leading, 9, 64), normal(*leading, 9, 64)
    mask = torch.arange(9)[None] % 3 != 0 if is_bool else normal(1, 9)
    out = attend(*tensors, mask, is_causal=True)
    flat = [each.view(1, -1, *each.shape[-2:]) for each in (*tensors, out)]
    check(Inputs(*flat[:3], mask, is_causal=True), flat[3])


# Imports the package anew for each private name, with that name missing.
_WITHOUT_EACH_NAME = """
import importlib, pkgutil, re, sys, pathlib, torch, b200_attn
import torch.nn.functional as F
from b200_attn import _torch

class Negates(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func is F.scaled_dot_product_attention else result

x = torch.randn(1, 2, 130, 64)
expected = F.scaled_dot_product_attention(x, x, x)
for path in re.findall(r'_find\\(\\s*"(.+?)"', pathlib.Path(_torch.__file__).read_text()):
    owner, _, name = path.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner)
    saved = getattr(owner, name)
    delattr(owner, name)
    importlib.reload(_torch)
    with b200_attn.patch():
        assert torch.equal(F.scaled_dot_product_attention(x, x, x), expected), path
        setattr(owner, name, saved)  # for torch's own use
        with Negates():
            out = F.scaled_dot_product_attention(x, x, x)
    assert torch.equal(out, -expected), path
    assert torch.allclose(b200_attn.attention_with_lse(x, x, x)[0], expected, atol=1e-5), path
    [(reason, calls)] = b200_attn.stats(reset=True).reasons.items()
    assert name in reason and calls == 3, (path, reason)
    print(name)
"""


def test_without_a_private_torch_name_calls_go_to_sdpa_with_a_reason():
    command = sys.executable, "-c", _WITHOUT_EACH_NAME
    root = Path(b200_attn.__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"_is_tracing", "_current_level", "scaled_dot_product_attention"} < {
        *done.stdout.split()
    }
