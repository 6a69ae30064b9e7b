"""ComfyUI's Wan through the node, from the checkout that B200_ATTN_TEST_COMFYUI names."""

import asyncio
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import b200_attn
from b200_attn._core import sparsity
from b200_attn.integrations import comfyui
from tests.stacks import hosts
from tests.stacks.hosts import assert_agrees, assert_all_served, assert_attention_matters
from tests.support.oracle import assert_rows_close
from tests.support.tensors import normal

BLOCKS = 2
CALLS = 2 * BLOCKS


@pytest.fixture(scope="module", autouse=True)
def _comfyui():
    reduces_in_half = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    with hosts.checkout("B200_ATTN_TEST_COMFYUI", "."):
        from comfy.cli_args import args

        args.cpu = not torch.cuda.is_available()
        args.use_pytorch_cross_attention = True
        yield
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(reduces_in_half)  # ComfyUI sets it


@pytest.fixture
def device(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("ComfyUI keeps to one device in a process")
    return device


def load_wan(device, dtype):
    """Through ComfyUI's loader: on a GPU at the width of Wan 1.3B."""
    import comfy.sd
    from comfy.ldm.wan.model import WanModel

    heads = 12 if device == "cuda" else 2
    sizes = {"dim": 128 * heads, "num_heads": heads, "ffn_dim": 256, "num_layers": BLOCKS}
    weights = WanModel(**sizes, operations=torch.nn, device=device).state_dict()
    for name, weight in weights.items():
        if "modulation" in name:  # left uninitialised
            weight.normal_(std=0.5)
        elif name.endswith("norm_q.weight"):  # or attention would be close to the mean of V
            weight *= 3
    model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})
    if device == "cpu":
        model.model.manual_cast_dtype = dtype  # or it would compute in float32 there
    return model


def sample(model, device):
    """One step of ComfyUI's sampler, less its noise, which leaves the model's output."""
    import comfy.sample

    torch.manual_seed(1)
    latent = torch.zeros(1, 16, *((5, 60, 104) if device == "cuda" else (3, 12, 20)))
    noise, prompt = torch.randn_like(latent), [[torch.randn(1, 512, 4096), {}]]
    result = comfy.sample.sample(
        model, noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True
    )
    return model.model.process_latent_in(result) - noise


def through_node(model):
    node = comfyui.NODE_CLASS_MAPPINGS["B200Attention"]
    assert node.INPUT_TYPES()["required"] == {"model": node.RETURN_TYPES}
    (model,) = getattr(node(), node.FUNCTION)(model=model)
    return model


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_call_is_served_and_the_output_agrees(device, dtype, record_property):
    model = load_wan(device, dtype)
    ours = sample(through_node(model), device)
    assert_all_served(CALLS)
    stock = sample(model, device)
    assert_all_served(0)  # the node has left its input as it was
    assert_attention_matters(lambda: sample(model, device), stock)
    distance = assert_agrees(ours, stock)
    record_property("figure", f"ComfyUI's Wan in {dtype} on {device}: {distance:.2e} from stock")


def test_the_node_adds_no_graph_break(device):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = through_node(load_wan(device, torch.bfloat16))
    eager = sample(model, device)
    counter = CompileCounter()
    torch.compiler.reset()
    set_torch_compile_wrapper(model, backend=counter, fullgraph=True)  # as TorchCompileModel does
    assert_agrees(sample(model, device), eager)
    assert counter.frame_count == 1
    assert_all_served(2 * CALLS)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (130, 140), (2, 130, 140), (2, 1, 1, 140)])
def test_it_means_what_comfyui_means(device, skip_reshape, skip_output_reshape, mask_shape):
    from comfy.ldm.modules.attention import attention_pytorch

    tensors = [normal(2, length, 2 * 64, device=device) for length in (130, 140, 140)]
    if skip_reshape:
        tensors = [each.unflatten(2, (2, 64)).transpose(1, 2) for each in tensors]
    mask = None if mask_shape is None else torch.rand(mask_shape, device=device) < 0.5
    layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    exact = attention_pytorch(*(each.double() for each in tensors), 2, mask, **layout)
    options = {"optimized_attention_override": comfyui._override}
    with b200_attn.strict():
        ours = attention_pytorch(*tensors, 2, mask, **layout, transformer_options=options)
    assert_rows_close(ours, exact)
    assert_all_served(1)


def test_the_line_that_installs_it_works(tmp_path):
    pytest.importorskip("av")  # ComfyUI's nodes need it
    import nodes

    (tmp_path / "custom_nodes").mkdir()
    (line,) = re.findall("echo .*", comfyui.__doc__)
    subprocess.run(line, shell=True, cwd=tmp_path, check=True)
    (file,) = (tmp_path / "custom_nodes").iterdir()
    assert asyncio.run(nodes.load_custom_node(str(file)))
    assert nodes.NODE_CLASS_MAPPINGS["B200Attention"] is comfyui.B200Attention


@pytest.mark.parametrize(("allowed", "precision"), [(True, "8bit"), (False, "exact")])
def test_without_the_node_a_model_can_refuse_8_bits_too(pinned_gpu, allowed, precision):
    from comfy.ldm.modules import attention

    x = normal(1, 130, 128)
    with b200_attn.patch(libraries=True, precision="8bit"):
        for attend in (attention.optimized_attention, attention.get_attention_function("pytorch")):
            call = functools.partial(attend, x, x, x, 1, low_precision_attention=allowed)
            assert pinned_gpu.precisions_of(call) == [precision]


def test_it_starts_under_run(device, tmp_path):
    """It chooses torch's allocator through the environment, which a loaded torch does not allow."""
    node = """
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.model_management import get_torch_device
x = torch.ones(1, 2048, 1536, dtype=torch.bfloat16, device=get_torch_device())
optimized_attention(x, x, x, 12)
NODE_CLASS_MAPPINGS = {}
"""
    for folder in ("custom_nodes", "front_end"):
        (tmp_path / folder).mkdir()
    (tmp_path / "custom_nodes" / "attend.py").write_text(node)
    main = Path(os.environ["B200_ATTN_TEST_COMFYUI"], "main.py")
    flags = ["--quick-test-for-ci", "--disable-api-nodes", "--use-pytorch-cross-attention"]
    flags += ["--base-directory", tmp_path, "--front-end-root", tmp_path / "front_end"]
    flags += ["--database-url", "sqlite:///:memory:", *["--cpu"] * (device == "cpu")]
    done = subprocess.run(
        [sys.executable, "-m", "b200_attn", "run", main, *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("1 served" if device == "cuda" else "1 declined") in done.stdout


def test_the_sparse_node_follows_comfyui_s_own_sampler(device, monkeypatch):
    import comfy.sample

    monkeypatch.setattr(sparsity, "LEAST_TOKENS", 600)
    (model,) = comfyui.B200Attention().apply(load_wan(device, torch.bfloat16), sparse="sol")
    latent, prompt = torch.zeros(1, 16, 3, 20, 40), [[torch.randn(1, 512, 4096), {}]]
    counts = []
    comfy.sample.sample(
        *(model, torch.randn_like(latent), 6, 1.0, "euler", "simple", prompt, prompt, latent),
        callback=lambda *_: counts.append(b200_attn.stats(reset=True)),
        disable_pbar=True,
    )
    assert [each.sparse for each in counts] == [0, 0, 1, 1, 1, 1]
    assert not any("sinks" in row.shape for row in counts[-1].rows)
