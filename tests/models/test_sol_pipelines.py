"""`patch(pipe, sparse=...)`: which calls of diffusers' pipelines become sparse. No kernel runs."""

import copy
import functools
import gc
import weakref
from types import SimpleNamespace

import diffusers
import pytest
import torch

import b200_attn
from b200_attn import InvalidArgument, Sol
from b200_attn._core import sparsity
from b200_attn.integrations import diffusers_hunyuan_video15
from tests.support import denoisers, sol_pipelines
from tests.support.sol_pipelines import LAYERS, build


@pytest.fixture(autouse=True)
def _short_calls_are_sparse(simulated_gpu, monkeypatch):
    """Attention gives zeros, which saves the oracle's time."""
    sol_pipelines.make_short_calls_sparse(monkeypatch)
    simulated_gpu.computes = False
    simulated_gpu.spoil = lambda inputs, out, lse: out.zero_()
    yield
    b200_attn.unpatch()


@pytest.fixture
def wan():
    """With no guidance, which would double the time."""
    tiny = build("Wan")
    tiny.generate, tiny.runs_per_step = functools.partial(tiny.generate, guidance_scale=1.0), 1
    return tiny


@pytest.mark.parametrize("name", sol_pipelines.BUILDERS)
def test_each_known_model_is_sparse_in_the_right_calls_with_the_right_sinks(name):
    tiny = build(name)
    classes = [type(each) for each in tiny.pipeline.transformer.modules()]
    with b200_attn.patch(tiny.pipeline, sparse="sol"):
        tiny.check(steps=3, dense=1)
    assert [type(each) for each in tiny.pipeline.transformer.modules()] == classes


@pytest.mark.parametrize(("dense_steps", "dense"), [(0, 0), (0.4, 2), (0.41, 3), (1, 1), (1.0, 5)])
def test_a_share_or_a_count_of_steps_is_dense_across_both_transformers(wan, dense_steps, dense):
    b200_attn.patch(wan.pipeline, sparse=Sol(tau=1.5), dense_steps=dense_steps)
    wan.check(steps=5, dense=dense, tau=1.5)


def test_each_generation_warms_up_also_after_an_interrupt_and_with_a_new_scheduler(wan):
    def interrupt(pipeline, step, *_):
        if step == 2:
            raise KeyboardInterrupt
        return {}

    b200_attn.patch(wan.pipeline, sparse="sol", dense_steps=0.5)
    with pytest.raises(KeyboardInterrupt):
        wan.generate(4, callback_on_step_end=interrupt)
    wan.check(steps=4, dense=2)
    wan.pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    wan.check(steps=6, dense=3)


def test_video_to_video_counts_the_steps_that_it_takes(wan):
    parts = {name: getattr(wan.pipeline, name) for name in ("transformer", "scheduler")}
    pipeline = diffusers.WanVideoToVideoPipeline(None, None, vae=None, **parts)
    pipeline.set_progress_bar_config(disable=True)
    options = {"prompt_embeds": torch.randn(1, 70, 32), "latents": torch.randn(1, 16, 3, 18, 18)}
    options |= {"strength": 0.5, "guidance_scale": 1.0, "output_type": "latent"}

    def generate(steps):
        return pipeline(**options, num_inference_steps=2 * steps).frames

    b200_attn.patch(pipeline, sparse="sol", dense_steps=2)
    sol_pipelines.Tiny(pipeline, generate, 1, wan.tokens, None).check(steps=4, dense=2)


def test_nothing_is_sparse_unasked_or_where_a_patch_refuses(wan):
    with b200_attn.patch(wan.pipeline, precision="8bit"):
        assert not any(wan.sparse_calls(2))
    b200_attn.patch(wan.pipeline, sparse="sol", dense_steps=0)
    with b200_attn.patch(sparse=False):
        assert not any(wan.sparse_calls(2))
    b200_attn.patch(wan.pipeline.transformer.blocks[1], sparse=False)
    assert [sum(each.values()) for each in wan.sparse_calls(3)] == [1, 1, 2]


def test_a_sol_keeps_the_known_sinks_unless_it_names_its_own():
    tiny = build("HunyuanVideo")
    for sinks, expected in ((None, tiny.sinks), (range(5, 9), range(5, 9)), (range(0), None)):
        tiny.sinks = expected
        with b200_attn.patch(tiny.pipeline, sparse=Sol(2, sinks), dense_steps=0):
            tiny.check(steps=1, dense=0, tau=2)


