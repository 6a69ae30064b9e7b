"""The models whose sinks we know: the tokens that they join to the video's in self-attention."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from b200_attn import _scope, _sol
from b200_attn._arguments import InvalidArgument
from b200_attn._sol import Bounds

Inputs = Mapping[str, Any]  # of one run of a model, by name


class Model(NamedTuple):
    sinks: Callable[[Any, Inputs], Bounds]
    keeps_order: bool = False  # whether Ulysses gathers its tokens in the order of one rank
    says: _scope.Says = _scope.NOTHING


def _none(model: Any, inputs: Inputs) -> Bounds:
    return 0, 0


def _last(count: int) -> Bounds:
    return _sol.bounds(range(-count, 0))


def _encoders_last(model: Any, inputs: Inputs) -> Bounds:
    names = "encoder_hidden_states", "encoder_hidden_states_2", "image_embeds"
    return _last(sum(inputs[name].size(1) for name in names if inputs.get(name) is not None))


def _ltx2(model: Any, inputs: Inputs) -> Bounds:
    """Keyframes and reference videos follow the video. Audio and text have their own attention."""
    grid = [inputs.get(name) for name in ("num_frames", "height", "width")]
    if None in grid:
        raise InvalidArgument(
            "without num_frames, height and width, LTX-2's conditioning cannot be told from its "
            "video. Pass sparse=b200_attn.Sol(sinks=...), with range(0) for none."
        )
    patch = model.config.patch_size_t * model.config.patch_size**2
    return _last(max(inputs["hidden_states"].size(1) - math.prod(grid) // patch, 0))  # type: ignore[arg-type]


def _minimax_h3(model: Any, inputs: Inputs) -> Bounds:
    """Text, conditioning and audio come first. Whole blocks let similar prompts share a graph."""
    count = int(torch.cat([inputs["text_indices"], inputs["audio_indices"]]).max()) + 1
    return 0, min(-(-count // _sol.BLOCK) * _sol.BLOCK, inputs["position_ids"].size(0))


DIFFUSERS = {
    "WanTransformer3DModel": Model(_none, keeps_order=True),
    "HunyuanVideoTransformer3DModel": Model(_encoders_last),
    "HunyuanVideo15Transformer3DModel": Model(_encoders_last, says=frozenset({_scope.SQUARE_MASK})),
    "LTX2VideoTransformer3DModel": Model(_ltx2, keeps_order=True),
    "MiniMaxH3Transformer3DModel": Model(_minimax_h3, keeps_order=True),
}


def _video_tokens(model: Any, inputs: Inputs) -> int:
    sizes = zip(inputs["x"].shape[2:], model.patch_size, strict=True)
    return math.prod(-(-size // patch) for size, patch in sizes)


def _video_last(model: Any, inputs: Inputs) -> Bounds:
    return 0, -_video_tokens(model, inputs)


def _comfyui_wan(model: Any, inputs: Inputs) -> Bounds:
    """A reference image comes before the video, and reference videos after it."""
    if inputs.get("context_latents") is None:
        return _video_last(model, inputs)
    if inputs.get("reference_latent") is not None:
        raise InvalidArgument("Sol-Attn cannot have sinks both before and after the video")
    return _video_tokens(model, inputs), _sol.END


COMFYUI = {"WanModel": Model(_comfyui_wan), "HunyuanVideo": Model(_video_last)}
