"""The exact attention kernels of this build, and how a call comes to take one of them."""

from dataclasses import replace
from typing import NamedTuple

import torch

from b200_attn._kernels import table
from tests.support.cases import Variant
from tests.support.interpreter import plan_inputs

_CTA_ROWS = 256  # on Blackwell


class Built(NamedTuple):
    arch: int
    name: str
    variant: Variant
    masking: table.Masking
    tuning: str

    def __str__(self):
        return f"sm_{self.arch}a-{self.name}"

    @property
    def is_sampled(self):
        """Pacing and polynomials change a few lines, so one build stands for the rest."""
        is_slight = "paced" in self.tuning or "polynomial" in self.tuning
        return not is_slight or (self.arch, self.variant.dtype) == (100, torch.bfloat16)

    @property
    def options(self):
        """For `plan_inputs` and `run_inputs`."""
        return {"arch": self.arch, "tuning": self.tuning}


def _built(index):
    kernel, features = table.KERNELS[index], table.VARIANTS[index]
    variant = Variant(features.dtype, features.head_dim)
    tuning = table.TUNING_NAMES[features.tuning]
    return Built(kernel.arch, kernel.name, variant, features.masking, tuning)


# The 8-bit kernels have other tolerances, and tests of their own.
KERNELS = [_built(index) for index, each in table.VARIANTS.items() if each.precision == "exact"]
ALTERNATIVES = [kernel for kernel in KERNELS if kernel.tuning != "default"]


def takes(inputs, kernel):
    """A tuning is only a preference, so asking for one does not show that its kernel runs."""
    return table.KERNELS[plan_inputs(inputs, **kernel.options).kernel].name == kernel.name


def aimed_at(kernel, inputs):
    """The call, changed as little as it takes for the plan to choose this kernel, or None."""
    if takes(inputs, kernel):
        return inputs
    if "pairs" in kernel.tuning:
        inputs = _with_rows_for_another_cta(inputs)
    elif kernel.masking is table.Masking.SPARSE and inputs.attn_mask is not None:
        inputs = replace(inputs, block_mask=torch.ones(1, 1, dtype=torch.bool), block_size=(64, 64))
    return inputs if takes(inputs, kernel) else None


def _with_rows_for_another_cta(inputs):
    """They are the call's own rows at other sizes, and go first, so that its edge stays ragged."""
    if inputs.attn_mask is not None or inputs.block_mask is not None:
        return inputs
    query = inputs.query
    sizes = torch.linspace(0.5, 1, _CTA_ROWS).unsqueeze(-1)
    extra = query[:, :, torch.arange(_CTA_ROWS) % query.size(2)] * sizes
    return replace(inputs, query=torch.cat([extra.to(query.dtype), query], dim=2))
