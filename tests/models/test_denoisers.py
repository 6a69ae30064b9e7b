"""diffusers' models under `patch`. The launch is simulated, or runs in the PTX interpreter."""

import diffusers
import pytest
import tiny_pipelines
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

import b200_attn
from b200_attn import _C
from b200_attn._kernels import table
from b200_attn._selfcheck import admission
from tests.models import pretrained
from tests.support import denoisers
from tests.support.interpreter import run_inputs
from tests.support.oracle import Inputs, check, relative_l2


def counts():
    stats = b200_attn.stats(reset=True)
    return stats.served, stats.declined, stats.copies


@pytest.mark.parametrize("name", denoisers.BUILDERS)
def test_every_call_can_be_served_and_the_output_agrees(simulated_gpu, name):
    denoiser = denoisers.build(name)
    stock = denoiser.step()
    for model in (None, denoiser.model):
        with b200_attn.patch(model):
            assert relative_l2(denoiser.step(), stock.double()) <= denoisers.TOLERANCE
        assert counts() == (denoiser.attention_calls, 0, 0)


@pytest.mark.parametrize("name", denoisers.BUILDERS)
def test_the_mean_of_v_in_place_of_attention_does_not_agree(simulated_gpu, monkeypatch, name):
    def spoil(inputs, out, lse):
        out.copy_(denoisers.mean_of_v(inputs.query, inputs.value))

    simulated_gpu.spoil = spoil
    monkeypatch.setenv(admission.SWITCH, "0")  # it would notice first
    denoiser = denoisers.build(name)
    stock = denoiser.step()
    with b200_attn.patch(), b200_attn.strict():
        assert relative_l2(denoiser.step(), stock.double()) > 5 * denoisers.TOLERANCE
    assert counts() == (denoiser.attention_calls, 0, 0)


@pytest.mark.parametrize("name", denoisers.BUILDERS)
def test_the_fallback_gives_the_same_bits(name):
    denoiser = denoisers.build(name)
    stock = denoiser.step()
    with b200_attn.patch():
        assert torch.equal(denoiser.step(), stock)
    assert counts() == (0, denoiser.attention_calls, 0)


def test_a_wan_block_runs_through_the_b200_kernel_in_the_interpreter(simulated_gpu, monkeypatch):
    def interpret(query, key, value, mask, causal, scale, *others):
        inputs = Inputs(query, key, value, mask, causal, scale)
        out, lse = run_inputs(inputs, arch=100)
        check(inputs, out, lse)
        return out, lse, 0, table.choose(100, (query.dtype, query.size(-1), mask is not None, 0))

    simulated_gpu.arch = 100
    monkeypatch.setattr(_C, "forward", interpret)
    monkeypatch.setenv(admission.SWITCH, "0")
    denoiser = denoisers.build("Wan", blocks=1)
    stock = denoiser.step()
    with b200_attn.patch():
        assert relative_l2(denoiser.step(), stock.double()) <= denoisers.TOLERANCE
    assert b200_attn.stats().kernels == {"sm_100a/attention_bf16_d128": 2}


@pytest.mark.parametrize("method", ["compile", "compile_repeated_blocks"])
def test_a_patched_model_compiles_without_a_graph_break(simulated_gpu, method):
    denoiser = denoisers.build("Wan")
    torch.compiler.reset()
    with b200_attn.patch(denoiser.model):
        eager = denoiser.step()
        getattr(denoiser.model, method)(fullgraph=True, backend="eager")
        assert torch.equal(denoiser.step(), eager)
    assert counts() == (2 * denoiser.attention_calls, 0, 0)


def test_twelve_patched_blocks_need_as_many_graphs_as_stock(simulated_gpu):
    denoiser, counter = denoisers.build("Wan", blocks=12), CompileCounter()
    torch.compiler.reset()
    denoiser.model.compile_repeated_blocks(fullgraph=True, backend=counter)
    denoiser.step()
    stock_graphs = counter.frame_count
    for _ in range(2):
        with b200_attn.patch(denoiser.model):
            denoiser.step()
    assert counter.frame_count == 2 * stock_graphs
    assert counts() == (2 * denoiser.attention_calls, 0, 0)


def test_a_patched_model_is_saved_under_its_own_class(tmp_path):
    model = denoisers.build("Wan").model
    with b200_attn.patch(model):
        model.save_pretrained(tmp_path)
    assert type(diffusers.AutoModel.from_pretrained(str(tmp_path))) is type(model)


def test_a_pipeline_s_transformer_is_patched_and_its_other_parts_only_by_the_global_patch(
    simulated_gpu,
):
    pipeline = tiny_pipelines.build("hunyuan")
    settings = tiny_pipelines.settings("hunyuan") | {"num_frames": 1, "num_inference_steps": 1}
    with b200_attn.patch(pipeline):
        alone = pipeline("A fox", **settings, generator=torch.manual_seed(0), output_type="pt")
    assert counts() == (3, 0, 0)
    with b200_attn.patch():
        whole = pipeline("A fox", **settings, generator=torch.manual_seed(0), output_type="pt")
    assert b200_attn.stats().reasons == {
        "the head size is not 64 or 128": 5,  # two text encoders of two layers each, and the VAE
    }
    assert torch.equal(whole.frames, alone.frames)


def test_both_experts_of_a_pipeline_are_patched_and_none_is_an_error(simulated_gpu):
    pipeline, experts = tiny_pipelines.build("wan"), [denoisers.build("Wan") for _ in range(2)]
    pipeline.register_modules(transformer=experts[0].model, transformer_2=experts[1].model)
    b200_attn.patch(pipeline)
    for _ in range(2):
        for expert in experts:
            expert.step()
        b200_attn.unpatch(pipeline)
    assert counts() == (2 * experts[0].attention_calls, 0, 0)

    pipeline.register_modules(transformer=None, transformer_2=None)
    with pytest.raises(ValueError, match="WanPipeline has no transformer"):
        b200_attn.patch(pipeline)


def test_a_patch_outlasts_diffusers_offloading_hooks(simulated_gpu):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    denoiser, sdpa = denoisers.build("Wan"), F.scaled_dot_product_attention
    add_hook_to_module(denoiser.model, ModelHook())
    with b200_attn.patch(denoiser.model):
        remove_hook_from_module(denoiser.model)  # as an offloading pipeline does after each run
        denoiser.step()
    denoiser.step()
    assert counts() == (denoiser.attention_calls, 0, 0)
    assert F.scaled_dot_product_attention is sdpa


def test_a_patch_reaches_layers_that_had_hooks_before_it(simulated_gpu):
    from accelerate.hooks import ModelHook, add_hook_to_module

    denoiser = denoisers.build("Wan")
    for module in denoiser.model.modules():  # as sequential offloading does
        add_hook_to_module(module, ModelHook())
    with b200_attn.patch(denoiser.model):
        denoiser.step()
    assert counts() == (denoiser.attention_calls, 0, 0)


def test_a_pretrained_model_predicts_the_same(simulated_gpu):
    try:
        model = pretrained.load("cpu")
    except OSError as error:
        pytest.skip(f"{pretrained.MODEL} could not be loaded: {error}")
    stock, _ = pretrained.predict(model, size=168)
    with b200_attn.patch(model):
        assert pretrained.predict(model, size=168)[0] == stock == list(range(len(stock)))
    assert counts() == (model.config.num_hidden_layers, 0, 0)