def test_hunyuan_video_15_s_square_mask_becomes_the_mask_of_keys(simulated_gpu):
    tiny = build("HunyuanVideo 1.5")
    b200_attn.patch(tiny.pipeline, sparse="sol", dense_steps=0)
    tiny.generate(1)
    from_square = simulated_gpu.launches[-1].attn_mask
    diffusers_hunyuan_video15.install(tiny.pipeline.transformer)
    tiny.check(steps=1, dense=0)
    assert torch.equal(from_square, simulated_gpu.launches[-1].attn_mask)


def test_ltx2_s_appended_conditioning_is_a_sink():
    model = torch.nn.Module.to(sol_pipelines.ltx2_transformer(), torch.bfloat16)
    sizes = {"hidden_states": (300, 128), "audio_hidden_states": (9, 128)}
    sizes |= dict.fromkeys(("encoder_hidden_states", "audio_encoder_hidden_states"), (9, 32))
    inputs = {name: torch.randn(1, *size).bfloat16() for name, size in sizes.items()}
    inputs["video_coords"] = model.rope.prepare_video_coords(1, 3, 10, 10, "cpu")
    inputs |= {"timestep": torch.ones(1), "audio_num_frames": 9}
    b200_attn.patch(model, sparse="sol", dense_steps=0)
    with torch.no_grad():
        model(**inputs, num_frames=2, height=10, width=10)
        with pytest.raises(InvalidArgument, match="cannot be told from its video"):
            model(**inputs)
    [row] = [row for row in b200_attn.stats().rows if "Sol" in row.shape]
    assert row.shape.endswith("sinks=200:300") and row.calls == LAYERS - 1


def test_an_unknown_model_needs_a_sol_and_keeps_its_first_layer_dense(monkeypatch):
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", 100)
    flux = denoisers.build("Flux")
    with pytest.raises(InvalidArgument, match=r"FluxTransformer2DModel.*Pass sparse=b200_attn.Sol"):
        b200_attn.patch(flux.model, sparse="sol", dense_steps=0)
    b200_attn.patch(flux.model, sparse=Sol(sinks=range(10)), dense_steps=0)
    flux.step()
    assert (b200_attn.stats().served, b200_attn.stats().sparse) == (2, 1)


def test_where_the_steps_cannot_be_seen_it_asks_for_no_dense_steps(wan):
    with pytest.raises(InvalidArgument, match=r"a module alone.*dense_steps=0"):
        b200_attn.patch(wan.pipeline.transformer, sparse="sol")
    wan.pipeline.scheduler = diffusers.DDIMScheduler()
    with pytest.raises(InvalidArgument, match=r"DDIMScheduler.*dense_steps=0"):
        b200_attn.patch(wan.pipeline, sparse="sol")
    assert type(wan.pipeline.transformer) is diffusers.WanTransformer3DModel


@pytest.mark.parametrize(
    ("name", "ring_degree", "message"), [("Wan", 2, "ring"), ("HunyuanVideo", 1, "another order")]
)
def test_parallelism_that_would_change_the_result_is_refused(name, ring_degree, message):
    tiny = build(name)
    b200_attn.patch(tiny.pipeline, sparse="sol")
    layout = SimpleNamespace(ring_degree=ring_degree)
    tiny.pipeline.transformer._parallel_config = SimpleNamespace(context_parallel_config=layout)
    with pytest.raises(InvalidArgument, match=message):
        tiny.generate(2)
    with pytest.raises(InvalidArgument, match=message):
        b200_attn.patch(tiny.pipeline, sparse="sol")


def test_a_copy_is_dense_and_a_patched_pipeline_can_be_freed():
    tiny = build("Wan")
    b200_attn.patch(tiny.pipeline, sparse="sol")
    model, pipeline = tiny.pipeline.transformer, weakref.ref(tiny.pipeline)
    del tiny
    gc.collect()
    assert pipeline() is None
    inputs = (
        torch.randn(1, 16, 3, 20, 20).bfloat16(),
        torch.ones(1),
        torch.randn(1, 9, 32).bfloat16(),
    )
    with torch.no_grad():
        copy.deepcopy(model)(*inputs)
        with pytest.raises(InvalidArgument, match="is gone"):
            model(*inputs)
    assert (b200_attn.stats().served, b200_attn.stats().sparse) == (2 * LAYERS, 0)
