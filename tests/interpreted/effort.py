"""How much the attention kernel does for a call, from the instructions that its warps execute."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tests.support.interpreter import kernel_directory, read_ptx, run_inputs

# Only a careful tile compares its reference with this, which is OnlineSoftmax::kFillReference.
_IN_A_CAREFUL_TILE = "0f44800000"


class Effort(NamedTuple):
    mmas: int
    packed_pairs: int  # of P: a finite output is packed by another instruction
    careful_tiles: int  # of each warp, second tries among them

    @property
    def is_only_second_tries(self):
        """Of a difference: some P was computed again, and no product."""
        return self.packed_pairs > 0 and self.mmas == 0


def effort(inputs, **options):
    counts = []
    run_inputs(inputs, counts=counts, **options)
    (attention,) = (each for each in counts if each.kernel.startswith("attention"))
    lines = read_ptx(kernel_directory(options["arch"]), attention.kernel).splitlines()
    return Effort(
        attention.total(r"wgmma\.mma_async|tcgen05\.mma"),
        attention.total(r"cvt\.rn\.b?f16x2"),
        sum(n for line, n in attention.per_line().items() if _IN_A_CAREFUL_TILE in lines[line - 1]),
    )


def extra_effort(inputs, **options):
    """Beyond that for the same call with all its scores equal."""
    flat = replace(inputs, query=torch.zeros_like(inputs.query))
    both = zip(effort(inputs, **options), effort(flat, **options), strict=True)
    return Effort(*(own - least for own, least in both))
