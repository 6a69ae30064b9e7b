"""Calls that are described in a few words, over the kinds of mask and of score that users have."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tests.support.cases.masks import encode
from tests.support.gpu import normal
from tests.support.oracle import Inputs

_KEY_FILLS = ("keys, bool", "keys, -inf", "keys, -10000", "keys, lowest")
_DENSE = (
    *("dense, bool", "dense padding, bool", "dense padding, lowest", "bias", "bias per head"),
    *("dense padding per head, bool", "dense padding per head, lowest"),
)
MASKS = (*_KEY_FILLS, *_DENSE)
_QUERY_GAINS = {"q x 3": 3, "q x 12": 12, "q x 30": 30}
SCORES = (*_QUERY_GAINS, "sink", "mean")
_SINK_NATS = 90


@dataclass(frozen=True)
class Awkward:
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    mask: str | None = None
    kept: float = 1.0  # the share of the keys that padding leaves
    scores: str | None = None  # standard normal without it
    causal: bool = False
    group: int = 1  # query heads for each head of K and V

    def __str__(self) -> str:
        words = [
            f"[{self.batch}, {self.heads}, {self.q_len}, {self.kv_len}, {self.head_dim}]",
            "fp16" if self.dtype == torch.float16 else None,
            self.mask,
            f"{self.kept:.0%} kept" if self.kept < 1 else None,
            self.scores,
            "causal" if self.causal else None,
            f"groups of {self.group}" if self.group > 1 else None,
        ]
        return "; ".join(filter(None, words))

    def inputs(self) -> Inputs:
        inputs = normal(self.batch, self.heads, self.q_len, self.kv_len, self.head_dim, self.dtype)
        if self.group > 1:
            grouped = normal(
                self.batch, self.heads // self.group, 1, self.kv_len, self.head_dim, self.dtype
            )
            inputs = replace(inputs, key=grouped.key, value=grouped.value, enable_gqa=True)
        self._shape_scores(inputs)
        return replace(inputs, attn_mask=self._mask(), is_causal=self.causal)

    def _shape_scores(self, inputs: Inputs) -> None:
        if self.scores in _QUERY_GAINS:
            inputs.query.mul_(_QUERY_GAINS[self.scores])
        elif self.scores == "sink":
            inputs.query[..., 0], inputs.key[..., 0] = math.sqrt(self.head_dim), 0
            inputs.key[:, :, 0, 0] = _SINK_NATS
        elif self.scores == "mean":
            for tensor in (inputs.query, inputs.key, inputs.value):
                tensor.add_(2)

    def _mask(self) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mask.startswith("bias"):
            heads = self.heads if self.mask == "bias per head" else 1
            return torch.randn(1, heads, self.q_len, self.kv_len, dtype=self.dtype, device="cuda")
        if self.mask == "dense, bool":
            keep = torch.rand(1, 1, self.q_len, self.kv_len, device="cuda") < 0.75
            keep[..., 0] = True
            return keep
        keep = torch.arange(self.kv_len, device="cuda") < max(1, int(self.kept * self.kv_len))
        leading = (1, self.heads) if "per head" in self.mask else (self.batch, 1)
        keep = keep.repeat(*leading, 1 if self.mask in _KEY_FILLS else self.q_len, 1)
        fill = self.mask.rpartition(", ")[-1]
        if fill == "bool":
            return keep
        return encode(keep, "additive", self.dtype, fill if fill == "lowest" else float(fill))
