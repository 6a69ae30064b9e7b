"""A call that follows a similar one fares exactly as it would have on its own."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn import _torch
from b200_attn._kernels import self_check
from b200_attn._routing import policy, repeats, rules
from tests.support.tensors import normal

pytestmark = pytest.mark.usefixtures("simulated_gpu")

ENTRIES = [b200_attn.attention, b200_attn.sdpa]
TENSORS = ["query", "key", "value", "attn_mask"]
TENSOR_CHANGES = {
    "shape": lambda tensor: tensor[..., :32],
    "double": lambda tensor: tensor.double(),
    "half": lambda tensor: tensor.half(),
    "device": lambda tensor: tensor.to("meta"),
    "strides": lambda tensor: tensor.mT.contiguous().mT,
    "nested": lambda tensor: torch.nested.as_nested_tensor(list(tensor)),
    "sparse": lambda tensor: tensor.to_sparse(),
    "gradient": lambda tensor: tensor.to(torch.bfloat16, copy=True).requires_grad_(),
    "subclass": lambda tensor: tensor.as_subclass(type("Other", (torch.Tensor,), {})),
}
OPTIONS = [{"dropout_p": 0.5}, {"is_causal": True}, {"scale": 1e35}, {"enable_gqa": False}]
OPTIONS += [{"attn_mask": None}, {"scale": [1.0]}]
CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "math only": lambda: sdpa_kernel(SDPBackend.MATH),
    "no flash": lambda: sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    "forward AD": forward_ad.dual_level,
}


def ordinary(q_len=66, kv_len=130):
    return {
        "query": normal(1, q_len, 4, 128).transpose(1, 2),
        "key": normal(1, 2, kv_len, 128),
        "value": normal(1, 2, kv_len, 128),
        "attn_mask": normal(q_len, kv_len) > -1,
        "enable_gqa": True,
    }


def faster_in_sdpa():
    return ordinary(kv_len=9)


def fate(attend, arguments, context):
    torch.manual_seed(0)
    b200_attn.stats(reset=True)
    try:
        with context():
            out = attend(**arguments)
    except (RuntimeError, TypeError) as error:
        return str(error)
    return out.dtype, out.stride(), out.requires_grad, b200_attn.stats().rows


def remembered(attend, arguments):
    """The first call makes the query familiar, and the second is remembered."""
    repeats.forget()
    attend(**arguments)
    attend(**arguments)
    assert len(repeats._signatures) == 1
    b200_attn.stats(reset=True)


def assert_unaffected(attend, first, second, context=contextlib.nullcontext):
    alone = fate(attend, second, context)
    remembered(attend, first)
    assert fate(attend, second, context) == alone
    assert fate(attend, second, context) == alone


@pytest.mark.parametrize("attend", ENTRIES)
def test_a_repeat_skips_the_rules_and_attends_to_its_own_tensors(attend, monkeypatch):
    arguments = ordinary()
    expected = attend(**arguments)
    remembered(attend, ordinary())
    monkeypatch.delattr(rules, "quick_reason")
    assert torch.equal(attend(**arguments), expected)
    assert b200_attn.stats().served == 1


@pytest.mark.parametrize("attend", ENTRIES)
@pytest.mark.parametrize("change", TENSOR_CHANGES)
@pytest.mark.parametrize("name", TENSORS)
def test_another_tensor(attend, change, name):
    first = ordinary()
    assert_unaffected(attend, first, {**first, name: TENSOR_CHANGES[change](first[name])})


@pytest.mark.parametrize("attend", ENTRIES)
@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_another_option(attend, option):
    assert_unaffected(attend, ordinary(), {**ordinary(), **option})


@pytest.mark.parametrize("attend", ENTRIES)
@pytest.mark.parametrize("context", CONTEXTS)
def test_another_context(attend, context):
    assert_unaffected(attend, ordinary(), ordinary(), CONTEXTS[context])


@pytest.mark.parametrize("attend", ENTRIES)
def test_an_option_that_is_a_tensor_is_read_each_time(attend):
    arguments = {**ordinary(), "dropout_p": torch.tensor(0.0)}
    for _ in range(2):
        attend(**arguments)
    arguments["dropout_p"].fill_(0.5)
    attend(**arguments)
    assert b200_attn.stats().reasons == {"dropout is on": 1}


def test_what_only_strict_mode_or_attention_serves_is_otherwise_left_to_sdpa():
    for attend, context in [
        (b200_attn.sdpa, b200_attn.strict),
        (b200_attn.attention, contextlib.nullcontext),
    ]:
        with context():
            remembered(attend, faster_in_sdpa())
        b200_attn.sdpa(**faster_in_sdpa())
        assert b200_attn.stats().reasons == {"SDPA is faster at this shape": 1}


def test_a_setting_that_changes_during_a_decision_does_not_outlive_it(monkeypatch):
    reason = policy.reason

    def as_another_thread_turns_strict(call):
        others.enter_context(b200_attn.strict())
        return reason(call)

    b200_attn.attention(**faster_in_sdpa())
    with contextlib.ExitStack() as others, monkeypatch.context() as patches:
        patches.setattr(policy, "reason", as_another_thread_turns_strict)
        b200_attn.sdpa(**faster_in_sdpa())
    b200_attn.sdpa(**faster_in_sdpa())
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (2, 1)


def test_a_refusal_is_not_remembered(monkeypatch):
    b200_attn.attention(**ordinary())
    with monkeypatch.context() as patches:
        patches.setattr(policy, "reason", lambda call: "warm up first")
        b200_attn.sdpa(**ordinary())
    b200_attn.sdpa(**ordinary())
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (2, 1)


@pytest.mark.parametrize("attend", ENTRIES)
def test_a_repeat_passes_the_gate(attend, monkeypatch):
    remembered(attend, ordinary())
    monkeypatch.setattr(self_check, "clearance", lambda *args: "condemned")
    attend(**ordinary())
    assert b200_attn.stats().reasons == {"condemned": 1}


@pytest.mark.parametrize("attend", ENTRIES)
def test_a_call_that_is_cast_or_broadcast_is_so_each_time(attend, simulated_gpu):
    query, key = normal(2, 4, 66, 64), normal(1, 4, 130, 64)
    for _ in range(3):
        attend(query, key, key)
        with torch.autocast("cpu", torch.float16):
            assert attend(query, query, query).dtype == torch.float16
    assert [launch.key.size(0) for launch in simulated_gpu.launches] == [2] * 6


def test_another_order_of_backends(monkeypatch):
    monkeypatch.setattr(
        _torch, "choose_sdpa_backend", lambda *args, **kwargs: _torch._sdpa_priorities()[0]
    )
    backends = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(backends[::-1], set_priority=True):
        remembered(b200_attn.sdpa, ordinary())
        assert not b200_attn.sdpa(**ordinary()).is_contiguous()
    with sdpa_kernel(backends, set_priority=True):
        assert all(b200_attn.sdpa(**ordinary()).is_contiguous() for _ in range(2))


@pytest.mark.parametrize(
    ("name", "offset", "step"),
    [*((name, 1, 1) for name in TENSORS[:3]), *((name, 0, 2) for name in TENSORS)],
)
def test_a_view_that_only_the_math_backend_takes(name, offset, step, monkeypatch):
    def choose_as_on_a_gpu(*arguments, **options):
        fits = all(each.data_ptr() % 16 == 0 and each.stride(-1) == 1 for each in arguments[:4])
        return int(SDPBackend.EFFICIENT_ATTENTION if fits else SDPBackend.MATH)

    monkeypatch.setattr(_torch, "choose_sdpa_backend", choose_as_on_a_gpu)
    first = ordinary()
    strides = [stride * step for stride in first[name].stride()]
    view = normal(2**17).to(first[name]).as_strided(first[name].shape, strides, offset)
    assert_unaffected(b200_attn.sdpa, first, {**first, name: view})


@pytest.mark.parametrize("attend", ENTRIES)
def test_another_query_that_is_familiar_too(attend):
    first = {**ordinary(), "query": normal(1, 4, 67, 128)[:, :, :66], "attn_mask": None}
    longer = normal(1, 4, 67, 128)
    remembered(attend, first)
    for _ in range(2):
        attend(**{**first, "query": longer})
    [row] = b200_attn.stats().rows
    assert row.shape.startswith("[1,4,67,128]")


@pytest.mark.parametrize("attend", ENTRIES)
def test_a_dispatch_mode_sees_a_repeat(attend):
    remembered(attend, ordinary())
    with FlopCounterMode(display=False) as counter:
        attend(**ordinary())
    assert counter.get_flop_counts()["Global"].keys() == {torch.ops.b200_attn.attention}


@pytest.mark.parametrize("attend", ENTRIES)
def test_a_repeat_under_vmap_is_declined(attend):
    arguments = ordinary()
    remembered(attend, arguments)
    torch.vmap(lambda query: attend(**{**arguments, "query": query}))(arguments["query"][None])
    assert b200_attn.stats().served == 0


def test_ever_new_calls_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(repeats, "_MAX_ENTRIES", 3)
    for number in range(1, 9):
        b200_attn.attention(**ordinary(number))
        assert 1 <= len(repeats._query_shapes) <= 3
    for number in range(1, 9):
        b200_attn.attention(**ordinary(), scale=number)
        assert len(repeats._signatures) <= 3
