"""Runs Wan with dense attention for its first steps, and with sliding tiles for the others.

Such a mask changes the video, and we have not judged by how much. The defaults are not tuned.

python examples/sliding_tiles.py "A fox trots through fresh snow" --dense-steps 12
python examples/sliding_tiles.py "Fox" --random-weights --dense-steps 1 --tile 1 8 8 --window 1 1 1
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import generate_video
import torch
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

import b200_attn
from b200_attn.masks import SlidingTiles, sliding_tiles

WAN = generate_video.FAMILIES["wan"]


class SlidingTileProcessor:
    """Wan's self-attention, as a diffusers attention processor, within a window of tiles."""

    def __init__(self, tiles: SlidingTiles, precision: str = "exact") -> None:
        self.tiles = tiles
        self.precision = precision

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: None,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        tiles = self.tiles
        # From here on the tokens, and their positions, are in the order of the tiles.
        tokens = hidden_states[:, tiles.order]
        cos, sin = (each[0, tiles.order, 0] for each in rotary_emb)

        projections = (
            attn.norm_q(attn.to_q(tokens)),
            attn.norm_k(attn.to_k(tokens)),
            attn.to_v(tokens),
        )
        query, key, value = (x.unflatten(2, (attn.heads, -1)).transpose(1, 2) for x in projections)
        out = b200_attn.attention(
            apply_rotary_emb(query, (cos, sin)),
            apply_rotary_emb(key, (cos, sin)),
            value,
            tiles.attn_mask,
            block_mask=tiles.block_mask,
            block_size=tiles.block_size,
            precision=self.precision,
        )
        return attn.to_out[0](out.transpose(1, 2)[:, tiles.inverse].flatten(2))


@contextmanager
def tiles_after(
    pipeline: Any,
    dense_steps: int,
    tile: Sequence[int],
    window: Sequence[int],
    precision: str = "exact",
) -> Iterator[dict[str, Any]]:
    """Gives the arguments with which one run of the pipeline changes over to sliding tiles."""
    transformers = [  # Wan 2.2 has two
        each for each in (pipeline.transformer, pipeline.transformer_2) if each is not None
    ]
    stock = {block.attn1: block.attn1.processor for each in transformers for block in each.blocks}

    def on_step_end(_: Any, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> Any:
        if step + 1 == dense_steps:
            latents, patch = tensors["latents"], transformers[0].config.patch_size
            size = [length // side for length, side in zip(latents.shape[2:], patch, strict=True)]
            tiles = sliding_tiles(size, tile, window, device=latents.device)
            print(f"The mask keeps {tiles.block_mask.float().mean():.0%} of the blocks")
            for layer in stock:
                layer.set_processor(SlidingTileProcessor(tiles, precision))
        return tensors

    try:
        yield {"callback_on_step_end": on_step_end}
    finally:
        for layer, processor in stock.items():
            layer.set_processor(processor)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, positive = parser.add_argument, generate_video.positive
    sides = {"type": positive, "nargs": 3, "metavar": ("FRAMES", "HEIGHT", "WIDTH")}
    add("prompt")
    add("--model", default="wan", help="a Wan pipeline's hub name or folder; default: 2.1 1.3B")
    add("--output", type=Path, default=Path("video.mp4"))
    add("--dense-steps", type=positive, default=12, help="default: 12, of Wan's 50")
    add("--tile", default=(4, 8, 8), help="in tokens; default: 4 8 8", **sides)
    add("--window", default=(3, 3, 3), help="in tiles; default: 3 3 3", **sides)
    for name in ("height", "width", "frames", "steps"):
        add(f"--{name}", type=positive, help="default: the pipeline's own")
    add("--seed", type=int, default=0)
    add("--precision", **generate_video.PRECISION_OPTION)
    add("--random-weights", action="store_true", help="a tiny model that needs no download")
    parser.set_defaults(negative_prompt=None, guidance=None, offload=False)
    options = parser.parse_args()
    if options.output.suffix != ".mp4" or not options.output.parent.is_dir():
        parser.error(f"--output {options.output} must be an .mp4 file in a folder that exists")
    return options


def run(options: argparse.Namespace) -> None:
    if generate_video.find_family(options.model) is not WAN:
        raise ValueError(f"--model {options.model} is not a Wan pipeline")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pipeline = generate_video.load(options, WAN, device)
    arguments = generate_video.pipeline_arguments(options, WAN)
    tiling = options.dense_steps, options.tile, options.window
    with (
        # The patch is for the dense steps, and for cross-attention.
        b200_attn.patch(pipeline, precision=options.precision),
        tiles_after(pipeline, *tiling, options.precision) as change_over,
    ):
        clip = generate_video.generate(pipeline, arguments | change_over, options.seed, False)
    print(b200_attn.stats())
    if options.dense_steps >= pipeline.num_timesteps:
        print(
            f"All {pipeline.num_timesteps} steps were dense. Lower --dense-steps to use the tiles."
        )
    print(f"Took {clip.seconds:.2f} s")
    generate_video.save(clip, options.output, generate_video.frame_rate(pipeline, WAN), pipeline)


def main() -> None:
    try:
        run(parse_arguments())
    except (OSError, ValueError) as error:  # a model that is not found, or sizes that it refuses
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
