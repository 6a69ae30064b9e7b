"""Calls on a GPU that no kernel serves, such as a VAE's, give what SDPA gives."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import b200_attn
from b200_attn import _warnings
from tests.support.gpu import assert_same_bits, normal
from tests.support.oracle import Inputs, assert_lse_close, oracle, relative_l2

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:b200_attn is falling back")]

_DECLINED = {
    "head_size_512": ((1, 1, 1024, 512), {}, "head size"),
    "head_size_72": ((1, 4, 256, 72), {}, "head size"),
    "fp32": ((2, 1, 390, 384), {"dtype": torch.float32}, "dtype"),
}


@pytest.fixture
def strict_mode():
    """Overrides the suite's."""


def draw(name):
    shape, options, _ = _DECLINED[name]
    options = {"dtype": torch.bfloat16, "device": "cuda", **options}
    return {name: torch.randn(shape, **options) for name in ("query", "key", "value")}


@pytest.mark.parametrize("name", _DECLINED)
def test_gives_sdpas_answer_counts_and_warns_once(name, monkeypatch):
    monkeypatch.setattr(_warnings, "_given", set())
    tensors = draw(name)
    reason = b200_attn.explain(**tensors).reason
    assert _DECLINED[name][-1] in reason
    b200_attn.stats(reset=True)
    with pytest.warns(UserWarning, match=reason):
        out = b200_attn.attention(**tensors)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        b200_attn.attention(**tensors)
    assert b200_attn.stats().reasons == {reason: 2}
    assert_same_bits(out, F.scaled_dot_product_attention(**tensors))
    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match=reason):
        b200_attn.attention(**tensors)


def test_gradients_are_sdpas():
    tensors = [each.requires_grad_() for each in draw("head_size_72").values()]
    upstream = torch.randn_like(tensors[0])
    actual = torch.autograd.grad(b200_attn.attention(*tensors), tensors, upstream)
    expected = torch.autograd.grad(F.scaled_dot_product_attention(*tensors), tensors, upstream)
    torch.testing.assert_close(actual, expected)


def test_dropout_is_applied():
    query, key = torch.randn(2, 1, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
    out = b200_attn.attention(query, key, torch.ones_like(key), dropout_p=0.5).float()
    assert out.mean().item() == pytest.approx(1, abs=0.05)
    assert out.std().item() > 0.05


def test_lse_of_a_declined_call():
    inputs = Inputs(**draw("fp32"), is_causal=True)
    out, lse = b200_attn.attention_with_lse(**inputs.arguments())
    expected = oracle(inputs)
    assert relative_l2(out, expected.out) < 1e-5
    assert_lse_close(lse, expected.lse)


def test_a_graph_with_dynamic_lengths_leaves_decoding_to_sdpa():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    torch.compiler.reset()
    compiled, key = torch.compile(attend, fullgraph=True, dynamic=True), normal(1, 8, 1, 8192).key
    for q_len, served in ((4096, 1), (2, 0), (1, 0)):
        query = normal(1, 64, q_len, 1).query
        b200_attn.stats(reset=True)
        with b200_attn.patch():
            out = compiled(query, key)
        assert b200_attn.stats().served == served
        ours = b200_attn.attention(query, key, key, enable_gqa=True)
        assert_same_bits(out, ours if served else attend(query, key))
