"""The diffusers backend in one process, with the launch simulated."""

import functools

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from diffusers.models.transformers.transformer_kandinsky import Kandinsky5Attention
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import b200_attn
from b200_attn.integrations.diffusers import register
from tests.support import denoisers
from tests.support.oracle import Inputs, check, relative_l2
from tests.support.tensors import normal

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@pytest.fixture(autouse=True)
def _native_afterwards():
    """Some versions' `set_attention_backend` also selects the backend for the whole process."""
    with attention_backend("native"):
        yield


def test_a_model_is_served_eagerly_and_compiled():
    denoiser = denoisers.build("Wan")
    with b200_attn.patch():
        patched = denoiser.step()
    assert register() == register() == "b200_attn"
    denoiser.step()
    assert b200_attn.stats(reset=True).served == denoiser.attention_calls

    denoiser.model.set_attention_backend("b200_attn")
    assert torch.equal(denoiser.step(), patched)
    torch.compiler.reset()
    denoiser.model.compile(fullgraph=True, backend="eager")
    assert torch.equal(denoiser.step(), patched)
    assert b200_attn.stats().served == 2 * denoiser.attention_calls


@pytest.mark.parametrize("return_lse", [False, True])
def test_no_argument_is_dropped_and_a_2d_mask_is_batch_by_keys(return_lse):
    # As many samples as queries, so that SDPA's reading of the mask would raise no error.
    tensors = [normal(3, length, heads, 64) for length, heads in ((3, 4), (5, 2), (5, 2))]
    mask = torch.tensor([[1, 1, 0, 1, 1], [1, 0, 1, 1, 1], [1, 0, 0, 1, 1]]).bool()
    with b200_attn.strict(), attention_backend(register()):
        result = dispatch_attention_fn(
            *tensors, mask, 0.0, True, 0.3, True, {"return_lse": return_lse}
        )
        with pytest.raises(b200_attn.UnsupportedAttention, match="dropout"):
            dispatch_attention_fn(*tensors, dropout_p=0.1, enable_gqa=True)
    inputs = Inputs(*(x.transpose(1, 2) for x in tensors), mask[:, None, None], True, 0.3, True)
    check(inputs, *(x.transpose(1, 2) for x in (result if return_lse else [result])))


def test_a_missing_private_name_is_reported(monkeypatch):
    monkeypatch.delattr(attention_dispatch, "_templated_context_parallel_attention")
    with pytest.raises(ImportError, match=f"diffusers {diffusers.__version__}.* no .*_templated"):
        register()


def test_a_changed_private_function_is_reported(monkeypatch):
    monkeypatch.setattr(attention_dispatch, "_templated_context_parallel_attention", lambda q: q)
    with pytest.raises(ImportError, match=r"does not take .*forward_op.*patch\(model\)"):
        register()


def listed_blocks(kept, size=64):
    """As Kandinsky 5 builds its mask for NABLA."""
    counts, indices = kept.sum(-1).int(), kept.int().argsort(descending=True).int()
    return BlockMask.from_kv_blocks(counts * 0, indices, counts, indices, BLOCK_SIZE=size)


_KEPT = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]]).bool().expand(1, 2, 3, 3)
_BLOCK_MASKS = {
    "listed": (lambda: listed_blocks(_KEPT), 1),
    "whole": (lambda: by_rule(lambda b, h, q, k: q // 64 >= k // 64), 1),
    "cut": (lambda: by_rule(lambda b, h, q, k: q >= k), 0),
    "small": (lambda: by_rule(lambda b, h, q, k: q // 32 >= k // 32, 32), 0),
}


def by_rule(mask_mod, size=64):
    return create_block_mask(mask_mod, None, None, 192, 192, "cpu", BLOCK_SIZE=size)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", _BLOCK_MASKS)
def test_a_block_mask_is_served_if_it_keeps_whole_blocks(name):
    make, served = _BLOCK_MASKS[name]
    flex_mask, tensors = make(), normal(3, 1, 192, 2, 64)
    if name == "listed":
        mask = _KEPT.repeat_interleave(64, 2).repeat_interleave(64, 3)
    else:
        mask = create_mask(flex_mask.mask_mod, 1, 1, 192, 192, "cpu")
    with attention_backend(register()):
        out = dispatch_attention_fn(*tensors, flex_mask, scale=0.2)
    check(Inputs(*tensors.transpose(2, 3), mask, scale=0.2), out.transpose(1, 2))
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (served, 1 - served)


def test_listed_blocks_compile_whole():
    flex_mask, tensors = listed_blocks(_KEPT), normal(3, 1, 192, 2, 64)
    backend = attention_dispatch.AttentionBackendName(register())
    attend = functools.partial(dispatch_attention_fn, attn_mask=flex_mask, backend=backend)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors), attend(*tensors)) and b200_attn.stats().served == 2


def test_kandinskys_nabla_keeps_just_its_blocks(simulated_gpu):
    attention = Kandinsky5Attention(128, 64).bfloat16()
    attention.set_attention_backend(register())
    sparse = {"sta_mask": torch.eye(4).bool()[None, None], "P": 0.3}
    with torch.no_grad():
        attention(normal(1, 256, 128), sparse_params=sparse)
    [launch] = simulated_gpu.launches
    assert launch.block_mask.diagonal(0, 2, 3).all() and not launch.block_mask.all()


def test_a_model_trains_with_checkpoints():
    denoiser = denoisers.build("Wan", blocks=1)
    model = denoiser.model.train()
    model.enable_gradient_checkpointing()

    def gradient():
        out = model(**denoiser.inputs, return_dict=False)[0]
        return torch.autograd.grad(out.square().sum(), model.blocks[0].attn1.to_q.weight)[0]

    stock = gradient().double()
    model.set_attention_backend(register())
    with b200_attn.strict():
        assert relative_l2(gradient(), stock) <= 2 * denoisers.TOLERANCE
    assert b200_attn.stats().served == 2 * denoiser.attention_calls
