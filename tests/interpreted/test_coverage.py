"""A short tour of calls executes nearly every line of each attention kernel, and passes."""

import math
import re
from dataclasses import replace

import pytest
import torch

from b200_attn._kernels.table import Masking
from tests.interpreted import workloads
from tests.interpreted.checks import check_schedules
from tests.interpreted.kernels import KERNELS, aimed_at
from tests.interpreted.mutation import Workload
from tests.interpreted.sampling import run
from tests.support.cases import Draw
from tests.support.cases.block_lists import by_counts
from tests.support.cases.block_masks import listed, scattered, with_blocks
from tests.support.cases.case import TILE
from tests.support.cases.masks import FORMS, encode
from tests.support.cases.packed import cycle, packed
from tests.support.cases.ranges import climb, jump, jump_to_extremes, magnified, overflow, planted
from tests.support.cases.shapes import plain
from tests.support.interpreter import kernel_directory, plan_inputs, read_ptx, run_plan

# A wait's time limit, a loop that only steers ptxas, and branches, which count only if taken.
_EXEMPT = r"(?s:mov\.b32 ticks.*?DONE:)|(?s:NEVER:.*?DONE:)|@\S+ bra"
# Whatever the interpreter's rules speak of, but for loads.
_MUST_RUN = r"mbarrier|bar(?!\.warp)|fence|cp\.|wgmma|tcgen05|st\.|stmatrix|atom|griddep|setmaxnreg"
# The scheduler has code for every kind of call, also for those that its kernel never gets.
_MIN_SHARE = 0.96


def _in_every_variant(draw):
    """Hopper has a copy of the softmax for a worker's first tile, an item's first, and the rest."""
    steep = magnified(draw, qk_size=1000, q_len=200, kv_len=2 * TILE, scale=1000.0)
    no_keys = {"is_causal": True, "lower_right": True}  # for the first rows
    return [
        plain(draw, 390, 450, heads=4, is_causal=True, lower_right=True, scale=-0.3),
        plain(draw, 200, 20, heads=3, **no_keys),
        plain(draw, 100, 20, **no_keys),
        plain(draw, 200, 100),
        planted(draw, "value", row=5, number=math.inf, q_len=100, kv_len=20),
        plain(draw, 200, 200, heads=2, scale=-0.3),
        replace(steep, query=steep.query.expand(-1, 2, -1, -1), enable_gqa=True),
        climb(draw, step=-60, q_len=200, kv_len=6 * TILE),
        overflow(draw, keys=slice(3, 9), q_len=200, kv_len=3 * TILE),
        jump(draw, 200, keys=slice(3, 9), q_len=100, kv_len=2 * TILE),
        jump_to_extremes(draw),
    ]


def _with_masks(draw):
    calls = []
    for form in FORMS:
        mask = encode(draw.coin(TILE, 4 * TILE), form, draw.dtype)
        # Aligned for TMA, for each family's loads, and not at all; and a single row.
        starts = [mask[:, start : start + 2 * TILE] for start in (0, 8 if form == "bool" else 2)]
        for view in (*starts, mask[:, ::2], mask[:1, ::2]):
            calls.append(replace(plain(draw, TILE, 2 * TILE, heads=2), attn_mask=view))
    far_apart = listed([0, 33, 66], [1, 2], [], [3, 34, 64, 65])
    for rows in (TILE, 2 * TILE):
        calls += [
            with_blocks(draw, scattered(2), (rows, 64), q_len=2 * rows, kv_len=3 * TILE, heads=2),
            with_blocks(draw, far_apart, (rows, TILE), q_len=4 * rows, kv_len=67 * TILE),
        ]
    return calls


def _with_lists(draw):
    lists = by_counts((1, 3, 3), (2, 2, 5), (0, 0, 0))
    inputs = with_blocks(draw, lists, 64, q_len=3 * TILE, kv_len=9 * 64 - 5)
    return [inputs, replace(inputs, attn_mask=draw.coin(1, 9 * 64 - 5), is_causal=True)]


def tour(kernel):
    draw, one_worker = Draw(kernel.variant, "cpu"), workloads.worker_sms(kernel)
    stops = [Workload(inputs, one_worker) for inputs in _in_every_variant(draw)]
    stops += workloads.short_items(kernel)
    # The second of three workers gets the end of one item and the start of the next.
    stops.append(Workload(plain(draw, 100 * one_worker, 27 * TILE, heads=2), 3 * one_worker))
    if kernel.masking is Masking.NONE:
        sequences = packed(draw, cycle([0] * 16 + [3], 35), cycle([5, 140], 35), heads=1)
        return [*stops, Workload(sequences, one_worker)]
    keeps_all = torch.ones(1, 1, dtype=torch.bool)
    stops = [replace(stop, inputs=replace(stop.inputs, attn_mask=keeps_all)) for stop in stops]
    calls = _with_masks(draw) + (_with_lists(draw) if kernel.masking is Masking.SPARSE else [])
    return stops + [Workload(inputs, sm_count=1) for inputs in calls]


def exempt_lines(ptx):
    lines = set()
    for match in re.finditer(_EXEMPT, ptx):
        first = ptx.count("\n", 0, match.start()) + 1
        lines.update(range(first, first + match[0].count("\n") + 1))
    return lines


@pytest.mark.parametrize("kernel", [run(each, is_sampled=each.is_sampled) for each in KERNELS])
def test_the_tour_executes_each_barrier_copy_mma_and_store(kernel):
    counts = []
    for index, stop in enumerate(tour(kernel)):
        if inputs := aimed_at(kernel, stop.inputs):
            schedules = ["latest" if index % 2 else "eager"]  # some waits need late copies
            options = {"sm_count": stop.sm_count, **kernel.options}
            check_schedules(inputs, schedules=schedules, counts=counts, **options)
    if kernel.masking is Masking.SPARSE and kernel.variant.head_dim == 128:
        inputs = plain(Draw(kernel.variant, "cpu"), 3 * TILE, 3 * TILE, heads=2)
        call = plan_inputs(inputs, arch=kernel.arch, sm_count=1, sol=(1.0, 0, 0, True))
        run_plan(call, arch=kernel.arch, counts=counts)
    counts = [each for each in counts if each.kernel == kernel.name]

    exempt = exempt_lines(read_ptx(kernel_directory(kernel.arch), kernel.name))
    executed = set().union(*(each.per_line() for each in counts))
    statements = [each for each in counts[0].statements if each.line not in exempt]
    missed = [each for each in statements if each.line not in executed]
    share = 1 - len(missed) / len(statements)
    print(f"{share:.1%} of the statements are executed")
    assert share >= _MIN_SHARE, missed

    important = [each for each in missed if re.match(_MUST_RUN, each.opcode)]
    # A dense walk always asks for work before its end, so its loader's last resort is dead code.
    dead = ["mbarrier.arrive.shared::cta.b64"] if kernel.masking is Masking.NONE else []
    assert [each.opcode for each in important] in (dead, []), important
