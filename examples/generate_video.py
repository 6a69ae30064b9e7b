"""Turns a prompt into an .mp4 with Wan 2.1 or 2.2, LTX-2 or HunyuanVideo, on b200_attn's kernels.

python examples/generate_video.py "A fox trots through fresh snow"
python examples/generate_video.py "A fox" --sparse --compare
python examples/generate_video.py "A fox" --model ltx2 --random-weights --compare
torchrun --nproc-per-node 4 examples/generate_video.py "A fox" --model hunyuan
"""

import argparse
import math
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import b200_attn

try:
    import av  # noqa: F401  (it writes the file, and must not turn out missing after a long run)
    import diffusers
    import several_gpus
    import tiny_pipelines
    from diffusers.utils import encode_video

    import b200_attn.integrations.diffusers
except ModuleNotFoundError as missing:
    sys.exit(f"{missing}. This example needs `pip install '.[video]'`, run in the checkout.")


@dataclass(frozen=True)
class Family:
    name: str
    pipeline_class: str
    default_model: str
    fps: int


FAMILIES = {
    family.name: family
    for family in (
        Family("wan", "WanPipeline", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 16),
        Family("ltx2", "LTX2Pipeline", "Lightricks/LTX-2", 24),
        Family("hunyuan", "HunyuanVideoPipeline", "hunyuanvideo-community/HunyuanVideo", 24),
    )
}


PRECISION_OPTION: dict[str, Any] = {
    "choices": ("exact", "8bit"),
    "default": "exact",
    "help": "of attention; 8bit changes the video, and we have not judged by how much",
}


@dataclass(frozen=True)
class Clip:
    frames: torch.Tensor  # uint8 [frames, height, width, 3]
    audio: torch.Tensor | None
    seconds: float  # taken to generate it


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def share_or_count(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt")
    add("--model", default="wan", help=f"{', '.join(FAMILIES)}, a hub name or a folder")
    add("--output", type=Path, default=Path("video.mp4"))
    add("--negative-prompt")
    for name in ("height", "width", "frames", "steps", "fps"):
        add(f"--{name}", type=positive, help="default: the pipeline's own")
    add("--guidance", type=float, help="default: the pipeline's own")
    add("--seed", type=int, default=0)
    add("--precision", **PRECISION_OPTION)
    add("--sparse", action="store_true", help="Sol-Attn, which changes the video; see --compare")
    add("--tau", type=float, default=1.0, help="with --sparse: higher is sparser (default: 1)")
    add("--dense-steps", type=share_or_count, default=0.2, help="with --sparse (default: 0.2)")
    add("--compare", action="store_true", help="run stock SDPA too; report both times and PSNR")
    add("--random-weights", action="store_true", help="a tiny model that needs no download")
    add("--offload", action="store_true", help="keep only the running component on the GPU")
    add("--ring", type=positive, default=1, help="ring degree under torchrun; the rest is Ulysses")
    options = parser.parse_args()

    if options.random_weights and options.model not in FAMILIES:
        parser.error(f"--random-weights needs --model to be one of {', '.join(FAMILIES)}")
    if options.output.suffix != ".mp4" or not options.output.parent.is_dir():
        parser.error(f"--output {options.output} must be an .mp4 file in a folder that exists")
    if (ranks := several_gpus.world_size()) % options.ring != 0:
        parser.error(f"--ring {options.ring} must divide the number of ranks, which is {ranks}")
    if options.compare and options.ring > 1:
        parser.error("--compare cannot go with --ring, which diffusers' SDPA backend refuses")
    if options.sparse and options.ring > 1:
        parser.error("--sparse cannot go with --ring, in which no rank sees all the keys")
    if options.offload and not torch.cuda.is_available():
        parser.error("--offload needs a GPU, and PyTorch sees none")
    return options


def find_family(model: str) -> Family:
    if model in FAMILIES:
        return FAMILIES[model]
    pipeline_class = diffusers.DiffusionPipeline.load_config(model)["_class_name"]
    for family in FAMILIES.values():
        if family.pipeline_class == pipeline_class:
            return family
    known = ", ".join(family.pipeline_class for family in FAMILIES.values())
    raise ValueError(f"{model} holds a {pipeline_class}, and this example runs only {known}")


def load(options: argparse.Namespace, family: Family, device: torch.device) -> Any:
    if options.random_weights:
        pipeline = tiny_pipelines.build(family.name)
    else:
        source = family.default_model if options.model in FAMILIES else options.model
        vae_dtype = torch.float32 if family.name == "wan" else torch.bfloat16
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            source, dtype={"default": torch.bfloat16, "vae": vae_dtype}
        )
    if family.name != "wan":
        pipeline.vae.enable_tiling()  # these decode all frames at once
    if options.offload:
        pipeline.enable_model_cpu_offload(device=device)
        return pipeline
    return pipeline.to(device)


