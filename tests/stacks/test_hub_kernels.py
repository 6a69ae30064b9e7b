"""Imitations of the hub's kernels, through the real `kernels` loader and the real hosts."""

import json
import sys

import kernels
import pytest
from diffusers.models import attention_dispatch
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import hub_kernels

import b200_attn
from tests.support import imitations
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal

# A backend of diffusers: its kernel, that kernel's module, and the release that it is built from.
BACKENDS = {
    "flash_hub": ("flash-attn2", "flash_attn_interface", "flash 2"),
    "_flash_3_hub": ("flash-attn3", "flash_attn_interface", "flash 3"),
    "_flash_3_varlen_hub": ("flash-attn3", "flash_attn_interface", "flash 3"),
    "flash_4_hub": ("flash-attn4", "interface", "flash 4"),
    "sage_hub": ("sage-attention", "core", "sage"),
}


@pytest.fixture
def load(tmp_path):
    before = set(sys.modules)

    def load(name, module, release):
        *_, source = imitations.RELEASES[release].values()
        folder = tmp_path / "build" / "torch-universal"
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text(f"from .{module} import *")
        (folder / f"{module}.py").write_text(source)
        identity = f"_{name.replace('-', '_')}_cuda_e29f7ec"
        facts = {"name": name, "id": identity, "version": 1, "license": "", "python-depends": []}
        (folder / "metadata.json").write_text(json.dumps(facts | {"backend": {"type": "cpu"}}))
        return kernels.get_local_kernel(tmp_path)

    yield load
    for name in set(sys.modules) - before:
        if "_cuda_e29f7ec" in name:
            del sys.modules[name]


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("name", BACKENDS)
def test_diffusers_hub_backends_are_served(device, load, monkeypatch, name, is_patched_first):
    backend = attention_dispatch.AttentionBackendName(name)
    config = attention_dispatch._HUB_KERNELS_REGISTRY[backend]
    tensors = normal(3, 2, 100, 2, 64, device=device)

    def attend():
        return attention_dispatch.dispatch_attention_fn(*tensors, backend=backend)

    if is_patched_first:
        b200_attn.patch(libraries=True)
    monkeypatch.setattr(config, "kernel_fn", getattr(load(*BACKENDS[name]), config.function_attr))
    if not is_patched_first:
        b200_attn.patch(libraries=True)
    check(Inputs(*tensors.transpose(2, 3)), attend().transpose(1, 2))
    assert b200_attn.stats().served == 1
    b200_attn.unpatch()
    assert (attend() == imitations.CONSTANT).all()


def test_transformers_fallback_to_the_hub_is_served(device, load, monkeypatch):
    kernel = load(*BACKENDS["flash_hub"])
    monkeypatch.setattr(hub_kernels, "load_and_register_attn_kernel", lambda *arguments: kernel)
    for name in ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn"):
        monkeypatch.setattr(flash_utils, name, None)
    name = "kernels-community/flash-attn2"
    flash_utils.lazy_import_flash_attention(name)
    tensors = normal(3, 2, 100, 2, 64, device=device)
    with b200_attn.patch(libraries=True):
        out = flash_utils._flash_attention_forward(
            *tensors, None, 100, is_causal=False, attn_implementation=name
        )
    check(Inputs(*tensors.transpose(2, 3)), out.transpose(1, 2))
    assert b200_attn.stats().served == 1
