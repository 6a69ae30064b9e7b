"""The transformers of diffusers' video and image models, with random weights, and their inputs.

`published` has a model's own widths and a default video's length, in two blocks. Otherwise all is
tiny, but the head size is one that the kernels serve.

Attention must matter to a model's output, or comparing outputs would say nothing about it.
"""

from dataclasses import dataclass

import diffusers
import torch

HUNYUAN_PROMPT_TOKENS = 41
# The relative L2 distance from the stock model's bf16 output that right attention stays within.
TOLERANCE = torch.finfo(torch.bfloat16).eps
_EMBEDDINGS = ("pooled_projections", "image_embeds")


@dataclass
class Denoiser:
    model: torch.nn.Module
    inputs: dict
    attention_calls: int  # in one step

    @torch.no_grad()
    def step(self):
        """All of the model's outputs, flattened into one."""
        outputs = self.model(**self.inputs, return_dict=False)
        return outputs[0] if len(outputs) == 1 else torch.cat([each.flatten() for each in outputs])


def build(name, device="cpu", dtype=torch.bfloat16, published=False, **options):
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs, calls = (BUILDERS | _WITH_OWN_TESTS)[name](published, **options)
    torch.nn.Module.to(model, dtype)  # diffusers' override warns about its own float32 modules
    inputs = {
        key: value.to(dtype) if "hidden_states" in key or key in _EMBEDDINGS else value
        for key, value in inputs.items()
    }
    return Denoiser(model.eval(), inputs, calls)


def mean_of_v(query, value):
    """Wrong attention that has the right shape and size, and that a comparison must notice."""
    return value.mean(-2, keepdim=True).expand_as(query)


@torch.no_grad()
def _strengthen_attention(model, value_gain):
    """As initialised, attention is close to the mean of V, and small gates hide the difference.

    Scores three times as large leave each row few keys, also among 100,000. The gain makes up for
    the gates. More of either also magnifies rounding, which must stay well within TOLERANCE.
    """
    for name, parameter in model.named_parameters():
        if name.endswith(("norm_q.weight", "norm_added_q.weight")):
            parameter *= 3
        elif name.endswith(("to_v.weight", "add_v_proj.weight")):
            parameter *= value_gain


def _wan(published, blocks=2):
    """Wan 2.1 1.3B at 480 x 832 x 81."""
    heads, ffn, text = (12, 8960, (512, 4096)) if published else (4, 64, (70, 32))
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=heads, ffn_dim=ffn, text_dim=text[1], num_layers=blocks
    )
    _strengthen_attention(model, value_gain=2)
    inputs = {
        "hidden_states": torch.randn(1, 16, *((21, 60, 104) if published else (3, 12, 20))),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, *text),
    }
    return model, inputs, 2 * blocks


def _ltx2(published):
    """LTX-2 at 512 x 768 x 121, with its audio, as a batch of two for guidance.

    Its six attention layers to a block matter enough as they are.
    """
    heads, text_len, text_dim = (32, 1024, 3840) if published else (4, 136, 32)
    (frames, height, width), audio_len = ((16, 16, 24), 126) if published else ((3, 6, 8), 66)
    model = diffusers.LTX2VideoTransformer3DModel(
        num_attention_heads=heads,
        cross_attention_dim=heads * 128,
        audio_num_attention_heads=heads,
        audio_cross_attention_dim=heads * 64,
        caption_channels=text_dim,
        rope_type="split",
        num_layers=2,
    )
    inputs = {
        "hidden_states": torch.randn(2, frames * height * width, 128),
        "audio_hidden_states": torch.randn(2, audio_len, 128),
        "encoder_hidden_states": torch.randn(2, text_len, text_dim),
        "audio_encoder_hidden_states": torch.randn(2, text_len, text_dim),
        "timestep": torch.full((2,), 500.0),
        "encoder_attention_mask": _prefixes([text_len, 50], text_len),
        "audio_encoder_attention_mask": _prefixes([text_len, 50], text_len),
        "video_coords": model.rope.prepare_video_coords(
            2, frames, height, width, torch.get_default_device()
        ),
        "audio_num_frames": audio_len,
    }
    return model, inputs, 2 * 6


