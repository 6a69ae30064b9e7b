"""Attention calls that are described in a few words: their sizes, mask and range of scores."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from b200_attn._pattern import count_blocks
from tests.support.cases.masks import encode
from tests.support.oracle import Inputs

_KEY_FILLS = ("keys, bool", "keys, -inf", "keys, -10000", "keys, lowest")
_DENSE = (
    *("dense, bool", "dense padding, bool", "dense padding, lowest", "bias", "bias per head"),
    *("dense padding per head, bool", "dense padding per head, lowest"),
)
MASKS = (*_KEY_FILLS, *_DENSE)
SCATTERED, BLOCKS = "scattered keys", "blocks"
_QUERY_GAINS = {"q x 3": 3, "q x 12": 12, "q x 30": 30}
SCORES = (*_QUERY_GAINS, "sink", "mean")
HUGE_VALUES = "values of 1e37"
_SINK_NATS = 90


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    mask: str | None = None
    kept: float = 1.0  # the share of the keys, or of the blocks, that the mask leaves
    scores: str | None = None  # standard normal without it
    causal: bool = False
    group: int = 1  # query heads for each head of K and V
    block_size: tuple[int, int] = (128, 128)

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.batch, self.heads, self.q_len, self.kv_len, self.head_dim

    @property
    def flops(self) -> int:
        return (2 if self.causal else 4) * math.prod(self.sizes)

    def __str__(self) -> str:
        words = [
            str(list(self.sizes)),
            "fp16" if self.dtype == torch.float16 else None,
            "blocks of {} x {}".format(*self.block_size) if self.mask == BLOCKS else self.mask,
            f"{self.kept:.0%} kept" if self.kept < 1 else None,
            self.scores,
            "causal" if self.causal else None,
            f"groups of {self.group}" if self.group > 1 else None,
        ]
        return "; ".join(filter(None, words))

    def inputs(self, device: torch.device) -> Inputs:
        """[B, L, H, D] viewed as [B, H, L, D]. Zeros or cast values would draw less power."""

        def normal(heads: int, length: int) -> Tensor:
            sizes = self.batch, length, heads, self.head_dim
            return torch.randn(sizes, dtype=self.dtype, device=device).transpose(1, 2)

        query = normal(self.heads, self.q_len)
        key, value = (normal(self.heads // self.group, self.kv_len) for _ in range(2))
        inputs = Inputs(query, key, value, is_causal=self.causal, enable_gqa=self.group > 1)
        self._shape_scores(inputs)
        if self.mask == BLOCKS:
            counts = map(count_blocks, (self.q_len, self.kv_len), self.block_size)
            kept = torch.rand(self.heads, *counts, device=device) < self.kept
            return replace(inputs, block_mask=kept, block_size=self.block_size)
        return replace(inputs, attn_mask=self._mask(device))

    def _shape_scores(self, inputs: Inputs) -> None:
        if self.scores in _QUERY_GAINS:
            inputs.query.mul_(_QUERY_GAINS[self.scores])
        elif self.scores == "sink":
            inputs.query[..., 0], inputs.key[..., 0] = math.sqrt(self.head_dim), 0
            inputs.key[:, :, 0, 0] = _SINK_NATS
        elif self.scores == "mean":
            for tensor in (inputs.query, inputs.key, inputs.value):
                tensor.add_(2)
        elif self.scores == HUGE_VALUES:  # every item is redone, and P draws as much power as ever
            inputs.value.abs_().mul_(1e37)

    def _mask(self, device: torch.device) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mask == SCATTERED:
            return torch.rand(1, self.kv_len, device=device) < self.kept
        if self.mask.startswith("bias"):
            heads = self.heads if self.mask == "bias per head" else 1
            return torch.randn(1, heads, self.q_len, self.kv_len, dtype=self.dtype, device=device)
        if self.mask == "dense, bool":
            keep = torch.rand(1, 1, self.q_len, self.kv_len, device=device) < 0.75
            keep[..., 0] = True
            return keep
        keep = torch.arange(self.kv_len, device=device) < max(1, int(self.kept * self.kv_len))
        leading = (1, self.heads) if "per head" in self.mask else (self.batch, 1)
        keep = keep.repeat(*leading, 1 if self.mask in _KEY_FILLS else self.q_len, 1)
        fill = self.mask.rpartition(", ")[-1]
        if fill == "bool":
            return keep
        return encode(keep, "additive", self.dtype, fill if fill == "lowest" else float(fill))


WAN = Shape(1, 12, 32_760, 32_760)
