"""Importable imitations of flash-attn and SageAttention, whose own kernels need a GPU.

They have the releases' arguments and kinds of result. Each records its call and returns a constant.
"""

import importlib
import re
import sys

import pytest

CONSTANT = 7.0
calls = []  # (module, function, arguments by name)

_FLASH_2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
_FLASH_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, "
    "window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0"
)
_FLASH_4 = (
    "softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, "
    "softcap=0.0, mask_mod=None, return_lse=False, a_later_option=True"
)
_OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
_USED = "seqused_q=None, seqused_k=None"
_SAGE = "q, k, v, tensor_layout='HND', is_causal=False"
_HEAD = "from tests.support.imitations import record\n"


def record(module, function, arguments):
    calls.append((module, function, arguments))
    q = arguments["q"] if "q" in arguments else arguments["qkv"].select(-3, 0)
    return q.new_full(q.shape, CONSTANT), q[..., 0].mT.float()


def _function(name, parameters, result="out"):
    names = re.findall(r"(?:^|, )(\w+)(?=[=,])", parameters + ",")
    arguments = ", ".join(f"{each!r}: {each}" for each in names)
    body = f"out, lse = record(__name__, {name!r}, {{{arguments}}})"
    return f"def {name}({parameters}):\n    {body}\n    return {result}\n"


def _flash_2():
    leading = {
        "func": "q, k, v",
        "kvpacked_func": "q, kv",
        "qkvpacked_func": "qkv",
        "varlen_func": f"q, k, v, {_OFFSETS}",
        "varlen_kvpacked_func": f"q, kv, {_OFFSETS}",
        "varlen_qkvpacked_func": "qkv, cu_seqlens, max_seqlen",
    }
    result = "(out, lse, out.new_ones(3)) if return_attn_probs else out"
    functions = [
        _function(f"flash_attn_{name}", f"{first}, {_FLASH_2}", result)
        for name, first in leading.items()
    ]
    private = "def _flash_attn_forward(): ...\n"  # HunyuanVideo imports it
    return {
        "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import *\n",
        "flash_attn/flash_attn_interface.py": _HEAD + "".join(functions) + private,
    }


def _flash_3(options, result):
    source = _HEAD + _function("flash_attn_func", f"q, k, v, {options}", result)
    source += _function(
        "flash_attn_varlen_func", f"q, k, v, {_OFFSETS}, {_USED}, {options}", result
    )
    return {"flash_attn_interface.py": source}


def _flash_4():
    result = "out, lse if return_lse else None"
    offsets = ", ".join(f"{name}=None" for name in _OFFSETS.split(", "))
    source = _HEAD + _function("flash_attn_func", f"q, k, v, qv=None, {_FLASH_4}", result)
    source += _function(
        "flash_attn_varlen_func", f"q, k, v, qv=None, {offsets}, {_USED}, {_FLASH_4}", result
    )
    return {
        "flash_attn/cute/__init__.py": "from flash_attn.cute.interface import *\n",
        "flash_attn/cute/interface.py": source,
    }


def _sage():
    variant = "sageattn_qk_int8_pv_fp8_cuda"
    options = "sm_scale=None, return_lse=False, **kwargs"
    source = _HEAD + _function(variant, f"{_SAGE}, qk_quant_gran='per_thread', {options}")
    source += f"def sageattn({_SAGE}, {options}):\n    return {variant}(q, k, v, tensor_layout)\n"
    source += _function(
        "sageattn_varlen", f"q, k, v, {_OFFSETS}, is_causal=False, sm_scale=None, **kwargs"
    )
    return {
        "sageattention/__init__.py": "from sageattention.core import *\n",
        "sageattention/core.py": source,
    }


def _server(parameters):
    return _HEAD + _function("flash_attn_varlen_func", f"q, k, v, {parameters}, out=None")


RELEASES = {
    "flash 2": _flash_2(),
    "flash 3": _flash_3(
        f"{_FLASH_3}, return_attn_probs=False", "(out, lse) if return_attn_probs else out"
    ),
    "old flash 3": _flash_3(_FLASH_3, "out, lse"),
    "flash 4": _flash_4(),
    "sage": _sage(),
    "sage 1.0.6": {
        "sageattention/__init__.py": "from sageattention.core import *\n",
        "sageattention/core.py": _HEAD
        + _function("sageattn", f"{_SAGE}, sm_scale=None, smooth_k=True, **kwargs"),
    },
    "sglang": {
        "sglang/kernels/ops/attention/flash_attention.py": _server(
            f"{_OFFSETS}, {_USED}, causal=False, return_softmax_lse=False, sinks=None, ver=3"
        )
    },
    "vllm": {
        "vllm/__init__.py": "",
        "vllm/vllm_flash_attn/__init__.py": "from .flash_attn_interface import *\n",
        "vllm/vllm_flash_attn/flash_attn_interface.py": _server(
            "max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, window_size=None, "
            "return_softmax_lse=False, num_splits=0, fa_version=2, s_aux=None, cp_world_size=1"
        ),
    },
}
_LIBRARIES = ("flash_attn", "flash_attn_interface", "sageattention")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that makes releases importable, by name or as {path: source}, for this test.

    Meanwhile the real libraries are hidden.
    """
    real = [name for name in _LIBRARIES if importlib.util.find_spec(name)]
    for name in [name for name in sys.modules if name.partition(".")[0] in real]:
        monkeypatch.delitem(sys.modules, name)
    for name in real:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.syspath_prepend(tmp_path)
    packages = set()

    def install(*releases):
        for release in releases:
            for path, source in (RELEASES[release] if type(release) is str else release).items():
                (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / path).write_text(source)
                packages.add(path.partition("/")[0].removesuffix(".py"))
        for name in packages.intersection(real):
            if sys.modules.get(name, True) is None:
                del sys.modules[name]
        importlib.invalidate_caches()

    calls.clear()
    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
