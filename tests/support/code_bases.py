"""The transformers of the official Wan 2.2, HunyuanVideo and HunyuanVideo 1.5 code bases.

These are not on PyPI. Each is taken from the checkout that an environment variable names. On a GPU
a model has its published width, and on the CPU it is tiny. The weights are random.
"""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import b200_attn
from b200_attn import _C
from tests.support import imitations
from tests.support.oracle import Inputs, check, oracle, relative_l2, sample_rows
from tests.support.simulated_gpu import launched_inputs

# The relative L2 distance from the reference's bf16 output that right attention stays within.
TOLERANCE = torch.finfo(torch.bfloat16).eps
_TEXT_LENGTHS, _PADDED_TEXT = [9, 70], 160


@dataclass
class Transformer:
    step: Callable
    use_reference: Callable  # given a `MonkeyPatch`, makes it run without us or flash-attn
    attention_calls: int  # in one step


def _exact_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, *_, causal=False, **options):
    """flash-attn's function, in float64."""
    tensors = (each[None].transpose(1, 2) for each in (q, k, v))
    inputs = Inputs(
        *tensors,
        is_causal=causal,
        scale=options.get("softmax_scale"),
        lower_right=True,
        cu_seq_q=cu_seqlens_q,
        cu_seq_k=cu_seqlens_k,
    )
    return oracle(inputs).out[0].transpose(0, 1).to(q.dtype).contiguous()


def _randomise(model):
    """These models start with zeros in their gates and last layers, which would hide attention."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        elif "norm" in name and name.endswith("weight"):
            parameter.fill_(1.25)
    return model.eval()


def _text_mask():
    return (torch.arange(_PADDED_TEXT) < torch.tensor(_TEXT_LENGTHS)[:, None]).long()


def _wan(device, monkeypatch):
    """Two videos of different sizes, and then one that is padded as for sequence parallelism."""
    module = importlib.import_module("wan.modules.model")
    dim, ffn_dim, side = (3072, 14336, 40) if device == "cuda" else (256, 256, 12)
    model = module.WanModel(
        dim=dim, ffn_dim=ffn_dim, num_heads=dim // 128, num_layers=2, text_len=80, text_dim=32
    )
    _randomise(model)
    videos = [torch.randn(16, frames, side, side) for frames in (3, 1)]
    prompts = [torch.randn(length, 32) for length in _TEXT_LENGTHS]
    tokens = 3 * (side // 2) ** 2 + 4
    if device == "cpu":  # it keeps its float32 parts by CUDA's autocast
        monkeypatch.setattr(
            torch.amp, "autocast", lambda *_, **__: torch.autocast("cpu", None, False)
        )

    def step():
        times = torch.full((2, tokens), 500.0, device=device)
        with torch.autocast(device, torch.bfloat16):
            outs = model(videos, times, prompts, tokens)
            outs += model(videos[:1], times[:1], prompts[:1], tokens)
        return torch.cat([each.flatten() for each in outs])

    def use_reference(monkeypatch):
        # A copy of its own function, without the assertion that the tensors are on a GPU.
        path, names = Path(module.__file__).with_name("attention.py"), {}
        exec(compile(path.read_text(), path, "exec", optimize=1), names)
        names["FLASH_ATTN_3_AVAILABLE"] = False
        names["flash_attn"] = types.SimpleNamespace(flash_attn_varlen_func=_exact_varlen)
        monkeypatch.setattr(module, "flash_attention", names["flash_attention"])

    return Transformer(step, use_reference, attention_calls=8)


def _hunyuan_video(device, monkeypatch):
    module = importlib.import_module("hyvideo.modules.models")
    positions = importlib.import_module("hyvideo.modules.posemb_layers")
    heads, side = (24, 40) if device == "cuda" else (2, 12)
    model = module.HYVideoDiffusionTransformer(
        types.SimpleNamespace(text_states_dim=32, text_states_dim_2=32),
        in_channels=16,
        hidden_size=128 * heads,
        heads_num=heads,
        mm_double_blocks_depth=1,
        mm_single_blocks_depth=2,
    )
    torch.nn.Module.bfloat16(_randomise(model))
    grid = [3, side // 2, side // 2]
    inputs = (
        torch.randn(2, 16, 3, side, side).bfloat16(),
        torch.full((2,), 500.0),
        torch.randn(2, _PADDED_TEXT, 32).bfloat16(),
        _text_mask(),
        torch.randn(2, 32).bfloat16(),
        *positions.get_nd_rotary_pos_embed([16, 56, 56], grid, theta=256, use_real=True),
    )
    if device == "cpu":  # it makes its offsets with device="cuda"
        zeros = torch.zeros
        monkeypatch.setattr(torch, "zeros", lambda *a, device=None, **k: zeros(*a, **k))

    def step():
        with torch.autocast(device, torch.bfloat16):
            return model(*inputs, return_dict=False)

    def use_reference(monkeypatch):
        attention = sys.modules["hyvideo.modules.attenion"]
        monkeypatch.setattr(attention, "flash_attn_varlen_func", _exact_varlen)

    return Transformer(step, use_reference, attention_calls=2 + 3)  # the text refiner has two


def _hunyuan_video_15(device, monkeypatch):
    pytest.importorskip("loguru")
    module = importlib.import_module("hyvideo.models.transformers.hunyuanvideo_1_5_transformer")
    attention = sys.modules["hyvideo.models.transformers.modules.attention"]
    # Its own default would start a process group.
    one_rank = types.SimpleNamespace(sp_enabled=False)
    monkeypatch.setattr(sys.modules["hyvideo.commons.parallel_states"], "__parallel_dims", one_rank)
    heads, side = (16, 20) if device == "cuda" else (2, 6)
    model = module.HunyuanVideo_1_5_DiffusionTransformer(
        patch_size=[1, 1, 1],
        in_channels=16,
        concat_condition=False,
        hidden_size=128 * heads,
        heads_num=heads,
        mm_double_blocks_depth=2,
        mm_single_blocks_depth=1,
        text_states_dim=32,
    )
    torch.nn.Module.bfloat16(_randomise(model))
    inputs = (
        torch.randn(2, 16, 3, side, side).bfloat16(),
        torch.full((2,), 500.0),
        torch.randn(2, _PADDED_TEXT, 32).bfloat16(),
        None,
        _text_mask(),
    )

    def step():
        with torch.autocast(device, torch.bfloat16):
            return model(*inputs)[0]

    def use_reference(monkeypatch):
        """Its own "torch" mode, with a FlexAttention that is not compiled."""
        from torch.nn.attention.flex_attention import flex_attention

        monkeypatch.setattr(attention, "maybe_fallback_attn_mode", lambda mode: "torch")
        monkeypatch.setattr(attention, "flex_attention", flex_attention)

    return Transformer(step, use_reference, attention_calls=2 + 3)


# The variable, the builder, and the packages whose `__init__` is skipped: it would import the whole
# pipeline, with many more dependencies.
CODE_BASES = {
    "Wan 2.2": ("B200_ATTN_TEST_WAN", _wan, ("wan", "wan.modules")),
    "HunyuanVideo": ("B200_ATTN_TEST_HUNYUAN_VIDEO", _hunyuan_video, ("hyvideo",)),
    "HunyuanVideo 1.5": (
        "B200_ATTN_TEST_HUNYUAN_VIDEO_15",
        _hunyuan_video_15,
        ("hyvideo", "hyvideo.models.text_encoders"),
    ),
}


@contextlib.contextmanager
def _checked_out(name):
    """Both releases of HunyuanVideo are called `hyvideo`, so the modules are forgotten again."""
    variable, _, packages = CODE_BASES[name]
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a checkout of {name}")
    pytest.importorskip("diffusers")
    for package in packages:
        folder = Path(os.environ[variable], *package.split("."))
        assert folder.is_dir(), f"{variable} names no checkout of {name}"
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
    try:
        yield
    finally:
        for module in [each for each in sys.modules if each.partition(".")[0] == packages[0]]:
            del sys.modules[module]


def _checking(unchecked, errors, *arguments, **options):
    """Checks a launch against float64, since a small error does not reach the model's output."""
    out, *rest = unchecked(*arguments, **options)
    inputs = launched_inputs(*arguments)
    errors.append(check(inputs, out, rows=sample_rows(out.size(2), out.device)))
    return out, *rest


