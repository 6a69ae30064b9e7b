"""What the ComfyUI node does with each kind of call. It needs no checkout."""

import copy
from types import SimpleNamespace

import pytest
import torch

import b200_attn
from b200_attn._core import sparsity
from b200_attn.integrations.comfyui import B200Attention
from tests.stacks.hosts import assert_all_served
from tests.support.oracle import assert_rows_close
from tests.support.tensors import normal


@pytest.fixture
def override():
    model = SimpleNamespace(model_options={"transformer_options": {}})
    model.clone = lambda: copy.deepcopy(model)
    (changed,) = B200Attention().apply(model)
    assert model.model_options == {"transformer_options": {}}
    return changed.model_options["transformer_options"]["optimized_attention_override"]


def selected(*args, **kwargs):
    return args, kwargs


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scale_grouped_heads_and_a_mask_for_each_sample_are_honoured(device, override, compiled):
    q, k, v = (normal(4, 130, heads * 64, device=device) for heads in (4, 2, 2))
    mask = torch.rand(4, 130, 130, device=device) < 0.5
    options = {"scale": 0.3, "enable_gqa": True}
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(each.double().unflatten(2, (-1, 64)).transpose(1, 2) for each in (q, k, v)),
        mask[:, None],
        **options,
    )
    if compiled:
        override = torch.compile(override, fullgraph=True, backend="eager")
    with b200_attn.strict():
        ours = override(selected, q, k, v, heads=4, mask=mask, transformer_options={}, **options)
    assert_rows_close(ours, exact.transpose(1, 2).flatten(2))
    assert_all_served(1)


def test_a_declined_call_goes_unchanged_to_the_selected_function_and_is_counted(device, override):
    x = normal(1, 130, 2 * 40, device=device)
    args, kwargs = override(selected, x, x, x, heads=2)
    assert all(each is x for each in args)
    assert kwargs == {"heads": 2}
    assert b200_attn.stats().reasons == {"the head size is not 64 or 128": 1}
    with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match="head size"):
        override(selected, x, x, x, heads=2)


def test_a_declined_call_breaks_no_graph(device, override):
    x = normal(1, 130, 2 * 40, device=device)
    compiled = torch.compile(override, fullgraph=True, backend="eager")
    assert torch.equal(compiled(lambda q, k, v, heads: q + heads, x, x, x, 2), x + 2)
    assert b200_attn.stats().declined == 1


def test_what_sdpa_would_refuse_or_ignore_is_left_to_comfyui(device, override):
    x = normal(1, 130, 2 * 64, device=device)
    assert override(selected, x.float(), x, x, heads=2)[1] == {"heads": 2}
    with pytest.warns(UserWarning, match="with the option window"):
        assert override(selected, x, x, x, 2, window=8)[1] == {"window": 8}
    assert b200_attn.stats().served == 0


@pytest.mark.parametrize(("allowed", "precision"), [(True, "8bit"), (False, "exact")])
def test_a_model_can_refuse_8_bits(pinned_gpu, allowed, precision):
    model = SimpleNamespace(model_options={})
    model.clone = lambda: model
    B200Attention().apply(model, "8bit")
    override = model.model_options["transformer_options"]["optimized_attention_override"]
    x, options = normal(1, 130, 128), {"low_precision_attention": allowed}

    def by_sdpa(*args, **kwargs):
        return torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3)

    assert pinned_gpu.precisions_of(lambda: override(None, x, x, x, 1, **options)) == [precision]
    with b200_attn.patch(), pytest.warns(match="unknown"):  # which is for ComfyUI's own function
        ran = pinned_gpu.precisions_of(lambda: override(by_sdpa, x, x, x, 1, **options, unknown=1))
    assert ran == [precision]


def sparse_node(name, **options):
    """The node's wrapper of `apply_model`, around two blocks whose tokens begin with 70 of text."""
    network, wrappers = type(name, (), {"patch_size": (1, 2, 2)})(), []
    model = SimpleNamespace(model_options={}, model=SimpleNamespace(diffusion_model=network))
    model.clone = lambda: model
    model.add_wrapper_with_key = lambda kind, key, wrapper: wrappers.append(wrapper)
    B200Attention().apply(model, sparse="sol", **options)
    override = model.model_options["transformer_options"]["optimized_attention_override"]

    def executor(*args, **kwargs):
        x = normal(1, 370, 128)
        for kind in ("double", "single"):
            override(None, x, x, x, 1, transformer_options={"block_index": 0, "block_type": kind})

    executor.class_obj = model.model

    def run(sigma, sigmas, **inputs):
        b200_attn.stats(reset=True)
        latent, options = torch.empty(1, 16, 3, 19, 20), {"sample_sigmas": sigmas}
        wrappers[0](executor, latent, torch.tensor([sigma]), None, None, None, options, **inputs)
        return [(row.shape.partition("Sol ")[2], row.calls) for row in b200_attn.stats().rows]

    return run


def test_the_sparse_node_keeps_the_first_steps_the_first_layer_and_the_sinks(
    simulated_gpu, monkeypatch
):
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", 300)
    sigmas = torch.tensor([1.0, 0.9, 0.7, 0.3, 0.0])
    run = sparse_node("HunyuanVideo", tau=1.3, dense_steps=0.5)
    for sigma in (1.0, 0.9, 0.8):
        assert run(sigma, sigmas) == [("", 2)]
    for sigma in (0.7, 0.3):
        assert run(sigma, sigmas) == [("", 1), ("tau=1.3 sinks=0:70", 1)]
    with pytest.raises(b200_attn.InvalidArgument, match="Set dense_steps to 0"):
        run(0.3, None)
    run = sparse_node("WanModel", dense_steps=0)
    assert run(1.0, None, context_latents=[])[1] == ("tau=1 sinks=300:370", 1)
    with pytest.raises(b200_attn.InvalidArgument, match="tokens of LTXVModel"):
        sparse_node("LTXVModel")
