"""The functions that stand for flash-attn's and SageAttention's."""

import importlib
import inspect

import numpy as np
import pytest
import torch

import b200_attn
from b200_attn import InvalidArgument, UnsupportedAttention
from b200_attn.integrations import flash_attn as ours
from b200_attn.integrations import flash_attn4
from b200_attn.integrations.sageattention import sageattn
from tests.support import imitations, look_alikes
from tests.support.imitations import CONSTANT
from tests.support.oracle import Inputs, check, oracle
from tests.support.tensors import normal

pytestmark = pytest.mark.usefixtures("install")  # which hides the real libraries

OFFSETS = torch.tensor([0, 30, 80], dtype=torch.int32)
UNSERVED = {
    "window_size": (8, 8),
    "softcap": 30.0,
    "alibi_slopes": torch.zeros(2),
    "attention_chunk": 16,
    "q_descale": torch.ones(1, 2),
    "learnable_sink": torch.zeros(2),
    "mask_mod": print,
    "seqused_k": torch.tensor([20], dtype=torch.int32),
}


def heads_first(*tensors):
    return [each.transpose(1, 2) for each in tensors]


@pytest.mark.parametrize(("name", "seed"), look_alikes.FLASH_CASES)
def test_flash_attn_matches_float64(either_route, name, seed):
    look_alikes.check_flash(name, seed, "cpu")


@pytest.mark.parametrize("seed", look_alikes.SAGE_SEEDS)
def test_sageattn_matches_float64(either_route, seed):
    look_alikes.check_sage(seed, "cpu")


def test_the_later_releases_other_layouts(either_route):
    qkv = normal(2, 50, 4 + 2 + 2, 64)
    q, k, v = qkv.split([4, 2, 2], dim=2)
    inputs = Inputs(*heads_first(q, k, v), enable_gqa=True)
    check(inputs, *heads_first(ours.flash_attn_qkvpacked_func(qkv, num_heads_q=4)))
    check(inputs, *heads_first(ours.flash_attn_varlen_func(q, k, v)))


def test_autocast_changes_no_dtype(either_route):
    q, k, v = normal(3, 1, 80, 2, 64, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        outs = ours.flash_attn_func(q, k, v), sageattn(q, k, v, "NHD")
    for out in outs:
        assert out.dtype == torch.float16
        check(Inputs(*heads_first(q, k, v)), *heads_first(out))


def test_explain_compiles_whole(simulated_gpu):
    """On a GPU the look-alikes ask it whether a call is for the real library."""

    def attend(x):
        return x + len(b200_attn.explain(x, x, x, is_causal=True).kernel or "")

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    for x in (normal(1, 2, 300, 128), normal(1, 2, 300, 32)):
        assert torch.equal(compiled(x), attend(x))


def test_they_compile_whole(simulated_gpu):
    def attend(q, k, v):
        return (
            ours.flash_attn_func(q[:, :30], k, v, causal=True, return_attn_probs=True)[0],
            ours.flash_attn_varlen_func(q[0], k[0], v[0], OFFSETS, OFFSETS, 50, 50),
            sageattn(q, k, v, tensor_layout="NHD"),
        )

    tensors = normal(3, 1, 80, 2, 64)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    with b200_attn.strict():
        torch.testing.assert_close(compiled(*tensors), attend(*tensors), rtol=0, atol=0)


@pytest.mark.parametrize("name", UNSERVED)
def test_without_the_library_an_option_is_named_in_an_error(simulated_gpu, name):
    with pytest.raises(UnsupportedAttention, match=f"{name} is set. Install"):
        ours.flash_attn_func(*normal(3, 1, 80, 2, 64), **{name: UNSERVED[name]})
    assert not simulated_gpu.launches


@pytest.mark.parametrize(
    ("name", "module"),
    [
        *((name, "flash_attn.flash_attn_interface") for name in list(UNSERVED)[:3]),
        *((name, "flash_attn_interface") for name in ("attention_chunk", "q_descale")),
        *((name, "flash_attn.cute.interface") for name in ("learnable_sink", "mask_mod")),
    ],
)
def test_an_option_goes_to_the_first_release_that_takes_it(simulated_gpu, install, name, module):
    install("flash 2", "flash 3", "flash 4")
    kv = normal(1, 80, 2, 2, 64)
    options = {name: UNSERVED[name], "softmax_scale": 0.3, "causal": True}
    out, lse = ours.flash_attn_kvpacked_func(kv[:, :, 0], kv, **options, return_lse=True)
    assert (out == CONSTANT).all() and lse.shape == (1, 2, 80)
    [(called, _, arguments)] = imitations.calls
    assert called == module and torch.equal(arguments["v"], kv[:, :, 1])
    assert all(
        arguments[each] is value or arguments[each] == value for each, value in options.items()
    )


def test_a_release_is_called_in_its_own_spelling(install):
    install("flash 4")
    out = ours.flash_attn_varlen_qkvpacked_func(
        normal(80, 3, 2, 64), OFFSETS, 50, window_size=(8, -1)
    )
    [(_, function, arguments)] = imitations.calls
    assert function == "flash_attn_varlen_func" and (out == CONSTANT).all()
    assert (arguments["window_size"], arguments["max_seqlen_k"]) == ((8, None), 50)
    with pytest.raises(UnsupportedAttention, match="alibi_slopes"):
        ours.flash_attn_func(*normal(3, 1, 80, 2, 64), alibi_slopes=torch.ones(2))


def test_dropout_and_deterministic_gradients_go_to_the_library(simulated_gpu, install):
    install("flash 2")
    q, k, v = normal(3, 1, 80, 2, 64)
    assert ours.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)[2].numel() == 3
    ours.flash_attn_func(q.clone().requires_grad_(), k, v, deterministic=True)
    ours.flash_attn_func(q.clone().requires_grad_(), k, v)
    given = [(each["dropout_p"], each["deterministic"]) for _, _, each in imitations.calls]
    assert given == [(0.5, False), (0, True)] and len(simulated_gpu.launches) == 1


