"""A tiny diffusers pipeline of each model whose sinks are known, and a log of its sparse calls.

They have three layers and random weights, take embeddings in place of prompts, and give latents.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import tiny_pipelines
import torch
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3

import b200_attn
from b200_attn._core import sparsity

LAYERS, TEXT, WIDTH = 3, 70, 32
LEAST_TOKENS = 200  # above the lengths of the text and the audio, and below the videos'
_HEADS = {"num_attention_heads": 1, "attention_head_dim": 128}


def make_short_calls_sparse(monkeypatch):
    monkeypatch.setattr(sparsity, "LEAST_TOKENS", LEAST_TOKENS)


@dataclass
class Tiny:
    pipeline: Any
    generate: Callable[..., torch.Tensor]  # takes the number of steps
    runs_per_step: int
    tokens: int  # in self-attention
    sinks: range | None

    def transformers(self):
        components = self.pipeline.components.items()
        return [each for name, each in components if "transformer" in name and each is not None]

    def sparse_calls(self, steps, **options):
        """For each run of a transformer in one generation, its sparse calls by their shape."""
        log = []

        def note(*_):
            rows = b200_attn.stats(reset=True).rows
            log.append({row.shape: row.calls for row in rows if "Sol" in row.shape and row.kernel})

        hooks = [each.register_forward_hook(note) for each in self.transformers()]
        b200_attn.stats(reset=True)
        try:
            assert self.generate(steps, **options).isfinite().all()
        finally:
            for hook in hooks:
                hook.remove()
        return log

    def check(self, steps, dense, tau=1, **options):
        """All layers but the first are sparse, once the first `dense` steps are over."""
        log = self.sparse_calls(steps, **options)
        runs = self.runs_per_step
        counts = [sum(each.values()) for each in log]
        assert counts == [0] * dense * runs + [LAYERS - 1] * (steps - dense) * runs, counts
        sinks = f" sinks={self.sinks.start}:{self.sinks.stop}" if self.sinks else ""
        for shape in {shape for each in log for shape in each}:
            assert shape.count(f",{self.tokens},128]") == 2, shape
            assert shape.endswith(f" Sol tau={tau}{sinks}"), shape


def build(name, device="cpu", **options):
    torch.manual_seed(0)
    tiny = BUILDERS[name](**options)
    for each in tiny.pipeline.components.values():
        if isinstance(each, torch.nn.Module):
            torch.nn.Module.to(each.eval(), device, torch.bfloat16)  # diffusers' override warns
    tiny.pipeline.set_progress_bar_config(disable=True)
    return tiny


def _embeddings(length=TEXT, width=WIDTH):
    return torch.randn(1, length, width).bfloat16()


def _prefix(length, live):
    return (torch.arange(length) < live).long()[None]


def _placed(pipeline, arguments):
    device = pipeline.transformer.device
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


def _calling(pipeline, **arguments):
    def generate(steps, **options):
        options = _placed(pipeline, arguments) | options
        options["generator"] = torch.Generator().manual_seed(0)
        return pipeline(**options, num_inference_steps=steps, output_type="latent").frames

    return generate


def wan_transformer(**options):
    sizes = _HEADS | {"text_dim": WIDTH, "ffn_dim": WIDTH, "num_layers": LAYERS}
    return diffusers.WanTransformer3DModel(**sizes | options)


def _wan(side=144, heads=1):
    """Wan 2.2, whose second transformer takes over after the first steps."""
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=None,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        ),
        transformer=wan_transformer(num_attention_heads=heads),
        transformer_2=wan_transformer(num_attention_heads=heads),
        boundary_ratio=0.5,
    )
    prompts = {"prompt_embeds": _embeddings(), "negative_prompt_embeds": _embeddings()}
    generate = _calling(pipeline, **prompts, height=side, width=side, num_frames=9)
    return Tiny(pipeline, generate, 2, 3 * (side // 16) ** 2, None)


def _hunyuan_video():
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        **_HEADS,
        text_embed_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        mlp_ratio=0.25,
        num_layers=1,
        num_single_layers=LAYERS - 1,
        num_refiner_layers=1,
    )
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "vae"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.HunyuanVideoPipeline(
        **absent, transformer=transformer, scheduler=scheduler
    )
    generate = _calling(
        pipeline,
        prompt_embeds=_embeddings(),
        pooled_prompt_embeds=_embeddings(1)[0],
        prompt_attention_mask=_prefix(TEXT, 41),
        height=160,
        width=160,
        num_frames=9,
    )
    return Tiny(pipeline, generate, 1, 300 + TEXT, range(300, 300 + TEXT))


def _hunyuan_video15():
    transformer = diffusers.HunyuanVideo15Transformer3DModel(
        **_HEADS,
        text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH,
        image_embed_dim=WIDTH,
        mlp_ratio=0.25,
        num_layers=LAYERS,
        num_refiner_layers=1,
    )
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = diffusers.HunyuanVideo15Pipeline(
        **absent,
        vae=diffusers.AutoencoderKLHunyuanVideo15(block_out_channels=(32,) * 5, layers_per_block=0),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=1.0),
    )
    pipeline.vision_num_semantic_tokens = 30
    generate = _calling(
        pipeline,
        prompt_embeds=_embeddings(),
        prompt_embeds_mask=_prefix(TEXT, 41),
        prompt_embeds_2=_embeddings(20),
        prompt_embeds_mask_2=_prefix(20, 7),
        height=160,
        width=160,
        num_frames=9,
    )
    return Tiny(pipeline, generate, 1, 420, range(300, 420))


def ltx2_transformer():
    return diffusers.LTX2VideoTransformer3DModel(
        **_HEADS,
        cross_attention_dim=128,
        audio_num_attention_heads=1,
        audio_cross_attention_dim=64,
        caption_channels=WIDTH,
        rope_type="split",
        num_layers=LAYERS,
    )


def _ltx2():
    sizes = {
        f"{stream}_connector_{name}": size
        for stream in ("video", "audio")
        for name, size in (("num_attention_heads", 2), ("attention_head_dim", WIDTH // 2))
    }
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=WIDTH, text_proj_in_factor=1, **sizes
    )
    pipeline = diffusers.LTX2Pipeline(
        **dict.fromkeys(("text_encoder", "tokenizer", "vocoder")),
        **tiny_pipelines.ltx2_autoencoders(),
        connectors=connectors,
        transformer=ltx2_transformer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    generate = _calling(
        pipeline,
        prompt_embeds=_embeddings(128),
        prompt_attention_mask=_prefix(128, 128),
        height=320,
        width=320,
        num_frames=17,
        **dict.fromkeys(("guidance_scale", "audio_guidance_scale"), 1.0),
        **dict.fromkeys(("modality_scale", "audio_modality_scale"), 1.0),
        **dict.fromkeys(("stg_scale", "audio_stg_scale"), 0.0),
    )
    return Tiny(pipeline, generate, 1, 300, None)


def _minimax_h3():
    """The denoising part of its modular pipeline."""
    pipeline = modular_blocks_minimax_h3.MiniMaxH3CoreDenoiseStep().init_pipeline()
    transformer = diffusers.MiniMaxH3Transformer3DModel(
        **_HEADS,
        **dict.fromkeys(("hidden_size", "ffn_dim", "text_dim", "time_embed_dim"), WIDTH),
        time_embed_hidden_dim=WIDTH,
        num_layers=LAYERS,
        num_refiner_layers=1,
    )
    pipeline.update_components(
        transformer=transformer,
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(),
    )
    prompt, tags = {"prompt_embeds": _embeddings()}, torch.ones(TEXT)

    def generate(steps):
        # Its schedule counts the last sigma, at which the model does not run.
        options = {"height": 96, "width": 96, "num_frames": 124, "num_inference_steps": steps + 1}
        options |= _placed(pipeline, prompt) | {"text_token_tags": tags}
        return pipeline(**options, generator=torch.Generator().manual_seed(0), output="latents")

    audio, video = 414, 333
    return Tiny(pipeline, generate, 1, TEXT + audio + video, range(512))


BUILDERS = {
    "Wan": _wan,
    "HunyuanVideo": _hunyuan_video,
    "HunyuanVideo 1.5": _hunyuan_video15,
    "LTX-2": _ltx2,
    "MiniMax-H3": _minimax_h3,
}
