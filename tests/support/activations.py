"""Real q, k and v, captured from pretrained models as they look at a photograph.

`python -m tests.support.activations` fills the cache, which can then be copied to a machine with no
network. With `--long` it fills that of the long sequences instead. Only a benchmark needs those,
and they take a download of 1.3 GB.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tests.support.oracle import Inputs

MODEL = "facebook/dinov2-small"
VIDEO_MODEL = "facebook/vjepa2-vitl-fpc64-256"
CACHE = Path(__file__).parents[2] / ".cache" / "activations.pt"
LONG_CACHE = CACHE.with_name("long_activations.pt")

_IMAGE_SIZE = 518  # 37 x 37 patches and a class token: 1,370 tokens
_LONG_IMAGE_SIZE = 896  # 64 x 64 patches and a class token: 4,097 tokens
_FRAMES, _FRAME_SIZE = 32, 256  # 16 pairs of frames of 16 x 16 patches: 4,096 tokens
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class ActivationsUnavailableError(Exception):
    pass


class _AllCapturedError(Exception):
    """Stops a model after the last layer that is needed."""


def real_inputs(dtype: torch.dtype, head_dim: int, device: torch.device | str) -> Inputs:
    """[1, 12, 1370, head_dim]: from each layer, the head whose scores range the most.

    The model's heads have 64 features. For 128 they are written twice and the scale is halved,
    which leaves the scores as they were.
    """
    captured = _load(CACHE, _capture).to(device, dtype)
    width = captured.size(-1)
    query, key, value = captured.tile(head_dim // width)
    return Inputs(query, key, value, scale=width**0.5 / head_dim)


def long_inputs(dtype: torch.dtype, head_dim: int, device: torch.device | str) -> dict[str, Inputs]:
    """[1, 6, about 4096, head_dim] for each model: a head from each of six layers.

    The models' heads have 64 features. Zeros fill the rest, and the scale stays the model's own.
    """
    inputs = {}
    for name, captured in _load(LONG_CACHE, _capture_long).items():
        width = captured.size(-1)
        padded = torch.nn.functional.pad(captured.to(device, dtype), (0, head_dim - width))
        inputs[name] = Inputs(*padded, scale=width**-0.5)
    return inputs


def _load(cache: Path, capture: Callable[[], Any]) -> Any:
    if not cache.exists():
        try:
            captured = capture()
        except (ImportError, OSError) as error:
            raise ActivationsUnavailableError(
                f"{cache} is missing, and a model could not be loaded to make it: {error}"
            ) from error
        cache.parent.mkdir(exist_ok=True)
        unfinished = cache.with_suffix(f".{os.getpid()}")  # other test workers may be reading
        torch.save(captured, unfinished)
        unfinished.replace(cache)
    return torch.load(cache)


def _capture() -> Tensor:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")
    functional = torch.nn.functional
    sdpa = functional.scaled_dot_product_attention
    with (
        mock.patch.object(functional, "scaled_dot_product_attention", wraps=sdpa) as spy,
        torch.no_grad(),
    ):
        model(photograph())
    heads = [_widest_head(*call.args[:3]) for call in spy.call_args_list]
    return torch.stack(heads, dim=2).half()


def _widest_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query[0] @ key[0].mT
    head = (scores.amax(-1) - scores.amin(-1)).amax(-1).argmax()
    return torch.stack([query[:, head], key[:, head], value[:, head]])


def _capture_long() -> dict[str, Tensor]:
    return {
        "V-JEPA 2": _capture_layers(VIDEO_MODEL, _clip(), layers=range(1, 24, 4)),
        "DINOv2": _capture_layers(MODEL, photograph(_LONG_IMAGE_SIZE), layers=range(1, 12, 2)),
    }


def _capture_layers(name: str, pixels: Tensor, layers: range) -> Tensor:
    """What SDPA is given, so after any RoPE: head 0 of the first layer, head 1 of the next, ..."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, attn_implementation="sdpa")
    functional = torch.nn.functional
    sdpa = functional.scaled_dot_product_attention
    layer_numbers, heads = count(), []

    def spy(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if next(layer_numbers) in layers:
            heads.append(torch.stack([each[:, len(heads)] for each in (query, key, value)]))
        if len(heads) == len(layers):
            raise _AllCapturedError
        return sdpa(query, key, value, **options)

    with (
        mock.patch.object(functional, "scaled_dot_product_attention", spy),
        torch.no_grad(),
        suppress(_AllCapturedError),
    ):
        model(pixels)
    return torch.stack(heads, dim=2).half()


def _clip() -> Tensor:
    """[1, frames, 3, height, width]: a zoom into the photograph, with a pan to the right."""
    picture, frames = photograph(), []
    for frame in range(_FRAMES):
        top, left, side = 2 * frame, 5 * frame, _IMAGE_SIZE - 8 * frame
        window = picture[..., top : top + side, left : left + side]
        frames.append(
            torch.nn.functional.interpolate(window, _FRAME_SIZE, mode="bicubic", antialias=True)
        )
    return torch.stack(frames, dim=1)


def photograph(size: int = _IMAGE_SIZE) -> Tensor:
    from matplotlib import cbook, image

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(image.imread(file, format="jpg")) / 255
    pixels = (pixels - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_STD)
    batch = pixels.permute(2, 0, 1).unsqueeze(0)
    return torch.nn.functional.interpolate(batch, size=size, mode="bicubic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="capture the long sequences")
    if parser.parse_args().long:
        for name, captured in _load(LONG_CACHE, _capture_long).items():
            print(f"{LONG_CACHE}, {name}: {list(captured.shape)}")
    else:
        print(f"{CACHE}: {list(_load(CACHE, _capture).shape)}")


if __name__ == "__main__":
    main()
