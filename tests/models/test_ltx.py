"""The callable for ltx-core, with the launch simulated."""

import pytest
import torch
from ltx_core.model.transformer.attention import Attention, PytorchAttention

import b200_attn
from b200_attn.integrations.ltx import attention, install
from tests.support.oracle import assert_rows_close, relative_l2
from tests.support.tensors import normal

pytestmark = pytest.mark.usefixtures("simulated_gpu")


# As many samples as heads, so that a mask lined up with the wrong one would raise no error.
@pytest.mark.parametrize("mask_shape", [None, (130, 140), (2, 130, 140), (2, 1, 1, 140)])
def test_it_means_what_ltx_core_s_own_callable_means(mask_shape):
    tensors = [normal(2, length, 2 * 64) for length in (130, 140, 140)]
    mask = None
    if mask_shape is not None:
        lowest = torch.finfo(torch.bfloat16).min
        mask = normal(*mask_shape).masked_fill(torch.rand(mask_shape) < 0.5, lowest)
    exact = PytorchAttention()(
        *(x.double() for x in tensors), 2, None if mask is None else mask.double()
    )
    with b200_attn.strict():  # or so small a call with a mask would be left to SDPA
        assert_rows_close(attention(*tensors, 2, mask), exact)
    assert (b200_attn.stats().served, b200_attn.stats().copies) == (1, 0)


@torch.no_grad()
def test_it_serves_a_layer_given_at_construction_or_later():
    x, layer = normal(1, 130, 32), Attention(32, heads=2, dim_head=128).bfloat16()
    stock = layer(x)
    layer.attention_function = attention
    built = Attention(32, heads=2, dim_head=128, attention_function=attention).bfloat16()
    built.load_state_dict(layer.state_dict())
    assert torch.equal(built(x), ours := layer(x))
    assert relative_l2(ours, stock.double()) <= torch.finfo(torch.bfloat16).eps
    assert b200_attn.stats().served == 2


@torch.no_grad()
def test_install_serves_this_release_too():
    layer = Attention(32, heads=2, dim_head=128).bfloat16()
    install(layer)
    layer(normal(1, 130, 32))
    assert b200_attn.stats().served == 1


def test_a_width_that_the_heads_do_not_divide_is_named():
    with pytest.raises(ValueError, match=r"k \[1, 9, 100\] must be .*3 heads"):
        attention(normal(1, 9, 192), normal(1, 9, 100), normal(1, 9, 192), 3)
