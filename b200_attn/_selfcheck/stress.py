"""A call of video size, which keeps every SM busy for many items, and how it is judged.

Some faults of synchronisation show only then. Its sizes keep a self-check within 256 MiB.
"""

from dataclasses import replace

import torch
from torch import Tensor

from b200_attn import _blockwise
from b200_attn._kernels import table
from b200_attn._pattern import Pattern, count_blocks
from b200_attn._selfcheck import probes

HEADS = 6  # each gives every SM 256 rows: one item on Blackwell, and two on Hopper
KEYS = 8184  # 64 tiles, the last of them ragged

_ROW_STEP = 127  # so that every tile has a sampled row, each at another place in it
_ROWS_AT_ONCE = 128

Results = tuple[Tensor, Tensor | None]  # the output and the log-sum-exp


def probe(device: torch.device, variant: table.Features) -> probes.Probe:
    draw = probes.Draw(device, variant)
    # Whole waves, for single CTAs and for pairs, so that in a race nobody's last wave is part idle.
    q_len = 512 * count_blocks(draw.gpu.sm_count, 2) - 8
    inputs = draw.inputs(1, HEADS, HEADS, q_len, KEYS)
    mask = pattern = None
    if variant.masking is table.Masking.MASKED:
        mask = (torch.arange(KEYS, device=device) < KEYS - KEYS // 40).view(1, 1, 1, KEYS)
    elif variant.masking is table.Masking.SPARSE:
        kept = draw.normal(count_blocks(q_len, 64), count_blocks(KEYS, 64)) > 0
        pattern = Pattern(False, kept, 64, 64)
    return probes.Probe(
        "video size, twice",
        *inputs,
        mask,
        pattern=pattern,
        tuning=variant.tuning,
        precision=variant.precision,
    )


def run(probe: probes.Probe, earlier: Results | None = None) -> probes.Result:
    """Compares the bits of two runs, and a sample of the rows with float64.

    `earlier` stands for the first run. The call must have as many heads of keys as of queries.
    """
    out, lse = earlier or probes.call(probe)
    assert lse is not None
    is_repeatable = _repeats(probe, out, lse)

    sample = torch.arange(out.size(2) - 1, -1, -_ROW_STEP, device=out.device)
    parts = []
    for head in range(out.size(1)):
        key, value = probe.key[:, head].double(), probe.value[:, head].double()
        for rows in sample.split(_ROWS_AT_ONCE):
            query = probe.query[:, head, rows].double()
            expected = _blockwise.attention(query, key, value, _mask_of(probe, rows))
            parts.append(probes.errors(out[:, head, rows], lse[:, head, rows], *expected))
    result = probes.judge(probe, parts)
    if is_repeatable:
        return result
    return replace(result, name=f"{result.name}, with other bits the second time", passed=False)


def _repeats(probe: probes.Probe, out: Tensor, lse: Tensor) -> bool:
    """Whether another run gives the same bits."""
    out_again, lse_again = probes.call(probe)
    assert lse_again is not None
    # A comparison allocates a byte for each element, so the output's are made as wide as can be.
    is_same_out = torch.equal(out.view(torch.int64), out_again.view(torch.int64))
    return is_same_out and torch.equal(lse.view(torch.int32), lse_again.view(torch.int32))


def _mask_of(probe: probes.Probe, rows: Tensor) -> Tensor | None:
    if probe.pattern is None or probe.pattern.block_mask is None:
        return None if probe.mask is None else probe.mask[0]
    kept = probe.pattern.block_mask[rows // probe.pattern.block_rows]
    return kept.repeat_interleave(probe.pattern.block_keys, dim=1)[:, : probe.key.size(2)]
