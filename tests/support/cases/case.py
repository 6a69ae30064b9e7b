"""What a case is, and the seeded source of its tensors."""

import enum
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.support.oracle import Inputs

TILE = 128  # keys in a tile; a work item is one or two tiles of query rows
INTERPRETED_SM_COUNT = 2  # few, so that a CTA gets several work items


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int

    def __str__(self) -> str:
        return f"{'bf16' if self.dtype == torch.bfloat16 else 'fp16'}_d{self.head_dim}"


BF16_128 = Variant(torch.bfloat16, 128)
BF16_64 = Variant(torch.bfloat16, 64)
FP16_128 = Variant(torch.float16, 128)
FP16_64 = Variant(torch.float16, 64)
VARIANTS = (BF16_128, FP16_64, BF16_64, FP16_128)
BF16 = (BF16_128, BF16_64)
# For a case that need not run in all four: each pair has both types and both head sizes.
TWO = (BF16_128, FP16_64)
OTHER_TWO = (BF16_64, FP16_128)


class Tag(enum.Flag):
    NONE = 0
    COPY = enum.auto()  # TMA cannot address an input, so the op copies it first
    SPLIT = enum.auto()  # few work items and many keys, so spare SMs get a share of the keys
    SECOND_TRY = enum.auto()  # a plain tile leaves P's range, and is tried again as a careful one
    REDO = enum.auto()  # in bf16 some O overflows or is NaN, and its piece is computed again
    HUGE_STORAGE = enum.auto()  # the views span gigabytes, of which few pages are touched


class Draw:
    """Seeded tensors of one variant. Values come from the CPU, so every device sees the same."""

    def __init__(self, variant: Variant, device: torch.device | str, seed: int = 0) -> None:
        self.dtype, self.head_dim = variant
        self.device = device
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def sm_count(self) -> int:
        """For a case that must grow with the GPU."""
        if torch.device(self.device).type == "cpu":
            return INTERPRETED_SM_COUNT
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(dtype or self.dtype).to(self.device)

    def coin(self, *shape: int, heads: float = 0.5) -> Tensor:
        """Bools that are true with probability `heads`."""
        return (torch.rand(shape, generator=self._generator) < heads).to(self.device)

    def arange(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)

    def qkv(
        self, q_len: int, kv_len: int, batch: int = 1, heads: int = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Contiguous, standard normal q, k and v."""
        return (
            self.normal(batch, heads, q_len, self.head_dim),
            self.normal(batch, heads, kv_len, self.head_dim),
            self.normal(batch, heads, kv_len, self.head_dim),
        )


@dataclass(frozen=True)
class Case:
    name: str
    variant: Variant
    make: Callable[[Draw], Inputs]
    tags: Tag

    def build(self, device: torch.device | str) -> Inputs:
        return self.make(Draw(self.variant, device, seed=zlib.crc32(self.name.encode())))

    def __str__(self) -> str:
        return self.name


def cases(
    name: str,
    make: Callable[..., Inputs],
    *,
    variants: Collection[Variant] = VARIANTS,
    tags: Tag = Tag.NONE,
    **parameters: Any,
) -> list[Case]:
    """`make(draw, **parameters)` in each variant."""
    bound = partial(make, **parameters)
    return [Case(f"{name}-{variant}", variant, bound, tags) for variant in variants]
