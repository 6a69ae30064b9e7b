"""The rules of docs/development.md, read from the package's source."""

import ast
import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # or a dispatch mode would load it, and have it hooked, within a counted call
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from tests.support.tensors import normal, qkv

PACKAGE = Path(b200_attn.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}
# Each may import from those before it.
LAYERS = [
    *("_C", "_torch", "_compiler", "_tracing", "_warnings", "_text", "_imports", "_strict"),
    *("_arguments", "_pattern", "_scope", "_sol"),
    *("_blockwise", "_sol_blockwise", "_packed", "_backward", "masks"),
    *("_kernels", "_selfcheck", "_stats", "_core", "_patch", "_functional", "_compat", "__init__"),
    *("integrations", "_takeover", "_cli", "__main__"),
]
# The first imports only the empty package, and the last only a table.
# The others are imported when a patch first needs them.
UPWARDS = {
    "__init__.py": "integrations",
    "_patch/claims.py": "_takeover",
    "_patch/models.py": "_compat",
    "_patch/schedule.py": "integrations",
}


def dotted_names(tree):
    """Everything that a module imports, or reaches through attributes of a bare name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).partition("(")[0]


def users_of(pattern):
    return {
        file
        for file, tree in SOURCES.items()
        if any(re.fullmatch(pattern, name) for name in dotted_names(tree))
    }


def layers_used(tree):
    parts = [name.split(".") for name in dotted_names(tree)]
    names = {part[1] for part in parts if part[0] == "b200_attn" and len(part) > 1}
    return {
        name if name in LAYERS or name not in b200_attn.__all__ else "__init__" for name in names
    }


@pytest.mark.parametrize("file", sorted(SOURCES))
def test_imports_go_one_way(file):
    layer = Path(file).parts[0].removesuffix(".py")
    assert layers_used(SOURCES[file]) <= {*LAYERS[: LAYERS.index(layer) + 1], UPWARDS.get(file)}


def test_private_torch_names_have_few_homes():
    """`_torch.py` looks up the others, by strings."""
    assert users_of(r"(torch|F)(?!\.ops\.)(\.\w+)*\._[^_].*") == {
        "_compiler.py",
        "_patch/tracers.py",
    }


def test_only_the_gate_and_the_probes_launch():
    assert users_of(r"_C\.forward") == {"_core/router.py", "_selfcheck/probes.py"}


def files_entered(function, *args, **kwargs):
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(Path(frame.f_code.co_filename)))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return {str(each.relative_to(PACKAGE)) for each in files if PACKAGE in each.parents}


_CALLS = {
    "plain": lambda: (qkv(), {}),
    "another variant": lambda: (qkv(head_dim=128, dtype=torch.float16), {"is_causal": True}),
    "masked": lambda: (qkv(), {"attn_mask": torch.zeros(9, 9)}),
    "broadcast": lambda: ([normal(2, 3, heads, 9, 64) for heads in (4, 1, 1)], {}),
    "counted": lambda: (qkv(), {"attn_mask": torch.zeros(9, 9)}),
}


@pytest.mark.parametrize("precision", ["exact", "8bit"])
@pytest.mark.parametrize("name", _CALLS)
def test_a_served_call_enters_few_files(simulated_gpu, name, precision):
    simulated_gpu.computes = False
    tensors, options = _CALLS[name]()
    with b200_attn.patch(precision=precision):
        F.scaled_dot_product_attention(*qkv())
        with FlopCounterMode(display=False) if name == "counted" else contextlib.nullcontext():
            patched = files_entered(F.scaled_dot_product_attention, *tensors, **options)
            direct = files_entered(b200_attn.attention, *tensors, **options)
    assert b200_attn.stats().served == 3
    assert "_patch/hook.py" in patched and len(patched) <= 8, patched
    assert not any(each.startswith("_patch") for each in direct)
