"""The kernels that are mutated.

Code that variants share gets its faults in the unmasked bf16 kernels alone. The others get those
of the code that they add.
"""

from functools import partial

from tests.interpreted import workloads
from tests.interpreted.faults import arithmetic, helpers, protocol, work
from tests.interpreted.kernels import KERNELS
from tests.interpreted.mutation import CheckingTarget, Target
from tests.support.cases.case import BF16_64, BF16_128, FP16_64, FP16_128


def attention(arch, variant, make_workloads, kernel_faults, suffix="", **options):
    name = f"attention_{variant}{suffix}"
    (kernel,) = (each for each in KERNELS if (each.arch, each.name) == (arch, name))
    make = partial(make_workloads, kernel, **options)
    return Target(arch, name, make, kernel_faults, tuning=kernel.tuning)


_BLACKWELL = protocol.with_second_try(protocol.BLACKWELL)

TARGETS = [
    attention(90, BF16_128, workloads.three_items, protocol.HOPPER, item_rows=256),
    attention(90, BF16_64, workloads.three_items, protocol.HOPPER, item_rows=384),  # 3 warpgroups
    attention(100, BF16_128, workloads.three_items, _BLACKWELL, item_rows=256),
    attention(90, BF16_128, workloads.short_items, work.SCHEDULER + work.MAIL),
    attention(100, BF16_64, workloads.short_items, work.SCHEDULER),
    attention(90, FP16_128, workloads.mild_and_steep, arithmetic.HOPPER_FP16),
    attention(100, FP16_64, workloads.mild_and_steep, arithmetic.BLACKWELL_FP16),
    attention(90, FP16_128, workloads.rare_rows, arithmetic.HOPPER_VOTES),
    attention(100, FP16_64, workloads.rare_rows, arithmetic.BLACKWELL_VOTES),
    attention(90, FP16_64, workloads.two_jumps, arithmetic.HOPPER_RANGE_CHECK),
    attention(100, FP16_128, workloads.two_jumps, arithmetic.BLACKWELL_RANGE_CHECK),
    attention(90, FP16_64, workloads.second_tries, arithmetic.HOPPER_SECOND_TRY),
    attention(100, FP16_128, workloads.second_tries, arithmetic.BLACKWELL_SECOND_TRY),
    attention(90, FP16_64, workloads.few_sequences, work.PACKED),
    attention(100, FP16_128, workloads.few_sequences, work.PACKED),
    attention(90, BF16_64, workloads.long_walk, work.NOTED_WALK, "_masked"),
    attention(100, FP16_64, workloads.long_walk, work.TILE_WALK, "_masked"),
    attention(90, FP16_64, workloads.private_steps, work.GATHERING, "_sparse"),
    attention(100, BF16_64, workloads.three_sparse_items, work.SPARSE, "_sparse"),
    attention(90, FP16_64, workloads.mixed_tiles, work.MASK_ENTRIES, "_masked"),
    attention(100, BF16_128, workloads.mixed_tiles, work.MASK_ENTRIES, "_masked"),
    attention(100, BF16_128, workloads.three_masked_items, work.ENTRIES_IN_TMEM, "_masked"),
    attention(90, BF16_128, workloads.buffered_entries, work.ENTRY_RING, "_masked"),
    attention(100, FP16_64, workloads.buffered_entries, work.ENTRY_RING, "_masked"),
    attention(103, FP16_128, workloads.one_peak_in_each_row, arithmetic.LOADED_MAXIMUM),
    # The alternatives.
    attention(90, BF16_128, workloads.three_items, protocol.SINGLE, "_single", item_rows=128),
    attention(
        100, BF16_128, workloads.three_items, protocol.PAIR_PROTOCOL, "_pairs", item_rows=512
    ),
    attention(100, BF16_128, workloads.short_items, work.SCHEDULER + work.MAIL, "_pairs"),
    attention(100, BF16_128, workloads.three_items, protocol.PACED, "_paced", item_rows=256),
    attention(100, FP16_128, workloads.peaks_and_a_drop, arithmetic.POLYNOMIAL, "_polynomial"),
    # The helpers have one source for all architectures.
    Target(100, "merge_splits", workloads.five_pieces, helpers.MERGE),
    Target(100, "classify_mask_tiles", workloads.needles, helpers.MASK_TILES, by_workspace=True),
    Target(100, "reset_tickets", workloads.two_items, helpers.RESET),
    Target(90, "index_tiles", workloads.blocks_in_four_groups, helpers.INDEX),
    Target(90, "list_blocks", workloads.lists_of_each_kind, helpers.LISTS),
    Target(90, "mark_keys", partial(workloads.lists_of_each_kind, ["bool"]), helpers.MARKS),
    Target(90, "bound_scores", workloads.padded_at_either_end, helpers.BOUND, by_workspace=True),
    Target(90, "index_tiles", workloads.anchors_and_bounds, helpers.PADDING, by_workspace=True),
    Target(90, "order_jobs", workloads.many_unequal_jobs, helpers.RANKING, by_workspace=True),
    CheckingTarget(
        100, "list_sequences", workloads.many_sequences, helpers.RANKING, by_workspace=True
    ),
]
