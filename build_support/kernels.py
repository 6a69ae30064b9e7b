"""Which kernels to build, from the table in csrc/variants.def."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from setuptools.errors import PlatformError

BUILD = Path("build")
KERNEL_TABLE = Path(__file__).parents[1] / "csrc" / "variants.def"


@dataclass(frozen=True)
class Kernel:
    arch: str
    name: str
    source: str
    defines: tuple[str, ...] = ()

    def output(self, suffix: str) -> Path:
        return BUILD / "kernels" / f"sm_{self.arch}" / f"{self.name}.{suffix}"


def table_rows(kind: str) -> list[list[str]]:
    """The columns of each row of this kind in the table of kernels."""
    rows = re.findall(rf"^{kind}\((.*)\)$", KERNEL_TABLE.read_text(), re.MULTILINE)
    return [[column.strip() for column in row.split(",")] for row in rows]


def families() -> dict[str, str]:
    """By architecture, as in "90a", the folder of its attention kernel."""
    return {f"{arch}a": family for arch, family, _ in table_rows("ARCHITECTURE")}


def has_eight_bit_variants(arch: str) -> bool:
    return any(f"{each}a" == arch and has == "true" for each, _, has in table_rows("ARCHITECTURE"))


def selected_architectures() -> list[str]:
    known = families()
    names = os.environ.get("B200_ATTN_ARCHS", "").replace(",", " ").split()
    if unknown := [name for name in names if name not in known]:
        raise PlatformError(
            f"B200_ATTN_ARCHS names {', '.join(unknown)}; choose from {', '.join(known)}."
        )
    return [arch for arch in known if arch in names or not names]


def kernels_of(arch: str, for_tests: bool = False) -> Iterator[Kernel]:
    rows = table_rows("ATTENTION") + (table_rows("FOR_TESTS") if for_tests else [])
    for family, name, operands, head_dim, masking, tuning in rows:
        is_possible = has_eight_bit_variants(arch) or not operands.endswith("EightBit")
        if family == families()[arch] and is_possible:
            defines = (
                f"-DB200_ATTN_KERNEL={name}",
                f"-DB200_ATTN_OPERANDS={operands}",
                f"-DB200_ATTN_HEAD_DIM={head_dim}",
                f"-DB200_ATTN_MASKING={masking}",
                f"-DB200_ATTN_TUNING={tuning}",
            )
            yield Kernel(arch, name, f"csrc/{family}/attention.cu", defines)
    for folder, name in table_rows("HELPER"):
        yield Kernel(arch, name, f"csrc/{folder}/{name}.cu")
