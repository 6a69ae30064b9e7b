"""Calls that need a gradient. Those with a `device` run on a simulated GPU, and on a real one."""

import contextlib
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn import _backward
from b200_attn.integrations.flash_attn import flash_attn_func
from b200_attn.integrations.sageattention import sageattn
from tests.support.gradients import (
    check_gradients,
    errors,
    gradients,
    in_float64,
    leaves,
    with_leaves,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import ROW_TOLERANCE, Inputs
from tests.support.simulated_gpu import serve_any_size
from tests.support.tensors import as_transposed, misaligned, normal, qkv

SDPA = F.scaled_dot_product_attention
OP = torch.ops.b200_attn.attention.default
_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda without cuDNN", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    serve_any_size(monkeypatch)
    torch.compiler.reset()
    if request.param == "cpu":
        request.getfixturevalue("simulated_gpu")
    with sdpa_kernel([*_FUSED["cuDNN" in request.param :], SDPBackend.MATH]):
        yield request.param.split()[0]


def key_mask(device, length=75):
    """The last sample has no keys, nor have the first one's first rows if the call is causal."""
    mask = torch.ones(3, 1, 1, length, dtype=torch.bool, device=device)
    mask[0, ..., :9] = mask[1, ..., 50:] = mask[2] = False
    return mask


def draw(
    device, q_len=75, kv_len=75, heads=(2, 2, 2), head_dim=64, dtype=torch.bfloat16, **options
):
    tensors = (
        normal(3, length, count, head_dim, dtype=dtype, device=device).transpose(1, 2)
        for length, count in zip((q_len, kv_len, kv_len), heads, strict=True)
    )
    return with_leaves(Inputs(*tensors, enable_gqa=len(set(heads)) > 1, **options))


_CALLS = {
    "dense": lambda on: draw(on, 40, scale=0.3),
    "fp16 at 128": lambda on: draw(on, head_dim=128, dtype=torch.float16),
    "one row": lambda on: draw(on, 1),
    "causal": lambda on: draw(on, is_causal=True),
    "causal, more keys": lambda on: draw(on, 40, is_causal=True),
    "causal, more rows": lambda on: draw(on, 90, is_causal=True),
    "lower right, more keys": lambda on: draw(on, 40, is_causal=True, lower_right=True),
    "lower right, more rows": lambda on: draw(on, 90, is_causal=True, lower_right=True),
    "grouped": lambda on: draw(on, heads=(4, 2, 2)),
    "grouped unlike": lambda on: draw(on, heads=(4, 2, 1)),
    "key mask": lambda on: draw(on, 40, attn_mask=key_mask(on)),
    "expanded key mask": lambda on: draw(on, attn_mask=key_mask(on).expand(3, 2, 75, 75)),
    "mask of rows": lambda on: draw(on, attn_mask=key_mask(on).mT),
    "mask of scores": lambda on: draw(on, attn_mask=torch.rand(75, 75, device=on).mT > 0.3),
    "all at once": lambda on: draw(on, heads=(4, 2, 2), attn_mask=key_mask(on), is_causal=True),
}


def check_served(attend, inputs, calls=1):
    d_out = torch.randn_like(in_float64(inputs), dtype=inputs.query.dtype)
    b200_attn.stats(reset=True)
    with b200_attn.strict():
        check_gradients(inputs, d_out, gradients(attend, inputs, d_out))
    assert b200_attn.stats().served == calls


@pytest.mark.parametrize("name", _CALLS)
def test_each_kind_of_call(device, name):
    check_served(b200_attn.attention, _CALLS[name](device))


@pytest.mark.parametrize("layout", [*LAYOUTS, "misaligned"])
def test_each_layout(device, layout):
    make = LAYOUTS.get(layout, lambda on: map(misaligned, qkv(2, 3, 130, device=on)))
    check_served(b200_attn.attention, Inputs(*make(device)))


@pytest.mark.parametrize("lengths", [(0, 9), (9, 0)])
def test_no_scores_give_zeros(device, lengths):
    inputs = draw(device, *lengths)
    with b200_attn.strict():
        found = gradients(b200_attn.attention, inputs, torch.ones_like(inputs.query))
    assert all(map(torch.equal, found, map(torch.zeros_like, leaves(inputs))))


def patched(*args, **kwargs):
    with b200_attn.patch():
        return SDPA(*args, **kwargs)


def flash(query, key, value, is_causal, **unused):
    tensors = (each.transpose(1, 2) for each in (query, key, value))
    return flash_attn_func(*tensors, causal=is_causal).transpose(1, 2)


def under_autocast(query, key, value, **options):
    with torch.autocast(query.device.type, torch.bfloat16):
        return b200_attn.attention(query.float(), key.float(), value, **options)


def under_a_mode(**arguments):
    with FlopCounterMode(display=False):
        return b200_attn.attention(**arguments)


def sage(query, key, value, is_causal, **unused):
    return sageattn(query, key, value, is_causal=is_causal)


@pytest.mark.parametrize(
    "attend", [patched, b200_attn.sdpa, flash, sage, under_autocast, under_a_mode]
)
def test_each_way_in(device, attend):
    check_served(attend, draw(device, is_causal=True))


@pytest.mark.parametrize("attend", [b200_attn.attention, SDPA])
def test_one_graph_trains_at_every_length(device, attend):
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(
        lambda **arguments: attend(**arguments), fullgraph=True, dynamic=True, backend=backend
    )
    with b200_attn.patch(), torch._dynamo.config.patch(recompile_limit=1):
        for length in (75, 100):
            check_served(compiled, draw(device, 40, length, attn_mask=key_mask(device, length)))


def test_opcheck(device):
    inputs = _CALLS["all at once"](device)
    results = torch.library.opcheck(OP, inputs.op_arguments(with_lse=False))
    assert set(results.values()) == {"SUCCESS"}


def test_the_backward_op_keeps_the_strides_that_it_promises(device):
    query, key, value = (
        normal(2, 9, 2, 128, device=device)[..., ::2].transpose(1, 2) for _ in "qkv"
    )
    out, lse = b200_attn.attention_with_lse(query, key, value)
    arguments = torch.randn_like(out), query, key, value, out, lse, None, False, False, None, True
    op = torch.ops.b200_attn._attention_backward.default
    found = op(*arguments)
    with FakeTensorMode(allow_non_fake_inputs=True):
        promised = op(*arguments)
    assert [each.stride() for each in found] == [each.stride() for each in promised]


_DECLINED = {
    "not bool": lambda *tensors: b200_attn.attention(
        *tensors, torch.full((9, 9), torch.finfo(torch.bfloat16).min)
    ),
    "log-sum-exp": b200_attn.attention_with_lse,
    "block mask": functools.partial(b200_attn.attention, block_mask=torch.tensor([[True]])),
    "packed": lambda *tensors: b200_attn.attention_varlen(
        *(each[0].transpose(0, 1) for each in tensors), *[torch.tensor([0, 9]).int()] * 2, 9, 9
    ),
}


@pytest.mark.parametrize("word", _DECLINED)
def test_what_has_no_backward_kernel_falls_back(simulated_gpu, word):
    _DECLINED[word](*qkv(requires_grad=True))
    [reason] = b200_attn.stats().reasons
    assert word in reason and not simulated_gpu.launches


def test_the_op_gives_no_lse_that_lacks_its_gradient(simulated_gpu):
    with pytest.raises(ValueError, match="log-sum-exp"):
        OP(*qkv(requires_grad=True), with_lse=True)


@pytest.mark.parametrize("attend", [b200_attn.attention, patched])
def test_second_derivatives_do_as_sdpas(device, attend):
    def second(function, inputs):
        out = function(inputs)
        [first] = torch.autograd.grad(out.square().sum(), inputs.query, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves(inputs))

    inputs = draw(device, is_causal=True, dtype=torch.float16)
    with pytest.raises(RuntimeError, match=r"derivative for b200_attn.* is not implemented"):
        second(lambda each: attend(**each.arguments()), inputs)
    with sdpa_kernel(SDPBackend.MATH):
        found = second(lambda each: attend(**each.arguments()), inputs)
    assert max(errors(found, second(in_float64, inputs))) <= ROW_TOLERANCE[torch.float16]


def test_a_patch_leaves_what_it_would_not_speed_up(simulated_gpu, real_speed_rule):
    def reason(*tensors):
        return b200_attn.explain(*tensors, patched=True).reason

    long, short = (
        [normal(1, 1, length, 128, requires_grad=True).expand(1, 12, -1, -1)] * 3
        for length in (32_760, 1500)
    )
    assert reason(*long) is None and "faster" in reason(*short)
    assert "faster" in reason(*(each[:, :, : 255 * 128 + 64] for each in long))
    assert reason(*(each.detach() for each in short)) is None
    assert "neither cuDNN nor flash" in reason(*(each.unsqueeze(0) for each in long))
    with FlopCounterMode(display=False):
        assert "dispatch mode" in reason(*long)


def backward_on_another_thread(out, d_out):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(out.backward, d_out).result()


@pytest.mark.parametrize("name", ["dense", "grouped", "key mask"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("passes", [(True, True), (True, False), (False, True)], ids=str)
def test_a_patch_may_cover_either_pass_of_a_checkpoint(device, passes, reentrant, name):
    inputs = _CALLS[name](device)
    if inputs.attn_mask is not None:  # SDPA's backends disagree about a row with no keys
        inputs.attn_mask[2] = True
    d_out = torch.randn_like(inputs.query)

    def attend(query, key, value):
        return SDPA(**{**inputs.arguments(), "query": query, "key": key, "value": value})

    first, second = (b200_attn.patch if each else contextlib.nullcontext for each in passes)
    with first():
        out = checkpoint(attend, *leaves(inputs), use_reentrant=reentrant)
    with second():
        backward_on_another_thread(out, d_out)
    check_gradients(inputs, d_out, [each.grad for each in leaves(inputs)])
    counts = b200_attn.stats()
    assert counts.served + counts.declined == sum(passes)
    assert all("neither cuDNN nor flash" in reason for reason in counts.reasons)
    assert not counts.declined or (device == "cuda" and name == "key mask")


def test_a_compiled_part_of_a_checkpoint_outlasts_the_patch(device):
    inputs = draw(device)
    d_out = torch.randn_like(inputs.query)
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(lambda *tensors: SDPA(*tensors), fullgraph=True, backend=backend)
    with b200_attn.patch():
        out = checkpoint(compiled, *leaves(inputs), use_reentrant=False)
    backward_on_another_thread(out, d_out)
    check_gradients(inputs, d_out, [each.grad for each in leaves(inputs)])
    assert b200_attn.stats().served == 2


def in_eight_bits(query, key, value):
    return b200_attn.attention(query, key, value, precision="8bit")


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("way", ["argument", "patch", "compiled"])
def test_both_passes_of_a_checkpoint_are_exact(pinned_gpu, way, reentrant):
    frozen = [as_transposed(each) for each in qkv(1, 2, 130, head_dim=128)]
    attend = in_eight_bits if way == "argument" else lambda *tensors: SDPA(*tensors)
    if way == "compiled":
        attend = torch.compile(attend, fullgraph=True, backend="eager")

    def block(query):  # one call needs a gradient, and one none
        return attend(query, *frozen[1:]) * attend(*frozen)

    def step():
        query = frozen[0].clone().requires_grad_(torch.is_grad_enabled())
        out = checkpoint(block, query, use_reentrant=reentrant)
        if out.requires_grad:
            out.sum().backward()

    with b200_attn.patch(precision="8bit"):
        assert pinned_gpu.precisions_of(step) == ["exact"] * 4
        for mode in (torch.no_grad, torch.inference_mode)[: 1 if way == "compiled" else 2]:
            with mode(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
                assert pinned_gpu.precisions_of(step) == ["8bit"] * 2


def test_a_call_that_needs_a_gradient_is_exact(pinned_gpu):
    tensors = qkv(1, 2, 130, head_dim=128, requires_grad=True)
    assert pinned_gpu.precisions_of(in_eight_bits, *tensors) == ["exact"]
    assert pinned_gpu.precisions_of(OP, *tensors, precision="8bit") == ["exact"]
    assert "8bit" not in b200_attn.explain(*tensors, precision="8bit").kernel


@pytest.mark.parametrize("is_faulty", [False, True])
def test_blackwell_checks_its_gradients_once(simulated_gpu, monkeypatch, is_faulty):
    simulated_gpu.arch, checks, sound = 100, [], _backward.gradients

    def spy(*arguments):
        checks.append(arguments)
        d_query, d_key, d_value = sound(*arguments)
        return d_query, d_key * (1.03 if is_faulty else 1), d_value

    monkeypatch.setattr(_backward, "gradients", spy)
    tensors = qkv(head_dim=128, requires_grad=True)
    b200_attn.attention(*(each.detach() for each in tensors))
    assert not checks
    warns = pytest.warns(RuntimeWarning, match="SELF-CHECK FAILED for the gradients.*dense, dk")
    with warns if is_faulty else contextlib.nullcontext():
        b200_attn.attention(*tensors)
    count = len(checks)
    b200_attn.attention(*tensors)
    b200_attn.attention(*(each.detach() for each in tensors))
    assert len(checks) == count > 0
    expected = {"the gradients failed their self-check": 2} if is_faulty else {}
    assert b200_attn.stats().reasons == expected