def test_a_release_that_cannot_be_imported_is_passed_over(install):
    install({"flash_attn/__init__.py": "raise OSError('built for another torch')"}, "flash 3")
    assert (ours.flash_attn_func(*normal(3, 1, 80, 2, 64), softcap=3.0) == CONSTANT).all()


def test_handing_over_compiles_whole(install):
    install("flash 2")
    importlib.import_module("flash_attn")
    compiled = torch.compile(ours.flash_attn_func, fullgraph=True, backend="eager")
    assert (compiled(*normal(3, 1, 80, 2, 64), softcap=3.0) == CONSTANT).all()


@pytest.mark.parametrize(
    "attend",
    [ours.flash_attn_func, lambda *tensors, **options: sageattn(*tensors, "NHD", **options)],
)
def test_without_the_library_dropout_and_gradients_fall_back(simulated_gpu, attend):
    tensors = normal(3, 1, 80, 2, 64, dtype=torch.float64).requires_grad_()
    outs = attend(*tensors).transpose(1, 2), oracle(Inputs(*heads_first(*tensors))).out
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), tensors) for out in outs))
    q, k, v = tensors.detach().bfloat16()
    out = attend(q, k, torch.ones_like(v), dropout_p=0.5).float()
    assert out.std() > 0.05 and abs(out.mean() - 1) < 0.1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ours.flash_attn_func(x, x, x, 0.1, True), TypeError, "by name"),
        (lambda x: ours.flash_attn_func(x, x, x, casual=True), TypeError, "'casual'"),
        (lambda x: ours.flash_attn_func(x, None, x), TypeError, "k must be a tensor"),
        (lambda x: ours.flash_attn_func(x[0], x, x), InvalidArgument, "batch, length, heads"),
        (lambda x: ours.flash_attn_func(x, x[:1], x[:1]), InvalidArgument, "one batch size"),
        (lambda x: ours.flash_attn_qkvpacked_func(x[:, :, None]), InvalidArgument, "size 3"),
        (lambda x: ours.flash_attn_qkvpacked_func(x, num_heads_q=1), InvalidArgument, "as many"),
        (lambda x: ours.flash_attn_varlen_func(*x[[0] * 3], OFFSETS), RuntimeError, "only one"),
        (
            lambda x: ours.flash_attn_varlen_func(*x[[0] * 3], OFFSETS, OFFSETS, 50, 50, 0.1),
            UnsupportedAttention,
            "dropout_p",
        ),
        (
            lambda x: ours.flash_attn_func(x, x, x, 0.1, return_attn_probs=True),
            UnsupportedAttention,
            "return_attn_probs",
        ),
        (lambda x: sageattn(x, x, x, "BHLD"), InvalidArgument, "tensor_layout"),
        (lambda x: sageattn(x, x, x, sm_scale=1, scale=2), InvalidArgument, "scale is 2"),
    ],
)
def test_bad_calls_name_their_cause(simulated_gpu, call, error, words):
    with pytest.raises(error, match=words):
        call(normal(2, 80, 2, 64))
    assert not simulated_gpu.launches


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_tensors_and_arrays_stand_for_numbers(either_route, kind):
    tensors = normal(3, 1, 80, 2, 64)
    numbers = {"softmax_scale": 0.25, "causal": True, "softcap": 0.0, "window_size": [-1, -1]}
    options = {name: kind(value) for name, value in numbers.items()}
    expected = ours.flash_attn_func(*tensors, **numbers)
    check(Inputs(*heads_first(*tensors), is_causal=True, scale=0.25), expected.transpose(1, 2))
    for out in (
        ours.flash_attn_func(*tensors, kind(0.0), **options, attention_chunk=kind(0)),
        flash_attn4.flash_attn_func(*tensors, **options)[0],
        sageattn(*tensors, "NHD", kind(True), kind(0.25), kind(False), dropout_p=kind(0.0)),
    ):
        assert torch.equal(out, expected)
    for window in (kind([3, -1]), (kind(-1), kind(0)), (None, kind(-2)), (kind(-1), None)):
        with pytest.raises(UnsupportedAttention, match="window_size is set"):
            ours.flash_attn_func(*tensors, window_size=window)


