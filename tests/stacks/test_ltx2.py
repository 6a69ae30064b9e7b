"""LTX-2's current code, from the checkout of Lightricks/LTX-2 that B200_ATTN_TEST_LTX2 names."""

import json
from types import SimpleNamespace

import pytest
import torch

import b200_attn
from b200_attn.integrations.ltx import attention, install, module_op
from tests.stacks import hosts
from tests.stacks.hosts import assert_agrees, assert_all_served, assert_attention_matters
from tests.support.tensors import normal

BLOCKS, HEADS = 2, 4
CALLS = 6 * BLOCKS
CONFIG = {
    "num_layers": BLOCKS,
    "num_attention_heads": HEADS,
    "audio_num_attention_heads": HEADS,
    "cross_attention_dim": HEADS * 128,
    "audio_cross_attention_dim": HEADS * 64,
    "caption_proj_before_connector": True,
    # The rest is the same in every model, and is checked when one is built.
    "activation_fn": "gelu-approximate",
    "dropout": 0.0,
    "num_embeds_ada_norm": 1000,
    "positional_embedding_type": "rope",
    "qk_norm": "rms_norm",
    "standardization_norm": "rms_norm",
    **dict.fromkeys(("attention_bias", "av_cross_ada_norm", "cross_attention_norm"), True),
    **dict.fromkeys(("use_audio_video_cross_attention", "use_middle_indices_grid"), True),
    **dict.fromkeys(("double_self_attention", "norm_elementwise_affine", "share_ff"), False),
    **dict.fromkeys(("only_cross_attention", "upcast_attention", "use_linear_projection"), False),
}


@pytest.fixture(scope="module", autouse=True)
def _ltx2():
    folders = "packages/ltx-core/src", "packages/ltx-pipelines/src"
    with hosts.checkout("B200_ATTN_TEST_LTX2", *folders, hiding=("ltx_core", "ltx_pipelines")):
        yield


@pytest.fixture(autouse=True)
def _strict():
    """So short a prompt would otherwise be left to SDPA."""
    with b200_attn.strict():
        yield


@torch.no_grad()
def build(device, **options):
    from ltx_core.model.transformer import LTXModelConfigurator

    torch.manual_seed(0)
    model = LTXModelConfigurator.from_metadata({"config": {"transformer": CONFIG}}, **options)
    for name, parameter in model.named_parameters():
        if "scale_shift_table" in name:  # left uninitialised
            parameter.normal_(std=0.1)
        elif name.endswith("q_norm.weight"):  # or attention would be close to the mean of V
            parameter *= 2
    return model.to(device, torch.bfloat16).eval()


def step(model, device):
    """Video and audio, for two prompts of which one is padded."""
    from ltx_core.model.transformer import Modality

    def modality(length, axes, width):
        starts = 20 * torch.rand(2, axes, length, device=device)
        return Modality(
            latent=normal(2, length, 128, device=device),
            sigma=torch.full((2,), 0.5, device=device),
            timesteps=torch.full((2, length), 0.5, device=device),
            positions=torch.stack([starts, starts + 1], dim=-1),
            context=normal(2, 136, width, device=device),
            context_mask=(torch.arange(136) < torch.tensor([[136], [50]])).long().to(device),
        )

    torch.manual_seed(1)
    video = modality(6144 if device == "cuda" else 144, 3, HEADS * 128)
    outputs = model(video, modality(126, 1, HEADS * 64), None)
    return torch.cat([each.flatten() for each in outputs])


def stock_step(device):
    """With PyTorch's attention, whatever else is installed."""
    from ltx_core.model.transformer.attention import PytorchAttention
    from ltx_core.model.transformer.transformer import TransformerOpsConfig

    ops = TransformerOpsConfig.from_functions(PytorchAttention(), PytorchAttention())
    return step(build(device, ops=ops), device)


def test_every_call_is_served_and_the_output_agrees(device, record_property):
    stock = stock_step(device)
    assert_attention_matters(lambda: stock_step(device), stock)
    model = build(device)
    install(model)
    distance = assert_agrees(step(model, device), stock)
    assert_all_served(CALLS)
    record_property("figure", f"LTX-2's own code on {device}: {distance:.2e} from stock")


def test_the_callable_serves_both_slots_of_a_new_model(device):
    from ltx_core.model.transformer.transformer import TransformerOpsConfig

    model = build(device, ops=TransformerOpsConfig.from_functions(attention, attention))
    assert_agrees(step(model, device), stock_step(device))
    assert_all_served(CALLS)


@pytest.fixture
def checkpoint(tmp_path):
    from safetensors.torch import save_file

    weights = build("cpu").state_dict()
    weights = {f"model.diffusion_model.{name}": each for name, each in weights.items()}
    path = str(tmp_path / "model.safetensors")
    save_file(weights, path, {"config": json.dumps({"transformer": CONFIG})})
    return path


def test_a_builder_takes_the_module_op(device, checkpoint):
    from ltx_core.loader import SingleGPUModelBuilder
    from ltx_core.model.transformer import LTXV_MODEL_COMFY_RENAMING_MAP, LTXModelConfigurator

    builder = SingleGPUModelBuilder(
        model_class_configurator=LTXModelConfigurator,
        model_path=checkpoint,
        model_sd_ops=LTXV_MODEL_COMFY_RENAMING_MAP,
        module_ops=(module_op(),),
    )
    assert_agrees(step(builder.build(device=torch.device(device)), device), stock_step(device))
    assert_all_served(CALLS)


def test_every_stage_of_a_pipeline_is_served(device, checkpoint):
    pytest.importorskip("OpenImageIO")  # ltx-pipelines needs it
    from ltx_pipelines.utils.blocks import DiffusionStage

    def stage():
        return DiffusionStage.from_checkpoint(checkpoint, torch.bfloat16, torch.device(device))

    pipeline = SimpleNamespace(stage_1=stage(), stage_2=stage(), dtype=torch.bfloat16)
    pipeline.stage_1._build_transformer()  # a stage keeps the empty model that it has built
    install(pipeline)
    for each in (pipeline.stage_1, pipeline.stage_2):
        assert_agrees(step(each._build_transformer().velocity_model, device), stock_step(device))
        assert_all_served(CALLS)


def test_sequence_parallelism_keeps_its_exchanges(device):
    from ltx_core.multigpu.transformer.sequence_parallel import (
        create_video_self_attention_module_ops,
    )

    exchanges = []

    def send_recv_qkv(*tensors):
        exchanges.append(tensors)
        return tensors

    one_rank = SimpleNamespace(world_size=1, send_recv_qkv=send_recv_qkv, gather_heads=lambda x: x)
    model = create_video_self_attention_module_ops(one_rank).mutator(build(device))
    for block in model.transformer_blocks:  # its wrapper would need a process group
        layer = block.video_to_audio_attn
        layer.attention_function = layer.attention_function.original_attention
    install(model)
    assert_agrees(step(model, device), stock_step(device))
    assert_all_served(CALLS)
    assert len(exchanges) == BLOCKS


def test_what_cannot_be_installed_is_named_and_nothing_changes():
    with pytest.raises(TypeError, match=r"str is not a torch\.nn\.Module"):
        install("model")
    with pytest.raises(ValueError, match="Linear has none of ltx-core's Attention layers"):
        install(torch.nn.Linear(1, 1))
    model = build("cpu")
    model.transformer_blocks[1].attn2.masked_attention_function = lambda *args: None
    with pytest.raises(ValueError, match=r"masked_attention_function is .* not ltx-core's"):
        install(model)
    assert model.transformer_blocks[0].attn1.attention_function is not attention
