"""The one list of named, seeded cases that runs on a GPU and in the PTX interpreter."""

from tests.support.cases import (
    block_lists,
    block_masks,
    layouts,
    masks,
    packed,
    padding,
    ranges,
    shapes,
)
from tests.support.cases.case import VARIANTS, Case, Draw, Tag, Variant

CASES = [
    case
    for part in (shapes, layouts, masks, padding, ranges, block_masks, block_lists, packed)
    for case in part.CASES
]
CASES_BY_NAME = {case.name: case for case in CASES}
# For the variants that take no mask. A few of these have one all the same.
MOSTLY_UNMASKED = [case for part in (shapes, layouts, ranges, packed) for case in part.CASES]

__all__ = [
    "CASES",
    "CASES_BY_NAME",
    "MOSTLY_UNMASKED",
    "VARIANTS",
    "Case",
    "Draw",
    "Tag",
    "Variant",
]
