"""Sequences packed along the rows: lengths, layouts, isolation, and unused rows and offsets."""

import math
from dataclasses import replace
from itertools import accumulate

import torch

from tests.support.cases import layouts, ranges, shapes
from tests.support.cases.case import BF16_128, OTHER_TWO, TWO, Case, Tag, cases


def offsets_tensor(draw, offsets):
    return torch.tensor(offsets, dtype=torch.int32, device=draw.device)


def with_offsets(draw, q_offsets, kv_offsets, inner=shapes.plain, is_causal=False, **parameters):
    """The diagonal of packed sequences always starts at the lower right."""
    return replace(
        inner(draw, **parameters),
        is_causal=is_causal,
        lower_right=is_causal,
        cu_seq_q=offsets_tensor(draw, q_offsets),
        cu_seq_k=offsets_tensor(draw, kv_offsets),
    )


def packed(draw, q_lens, kv_lens=None, inner=None, **parameters):
    """By default the tensors are [total, H, D] in memory."""
    q_offsets, kv_offsets = ([0, *accumulate(each)] for each in (q_lens, kv_lens or q_lens))
    totals = {"q_len": q_offsets[-1], "kv_len": kv_offsets[-1]}
    return with_offsets(draw, q_offsets, kv_offsets, inner or rows_first, **totals, **parameters)


def rows_first(draw, heads=2, **lengths):
    return layouts.permuted(draw, ["blh"] * 3, batch=1, heads=heads, **lengths)


def fused_qkv(draw, q_len, kv_len):
    both = layouts.fused_qkv(draw, q_len)
    return replace(both, query=both.query[1:], key=both.key[1:], value=both.value[1:])


def inside_nan(draw, q_len, kv_len):
    return layouts.inside_nan(draw, q_len)


def strided_offsets(draw):
    inputs = packed(draw, [100, 30, 140], [20, 200, 129])
    table = torch.stack([inputs.cu_seq_q, inputs.cu_seq_k, -inputs.cu_seq_q], dim=1)
    return replace(inputs, cu_seq_q=table[:, 0], cu_seq_k=table[:, 1])


def poisoned_neighbours(draw, number, **parameters):
    """q, k and v are multiplied by `number` in the second and the fourth of five sequences."""
    inputs = packed(draw, [70, 9, 130, 200, 1], [60, 100, 129, 3, 140], **parameters)
    for tensor, offsets in (
        (inputs.query, inputs.cu_seq_q),
        (inputs.key, inputs.cu_seq_k),
        (inputs.value, inputs.cu_seq_k),
    ):
        for begin, end in offsets[1:5].view(2, 2).tolist():
            tensor[:, :, begin:end] *= number
    return inputs


def cycle(lengths, count):
    return [lengths[index % len(lengths)] for index in range(count)]


def _cases(name, q_lens, kv_lens=None, variants=TWO, **parameters):
    lengths = {"q_lens": q_lens, "kv_lens": kv_lens}
    return cases(f"packed_{name}", packed, variants=variants, **lengths, **parameters)


_EDGES = [127, 1, 128, 129, 257, 64]
_LONGER_Q, _LONGER_K = [300, 5, 200, 1, 130], [100, 290, 200, 129, 1]
_PAIRS = {"q_lens": [8900, 8200], "kv_lens": [300, 130], "heads": 1}  # on Hopper

CASES: list[Case] = [
    *cases("packed", packed, q_lens=[300, 77, 200], kv_lens=[130, 400, 50]),
    *cases("packed_causal", packed, q_lens=_LONGER_Q, kv_lens=_LONGER_K, is_causal=True),
    *_cases("tile_edges", _EDGES, variants=OTHER_TWO),
    *_cases("tile_edges_causal", _EDGES, is_causal=True),
    *_cases("one_sequence", [390], [260], OTHER_TWO),
    *_cases("one_token", [1]),
    *_cases("length_1", [1] * 7, variants=OTHER_TWO),
    *_cases("empty", [0, 140, 0, 0, 60, 200, 0], [0, 0, 90, 0, 150, 0, 30]),
    *_cases("empty_causal", [50, 0, 140, 0], [0, 70, 100, 0], OTHER_TWO, is_causal=True),
    # A warp looks at 32 sequences at a time, and list_sequences has 512 threads.
    *_cases("70_sequences", cycle([3, 0, 20], 70), cycle([5, 140, 0, 1, 9], 70), heads=1),
    *_cases(
        "600_sequences",
        cycle([0, 0, 2, 0, 0, 0, 0], 600),
        cycle([1, 3, 0, 2] * 12 + [260], 600),
        [BF16_128],
        heads=1,
    ),
    *_cases("pairs", **_PAIRS),
    *_cases("pairs_causal", [200, 25_400], [500, 300], OTHER_TWO[:1], heads=1, is_causal=True),
    *_cases("gqa", [70, 140], [200, 30], inner=shapes.grouped, q_heads=4, k_heads=2, v_heads=2),
    *_cases("heads_first", [70, 140], [200, 30], OTHER_TWO, inner=shapes.plain, heads=3),
    *_cases("fused_qkv", [130, 7, 100], inner=fused_qkv),
    *_cases("inside_nan", [9, 129, 100], variants=OTHER_TWO, inner=inside_nan),
    *_cases("offset_values", [200, 130], [500, 260], OTHER_TWO, inner=shapes.peaked),
    *_cases("negative_scale", [70, 140], [200, 30], inner=shapes.plain, scale=-0.3),
    *_cases("climb", [100, 130], [200, 900], inner=ranges.climb, step=-8.5),
    *_cases(
        "overflow",
        [100, 300, 100],
        [200, 400, 140],
        inner=ranges.overflow,
        keys=slice(203, 209),
        heads=2,
        tags=Tag.REDO,
    ),
    # A packed sequence is never split, so one row sum takes the whole tail.
    *_cases("faint_tail_large", [1], [768 * 128], OTHER_TWO[:1], inner=ranges.faint_tail),
    *cases("packed_strided_offsets", strided_offsets, variants=OTHER_TWO),
    *cases("packed_nan", poisoned_neighbours, variants=TWO, number=math.nan),
    *cases("packed_infinity", poisoned_neighbours, variants=OTHER_TWO, number=math.inf),
]

for tensor in ("query", "key", "value"):
    planted = {"inner": ranges.planted, "tensor": tensor, "row": 100}  # a sequence's first row
    CASES += _cases(f"nan_{tensor}", [100, 20, 30], variants=[BF16_128], **planted)

# Into 300 rows of q and 400 of k. `oracle.sequence_spans` says what they mean.
_OFFSETS = {
    "rows_in_no_sequence": ([40, 100, 170], [7, 150, 390]),
    "no_sequences": ([100], [100]),
    "tail_of_zeros": ([0, 200, 260, 0, 0], [0, 300, 400, 0, 0]),
    "tail_of_minus_one": ([0, 100, 300, -1, -1], [0, 130, 390, -1, -1]),
    "unequal_tails": ([0, 100, 230, 300], [0, 250, 0, -1]),
    "only_a_tail": ([-1, -1], [0, -1]),
}
for index, (name, (q_offsets, kv_offsets)) in enumerate(_OFFSETS.items()):
    offsets = {"q_offsets": q_offsets, "kv_offsets": kv_offsets, "q_len": 300, "kv_len": 400}
    CASES += cases(
        f"packed_offsets_{name}",
        with_offsets,
        variants=OTHER_TWO if index % 2 else TWO,
        inner=rows_first,
        is_causal=name in ("tail_of_zeros", "unequal_tails"),
        **offsets,
    )
