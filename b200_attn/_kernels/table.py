"""The table of kernels, as built. Nothing else in Python lists dtypes, head sizes or GPUs."""

import enum
import functools
import hashlib
from typing import NamedTuple

import torch

from b200_attn import _precision
from b200_attn._kernels.extension import _C

_TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TABLE_DTYPES = {dtype: name for name, dtype in _TORCH_DTYPES.items()}


class Masking(enum.Enum):
    NONE = enum.auto()
    MASKED = enum.auto()  # takes attn_mask and block_mask
    SPARSE = enum.auto()  # the same, where neighbouring query tiles may keep different blocks


DEFAULT = 0  # the tuning of every variant that is not an alternative to another


class Features(NamedTuple):
    """What a variant is built for."""

    dtype: torch.dtype
    head_dim: int
    masking: Masking
    tuning: int
    precision: str = _precision.EXACT


# What a call chooses its variant by: the dtype, the head size, whether it has an attn_mask, and
# the rows in a block of its block_mask, or 0.
Needs = tuple[torch.dtype, int, bool, int]


class Workload(NamedTuple):
    """What the plan's rules about speed look at, beside the number of queries."""

    sm_count: int
    heads: int  # of the queries, in the whole batch
    kv_len: int
    group: int = 1  # query heads for each head of K and V, or the fewer of the two


class Wish(NamedTuple):
    """A call's wish for 8 bits: what the plan looks at in its mask, its heads and its scale."""

    mask_is_bool: bool = True
    mask_varies_by_row: bool = False
    mask_varies_by_head: bool = False
    is_grouped: bool = False
    scale: float = 1.0


def _features(built: _C.Features) -> Features:
    masking = Masking.SPARSE if built.sparse else Masking.MASKED if built.masked else Masking.NONE
    precision = _precision.NAMES[built.precision]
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


def choose(
    arch: int,
    needs: Needs,
    tuning: int = DEFAULT,
    causal_or_packed: bool = False,
    q_len: int = 0,
    workload: Workload | None = None,
    wish: Wish | None = None,
) -> int:
    """The index of the variant that the plan takes.

    `tuning` is a preference, which a call may not suit. Without the next two, the call suits all.
    Without `workload`, the call is pinned: no rule about speed picks another variant.
    Without `wish`, it is exact.
    """
    dtype, head_dim, masked, block_rows = needs
    precision = 0 if wish is None else _C.precision_for(1, *wish)
    call = masked, block_rows, tuning, causal_or_packed, q_len, workload, precision
    return _C.choose_kernel(arch, _TABLE_DTYPES[dtype], head_dim, *call).index


def choose_eight_bit(arch: int, needs: Needs) -> int | None:
    """The 8-bit variant that a call may get, if there is one."""
    index = choose(arch, needs, wish=Wish())
    return index if VARIANTS[index].precision == _precision.EIGHT_BIT else None


def choices(arch: int, needs: Needs, tuning: int) -> list[int]:
    """Every exact variant that a call with this preference may get, the default first."""
    return list(dict.fromkeys(choose(arch, needs, each) for each in (DEFAULT, NARROW, tuning)))


def variants_of(arch: int) -> dict[int, Features]:
    return {index: each for index, each in VARIANTS.items() if KERNELS[index].arch == arch}


@functools.cache
def build_digest() -> str:
    """Tells this build's machine code from any other's."""
    return hashlib.sha256(b"".join(kernel.cubin for kernel in KERNELS)).hexdigest()[:12]


def name(index: int) -> str:
    return f"sm_{KERNELS[index].arch}a/{KERNELS[index].name}"
