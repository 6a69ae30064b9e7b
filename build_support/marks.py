"""Checks that ptxas has marked each kernel that uses tensor memory as one CTA's or as a pair's.

The driver reads the mark, and nothing says how it would launch a kernel that lacks it.
"""

import re
import struct
from collections.abc import Iterator

from setuptools.errors import CompileError

from build_support.kernels import Kernel

_MARKS = {"1": 0x51, "2": 0x52}  # EIATTR_TCGEN05_1CTA_USED and EIATTR_TCGEN05_2CTA_USED
_INFO_SECTION = 0x70000000  # the type of .nv.info
_SIZED = 4  # the format of an attribute that has a payload


def check_marks(kernels: list[Kernel]) -> None:
    for kernel in kernels:
        found = re.search(r"tcgen05\.alloc\.cta_group::(\d)", kernel.output("ptx").read_text())
        if found and _MARKS[found[1]] not in _attributes(kernel.output("cubin").read_bytes()):
            raise CompileError(
                f"ptxas left {kernel.output('cubin')} without EIATTR_TCGEN05_{found[1]}CTA_USED. "
                "Set B200_ATTN_COMPILER to pypi-12 or pypi-13 to build with a tested compiler."
            )


def _attributes(cubin: bytes) -> Iterator[int]:
    """A cubin is a 64-bit ELF file."""
    headers, header_size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    for header in range(headers, headers + count * header_size, header_size):
        kind, at, size = struct.unpack_from("<4xI16xQQ", cubin, header)
        end = at + size
        while kind == _INFO_SECTION and at < end:
            form, attribute, value = struct.unpack_from("<BBH", cubin, at)
            yield attribute
            at += 4 + (value if form == _SIZED else 0)