def _mean_of_v(unchecked, query, key, value, *arguments, **options):
    out, *rest = unchecked(query, key, value, *arguments, **options)
    return out.copy_(value.mean(2, keepdim=True).expand_as(out)), *rest


@torch.no_grad()
def check_code_base(name, device, is_patched_first, monkeypatch):
    """Returns what it measured, in words."""
    b200_attn.stats(reset=True)
    errors, unchecked = [], _C.forward
    with _checked_out(name):
        early = b200_attn.patch(libraries=True) if is_patched_first else contextlib.nullcontext()
        with early:
            with torch.device(device):
                transformer = CODE_BASES[name][1](device, monkeypatch)
            with b200_attn.patch(libraries=True), monkeypatch.context() as temporary:
                temporary.setattr(_C, "forward", functools.partial(_checking, unchecked, errors))
                patched = transformer.step()
                stats = b200_attn.stats()
                temporary.setattr(_C, "forward", functools.partial(_mean_of_v, unchecked))
                wrong = transformer.step()
        b200_attn.stats(reset=True)
        with monkeypatch.context() as temporary:
            transformer.use_reference(temporary)
            reference = transformer.step().double()

    assert (stats.served, stats.declined, stats.copies) == (transformer.attention_calls, 0, 0), (
        stats
    )
    assert not imitations.calls and not b200_attn.stats().rows
    difference, wrong_difference = relative_l2(patched, reference), relative_l2(wrong, reference)
    words = (
        f"{name}'s own code: {difference:.2e} from the reference (the mean of V: "
        f"{wrong_difference:.2e}), worst attention row {max(errors):.2e} from float64\n{stats}"
    )
    assert difference <= TOLERANCE < wrong_difference / 5, words
    return words