def pipeline_arguments(options: argparse.Namespace, family: Family) -> dict[str, Any]:
    chosen = {
        "prompt": options.prompt,
        "negative_prompt": options.negative_prompt,
        "height": options.height,
        "width": options.width,
        "num_frames": options.frames,
        "num_inference_steps": options.steps,
        "guidance_scale": options.guidance,
        "frame_rate": options.fps if family.name == "ltx2" else None,
    }
    defaults = tiny_pipelines.settings(family.name) if options.random_weights else {}
    return defaults | {name: value for name, value in chosen.items() if value is not None}


def frame_rate(pipeline: Any, family: Family) -> int:
    # Wan 2.2 5B, which has a timestep for each token, was trained at another rate than the others.
    return 24 if pipeline.config.get("expand_timesteps") else family.fps


def generate(pipeline: Any, arguments: dict[str, Any], seed: int, warm_up: bool) -> Clip:
    if warm_up:  # so that neither contender is timed while it loads and tunes kernels
        pipeline(**arguments | {"num_inference_steps": 2}, output_type="np")
        b200_attn.stats(reset=True)
    start = time.perf_counter()
    result = pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")
    seconds = time.perf_counter() - start
    frames = torch.from_numpy(result.frames[0])
    if not frames.isfinite().all():
        raise ValueError("the pipeline gave frames that are not finite")
    audio = result.audio[0].float().cpu() if "audio" in result else None
    return Clip(frames.mul(255).round().byte(), audio, seconds)


def save(clip: Clip, path: Path, fps: int, pipeline: Any) -> None:
    rate = None if clip.audio is None else pipeline.vocoder.config.output_sampling_rate
    encode_video(clip.frames, fps, str(path), clip.audio, rate)
    print(f"Wrote {path}")


def psnr(first: torch.Tensor, second: torch.Tensor) -> float:
    errors = [(a.float() - b.float()).square().mean() for a, b in zip(first, second, strict=True)]
    error = torch.stack(errors).mean().item()
    return 10 * math.log10(255**2 / error) if error else math.inf


def run(options: argparse.Namespace, device: torch.device) -> None:
    family, is_spread = find_family(options.model), several_gpus.world_size() > 1
    if options.compare and is_spread and family.name == "ltx2":
        raise ValueError("--compare needs one rank for LTX-2: stock diffusers cannot spread it")
    is_first_rank = int(os.environ.get("RANK", 0)) == 0
    pipeline = load(options, family, device)
    pipeline.set_progress_bar_config(disable=not is_first_rank)
    arguments = pipeline_arguments(options, family)
    fps = options.fps or frame_rate(pipeline, family)

    # The patch is all that one GPU needs. The backend adds ring attention, and masks across ranks.
    spread = [
        component
        for name, component in pipeline.components.items()
        if is_spread and name.startswith("transformer") and component is not None
    ]
    for transformer in spread:
        transformer.set_attention_backend(b200_attn.integrations.diffusers.register())
        several_gpus.spread(transformer, options.ring)
    sparsity: dict[str, Any] = {}
    if options.sparse:  # the patch knows these models' sinks
        sparsity = {"sparse": b200_attn.Sol(options.tau), "dense_steps": options.dense_steps}
    with b200_attn.patch(pipeline, precision=options.precision, **sparsity):  # the backend follows
        ours = generate(pipeline, arguments, options.seed, warm_up=options.compare)
    if is_first_rank:
        print(stats := b200_attn.stats())
        if not stats.served:
            print("No b200_attn kernel ran, so this is PyTorch's attention and PyTorch's time.")
        elif options.sparse and not stats.sparse:
            print("No call was sparse. That takes 12,288 tokens, and a step after the dense ones.")
        print(f"Patched     {ours.seconds:.2f} s")
        save(ours, options.output, fps, pipeline)
    if not options.compare:
        return

    for transformer in spread:
        transformer.set_attention_backend("native")
    stock = generate(pipeline, arguments, options.seed, warm_up=True)
    if is_first_rank:
        save(stock, options.output.with_suffix(".sdpa.mp4"), fps, pipeline)
        print(f"Stock SDPA  {stock.seconds:.2f} s, {stock.seconds / ours.seconds:.2f}x as long")
        print(f"PSNR        {psnr(ours.frames, stock.frames):.1f} dB")


def main() -> None:
    options = parse_arguments()
    try:
        with several_gpus.joined() as device:
            run(options, device)
    except (OSError, ValueError) as error:  # a model that is not found, or sizes that it refuses
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