def _hunyuan_video(published, latent=(33, 90, 160)):
    """HunyuanVideo at 720 x 1280 x 129: a dual block, a single block and the text refiner."""
    heads, text_len, text_dim = (24, 256, 4096) if published else (4, 136, 32)
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_attention_heads=heads, text_embed_dim=text_dim, num_layers=1, num_single_layers=1
    )
    _strengthen_attention(model, value_gain=4)
    inputs = {
        "hidden_states": torch.randn(1, 16, *(latent if published else (3, 12, 20))),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, text_len, text_dim),
        "encoder_attention_mask": _prefixes([HUNYUAN_PROMPT_TOKENS], text_len),
        "pooled_projections": torch.randn(1, 768),
        "guidance": torch.tensor([6000.0]),
    }
    return model, inputs, 2 + model.config.num_refiner_layers


def _hunyuan_video15(published, latent=(31, 30, 53), batch=1):
    """HunyuanVideo 1.5 at 480 x 848 x 121, from text: two blocks and the text refiner.

    Its three encoders give 1,985 tokens, nearly all of them padding.
    """
    heads, text_dim, lengths = (16, 3584, (1000, 256, 729)) if published else (2, 32, (136, 20, 50))
    text_len, glyph_len, image_len = lengths
    model = diffusers.HunyuanVideo15Transformer3DModel(
        num_attention_heads=heads, text_embed_dim=text_dim, num_layers=2
    )
    _strengthen_attention(model, value_gain=4)
    prompts = [HUNYUAN_PROMPT_TOKENS // (sample + 1) for sample in range(batch)]
    inputs = {
        "hidden_states": torch.randn(batch, 65, *(latent if published else (3, 6, 10))),
        "timestep": torch.full((batch,), 500.0, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.randn(batch, text_len, text_dim),
        "encoder_attention_mask": _prefixes(prompts, text_len),
        "encoder_hidden_states_2": torch.randn(batch, glyph_len, 1472),
        "encoder_attention_mask_2": _prefixes([7] * batch, glyph_len),
        "image_embeds": torch.zeros(batch, image_len, 1152),
    }
    return model, inputs, 2 + model.config.num_refiner_layers


def _cogvideox(published):
    """CogVideoX 5B at 480 x 720 x 49, as a batch of two for guidance."""
    heads, text = (48, (226, 4096)) if published else (2, (10, 32))
    frames, height, width = (13, 60, 90) if published else (3, 12, 20)
    model = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=heads,
        max_text_seq_length=text[0],
        text_embed_dim=text[1],
        use_rotary_positional_embeddings=True,
        num_layers=2,
    )
    _strengthen_attention(model, value_gain=4)
    grid = height // 2, width // 2
    rotary = diffusers.models.embeddings.get_3d_rotary_pos_embed(64, ((0, 0), grid), grid, frames)
    inputs = {
        "hidden_states": torch.randn(2, frames, 16, height, width),
        "encoder_hidden_states": torch.randn(2, *text),
        "timestep": torch.full((2,), 500.0),
        "image_rotary_emb": rotary,
    }
    return model, inputs, 2


def _flux(published):
    """Flux.1 at 1024 x 1024: a dual block and a single block."""
    heads, text, side = (24, (512, 4096), 64) if published else (2, (10, 32), 12)
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=heads, joint_attention_dim=text[1], num_layers=1, num_single_layers=1
    )
    _strengthen_attention(model, value_gain=4)
    positions = torch.arange(side).float()
    inputs = {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, *text),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(positions[:1], positions, positions),
        "txt_ids": torch.zeros(text[0], 3),
    }
    return model, inputs, 2


def _prefixes(lengths, total):
    return (torch.arange(total) < torch.tensor(lengths).unsqueeze(1)).long()


BUILDERS = {
    "Wan": _wan,
    "LTX-2": _ltx2,
    "HunyuanVideo": _hunyuan_video,
    "CogVideoX": _cogvideox,
    "Flux": _flux,
}
# Not for the tests that run every model: its stock attention needs 13 GB at the published length.
_WITH_OWN_TESTS = {"HunyuanVideo 1.5": _hunyuan_video15}