def test_flash_4_has_its_order_and_always_a_pair(either_route):
    tensors = normal(3, 2, 80, 2, 64)
    inputs = Inputs(*heads_first(*tensors), is_causal=True, scale=0.3)
    out, lse = flash_attn4.flash_attn_func(*tensors, None, None, 0.3, True)
    assert lse is None
    check(inputs, out.transpose(1, 2))
    out, lse = flash_attn4.flash_attn_func(*tensors, None, None, 0.3, True, return_lse=True)
    check(inputs, out.transpose(1, 2), lse)
    out, lse = flash_attn4.flash_attn_varlen_func(*tensors[:, 0], None, OFFSETS, OFFSETS)
    packed = Inputs(*heads_first(*tensors[:, :1]), cu_seq_q=OFFSETS, cu_seq_k=OFFSETS)
    check(packed, out[None].transpose(1, 2))


def test_flash_4_compiles_whole_and_hands_over_to_its_own_release(simulated_gpu, install):
    install("flash 2", "flash 4")
    tensors = normal(3, 1, 80, 2, 64)
    out, _ = torch.compile(flash_attn4.flash_attn_func, fullgraph=True, backend="eager")(*tensors)
    check(Inputs(*heads_first(*tensors)), out.transpose(1, 2))
    out, lse = flash_attn4.flash_attn_func(*tensors, softcap=3.0)
    assert (out == CONSTANT).all() and lse is None
    assert imitations.calls[0][0] == "flash_attn.cute.interface"


@pytest.mark.parametrize("name", flash_attn4.__all__)
def test_every_option_of_flash_4_passes_at_its_default(either_route, name):
    parameters = list(inspect.signature(getattr(flash_attn4, name)).parameters.values())
    defaults = {each.name: each.default for each in parameters[3:]}
    tensors = normal(3, 1, 80, 2, 64)
    check(Inputs(*heads_first(*tensors)), getattr(ours, name)(*tensors, **defaults).transpose(1, 2))


def test_sageattn_ignores_an_unknown_keyword_as_sage_does_but_says_so(simulated_gpu):
    tensors = normal(3, 1, 2, 80, 64)
    with pytest.warns(UserWarning, match="ignores 'casual'"):
        check(Inputs(*tensors), sageattn(*tensors, casual=True))
