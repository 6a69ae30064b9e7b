"""Whole pipelines, tiny and with random weights, for `generate_video.py --random-weights`.

They make noise, not pictures. Their transformers have head sizes that the kernels serve.
"""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

_TEXT_WIDTH = 32
_TEXT_ENCODER: dict[str, Any] = {
    "vocab_size": 384,  # that of the byte tokenizer, which needs no files
    "hidden_size": _TEXT_WIDTH,
    "intermediate_size": _TEXT_WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_HEADS = 8  # so that 2, 4 or 8 ranks can share them


def _wan() -> diffusers.DiffusionPipeline:
    text = transformers.UMT5Config(
        vocab_size=384, d_model=_TEXT_WIDTH, d_kv=16, d_ff=_TEXT_WIDTH, num_layers=1, num_heads=2
    )
    return diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=_HEADS,
            attention_head_dim=64,
            text_dim=_TEXT_WIDTH,
            ffn_dim=64,
            num_layers=1,
        ),
        vae=diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _hunyuan_video() -> diffusers.DiffusionPipeline:
    return diffusers.HunyuanVideoPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        tokenizer_2=transformers.ByT5Tokenizer(),
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**_TEXT_ENCODER)),
        text_encoder_2=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_TEXT_ENCODER)),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            num_attention_heads=_HEADS,
            attention_head_dim=64,
            rope_axes_dim=(16, 24, 24),
            text_embed_dim=_TEXT_WIDTH,
            pooled_projection_dim=_TEXT_WIDTH,
            mlp_ratio=0.25,
            num_layers=1,
            num_single_layers=1,
            num_refiner_layers=1,
        ),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
    )


def ltx2_autoencoders() -> dict[str, torch.nn.Module]:
    return {
        "vae": diffusers.AutoencoderKLLTX2Video(
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(8, 16, 32),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(ch_mult=(1, 1, 1), num_res_blocks=1),
    }


def _ltx2() -> diffusers.DiffusionPipeline:
    text = transformers.Gemma3TextConfig(**_TEXT_ENCODER, num_key_value_heads=2, head_dim=16)
    connector_sizes = {
        f"{stream}_connector_{name}": size
        for stream in ("video", "audio")
        for name, size in (("num_attention_heads", 2), ("attention_head_dim", _TEXT_WIDTH // 2))
    }
    return diffusers.LTX2Pipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.Gemma3TextModel(text),
        connectors=diffusers.LTX2TextConnectors(
            caption_channels=_TEXT_WIDTH,
            text_proj_in_factor=text.num_hidden_layers + 1,
            **connector_sizes,
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            num_attention_heads=_HEADS,
            attention_head_dim=64,
            cross_attention_dim=_HEADS * 64,
            audio_num_attention_heads=_HEADS,
            audio_cross_attention_dim=_HEADS * 64,
            caption_channels=_TEXT_WIDTH,
            rope_type="split",
            num_layers=1,
        ),
        **ltx2_autoencoders(),
        vocoder=diffusers.pipelines.ltx2.LTX2Vocoder(hidden_channels=32),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


# Each builder, and a side in pixels that gives 64 tokens a frame.
_PIPELINES: dict[str, tuple[Callable[[], diffusers.DiffusionPipeline], int]] = {
    "wan": (_wan, 128),
    "hunyuan": (_hunyuan_video, 128),
    "ltx2": (_ltx2, 256),
}


def build(family: str) -> diffusers.DiffusionPipeline:
    torch.manual_seed(0)  # every rank must draw the same weights
    pipeline = _PIPELINES[family][0]()
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            torch.nn.Module.to(component.eval(), torch.bfloat16)
    return pipeline


def settings(family: str) -> dict[str, int]:
    """Arguments for the pipeline, in place of its defaults for a full-size video."""
    return {
        "height": _PIPELINES[family][1],
        "width": _PIPELINES[family][1],
        "num_frames": 9,
        "num_inference_steps": 2,
        "max_sequence_length": 256,
    }
