"""The rules of docs/development.md, read from the package's source."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import b200_attn

PACKAGE = Path(b200_attn.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}
# Each may import from those before it.
LAYERS = [
    *("_C", "_torch", "_compiler", "_tracing", "_warnings", "_strict", "_arguments", "_pattern"),
    *("_precision", "_export", "_blockwise", "_packed", "masks"),
    *("_kernels", "_stats", "_backends", "_routing", "_patch", "_functional", "__init__"),
    *("integrations", "_cli", "__main__"),
]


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
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    if layer == "integrations":
        allowed = ["__init__", "integrations", "_precision"]  # of what is private, only that
    assert layers_used(SOURCES[file]) <= set(allowed)


def test_private_torch_names_have_one_home():
    assert users_of(r"(torch|F)(?!\.ops\.)(\.\w+)*\._[^_].*") <= {"_torch.py"}


def test_only_the_gate_and_the_probes_launch():
    assert users_of(r"torch\.ops\.b200_attn\._forward") == {"_kernels/launch.py"}
    assert users_of(r"b200_attn\._kernels\.launch.*") == {
        "_backends/kernel.py",
        "_kernels/probes.py",
    }


def test_importing_and_eager_calls_do_not_load_the_compiler():
    """That takes seconds."""
    program = """
import sys, torch, b200_attn
with b200_attn.patch():
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 64))
assert not {"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, check=True)
