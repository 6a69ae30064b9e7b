"""The table of kernels, as built."""

import enum
import functools
import hashlib
from typing import Any, NamedTuple

import torch

from b200_attn import _scope
from b200_attn._kernels.extension import _C

_TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LONG = 2**16


class Masking(enum.Enum):
    NONE = enum.auto()
    MASKED = enum.auto()  # takes attn_mask and block_mask
    SPARSE = enum.auto()  # the same, for blocks that would cut the other's tiles


DEFAULT = 0  # the tuning of every variant that is not an alternative to another


class Features(NamedTuple):
    """What a variant is built for."""

    dtype: torch.dtype
    head_dim: int
    masking: Masking
    tuning: int
    precision: str = _scope.EXACT


# What a call chooses its variant by: the dtype, the head size, whether it has an attn_mask, and
# `_pattern.rows_of_blocks`.
Needs = tuple[torch.dtype, int, bool, int]


def _features(built: _C.Features) -> Features:
    masking = Masking.SPARSE if built.sparse else Masking.MASKED if built.masked else Masking.NONE
    precision = _scope.PRECISIONS[built.precision]
    return Features(_TORCH_DTYPES[built.dtype], built.head_dim, masking, built.tuning, precision)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


KERNELS = _C.kernels()
# The features of each attention kernel, by its index. Helper kernels have none.
VARIANTS = {each.index: _features(each.features) for each in KERNELS if each.features is not None}
ARCHITECTURES = sorted({kernel.arch for kernel in KERNELS})
DTYPES = tuple(sorted({variant.dtype for variant in VARIANTS.values()}, key=str))
HEAD_DIMS = tuple(sorted({variant.head_dim for variant in VARIANTS.values()}))
TUNING_NAMES = {
    each.features.tuning: each.features.tuning_name for each in KERNELS if each.features is not None
}
# The plan picks these variants by a call's sizes.
(NARROW,) = (tuning for tuning, name in TUNING_NAMES.items() if name == "narrow")

DTYPES_IN_WORDS = " or ".join(map(dtype_name, DTYPES))
HEAD_DIMS_IN_WORDS = " or ".join(map(str, HEAD_DIMS))


class _Outline(NamedTuple):
    """As much of a tensor as the choice of a kernel looks at."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def stride(self) -> tuple[int, ...]:
        return (1,) * len(self.shape)


def long_call(
    needs: Needs,
    is_causal: bool = False,
    mask_kind: tuple[torch.dtype, bool, bool] = (torch.bool, False, False),
    is_grouped: bool = False,
    scale: float = 1.0,
    q_len: int = _LONG,
) -> tuple[Any, ...]:
    """The op's arguments for such a call, in outline.

    `mask_kind` is attn_mask's dtype, and whether it varies by head and by row.
    """
    dtype, head_dim, is_masked, block_rows = needs
    query = _Outline(dtype, (1, 2, q_len, head_dim))
    key = _Outline(dtype, (1, 1 if is_grouped else 2, _LONG, head_dim))
    mask_dtype, by_head, by_row = mask_kind
    mask = _Outline(mask_dtype, (2 if by_head else 1, q_len if by_row else 1, _LONG))
    blocks = _Outline(torch.bool, ()) if block_rows else None
    pattern = False, blocks, block_rows, 128, None, None
    return query, key, key, mask if is_masked else None, is_causal, scale, False, *pattern


def choose(
    arch: int,
    needs: Needs,
    tuning: int = DEFAULT,
    causal_or_packed: bool = False,
    q_len: int = _LONG,
    in_eight_bits: bool = False,
) -> int:
    """The index of the variant that a pinned call gets. It may not suit its two preferences."""
    arguments = long_call(needs, causal_or_packed, q_len=q_len)
    return _C.choose_kernel(arch, 0, *arguments, tuning, in_eight_bits, True, None)


def choose_eight_bit(arch: int, needs: Needs) -> int | None:
    """The 8-bit variant that a call may get, if there is one."""
    index = choose(arch, needs, in_eight_bits=True)
    return index if VARIANTS[index].precision == _scope.EIGHT_BIT else None


def variants_of(arch: int) -> dict[int, Features]:
    return {index: each for index, each in VARIANTS.items() if KERNELS[index].arch == arch}


@functools.cache
def build_digest() -> str:
    """Tells this build's machine code from any other's."""
    return hashlib.sha256(b"".join(kernel.cubin for kernel in KERNELS)).hexdigest()[:12]


def name(index: int) -> str:
    return f"sm_{KERNELS[index].arch}a/{KERNELS[index].name}"
