"""A `trap` planted in a rare path shows whether a call gets there."""

import re

from tests.ptx_interpreter import Finding
from tests.support.interpreter import run_inputs

# Only a request for a redo ORs a word of shared memory.
_REDO_REQUEST = r"\b(atom|red)\.\S*shared\S*\.or\.b32[^;]*;"


def traps(inputs, **options):
    try:
        run_inputs(inputs, **options)
    except Finding as finding:
        assert finding.rule == "trap", finding
        return True
    return False


def trap_on_redo(kernel, ptx):
    return re.sub(_REDO_REQUEST, "trap;", ptx)


def trap_on_rescale(kernel, ptx):
    """The first 256 threads take the softmax. Any other that stores to TMEM is correcting O."""
    guard = "{ .reg .pred q; .reg .b32 t; mov.u32 t, %tid.x; setp.ge.u32 q, t, 256; @q trap; }"
    return re.sub(r"tcgen05\.st\b", lambda match: f"{guard} {match[0]}", ptx)
