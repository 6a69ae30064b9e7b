"""The cases really reach the rare paths that they are meant for."""

import pytest

from tests.interpreted.checks import each_architecture, sm_count_for
from tests.interpreted.traps import trap_on_redo, trap_on_rescale, traps
from tests.support.cases import CASES, CASES_BY_NAME, VARIANTS, Tag
from tests.support.cases.case import BF16
from tests.support.interpreter import plan_inputs, run_plan


def named(*names):
    """The cases of these names, in all their variants."""
    found = [case for case in CASES if case.name.rpartition("-")[0] in names]
    assert {case.name.rpartition("-")[0] for case in found} == set(names)
    return found


def launches_of(case, arch):
    return plan_inputs(case.build("cpu"), arch=arch, sm_count=sm_count_for(case)).launches


def reaches(case, arch, edit):
    return traps(case.build("cpu"), arch=arch, sm_count=sm_count_for(case), edit=edit)


@each_architecture
def test_split_cases_are_split(arch):
    for case in (case for case in CASES if Tag.SPLIT in case.tags):
        last = launches_of(case, arch)[-1].kernel
        assert last == "merge_splits" or last.endswith("_sparse"), case  # those are never split


@each_architecture
@pytest.mark.parametrize("name", ["split_last_wave", "overflow_in_last_wave"])
def test_a_split_follows_whole_waves(name, arch):
    case = CASES_BY_NAME[f"{name}-{BF16[0]}"]
    inputs = case.build("cpu")
    *_, attention, merge = plan_inputs(inputs, arch=arch, sm_count=sm_count_for(case)).launches
    assert merge.kernel == "merge_splits"
    assert inputs.query.size(1) > 2 * attention.grid


@each_architecture
@pytest.mark.parametrize("variant", BF16, ids=str)
def test_overflows_in_late_waves_come_after_32_and_after_64_items_of_a_worker(variant, arch):
    case = CASES_BY_NAME[f"overflow_in_late_waves-{variant}"]
    inputs = case.build("cpu")
    launch = plan_inputs(inputs, arch=arch, sm_count=sm_count_for(case)).launches[-1]
    overflowing_heads = inputs.query[0, :, 0, 0].nonzero().flatten()
    first, last = overflowing_heads // (launch.grid // launch.cluster)
    assert first > 32
    assert last > 64


@pytest.mark.parametrize(
    ("cluster", "names"),
    [
        (1, ["causal", "lower_right_900x260", "packed", "packed_causal", "blocks_384"]),
        (2, ["causal_pairs", "mask_causal_pairs", "lower_right_pairs", "blocks_256"]),
        (2, ["packed_pairs", "packed_pairs_causal"]),
    ],
)
def test_cases_run_both_alone_and_in_pairs_on_hopper(cluster, names):
    for case in named(*names):
        assert launches_of(case, arch=90)[-1].cluster == cluster, case


@each_architecture
def test_a_call_is_sparse_unless_its_blocks_hold_whole_items_and_tiles(arch):
    for case in named("blocks_64", "blocks_192", "blocks_256x64", "blocks_dense_mask"):
        assert launches_of(case, arch)[-1].kernel.endswith("_sparse")
    for case in named("blocks_128", "blocks_384"):
        assert launches_of(case, arch)[-1].kernel.endswith("_masked" if arch == 90 else "_sparse")
    for case in named("blocks_256", "blocks_dense_mask_256"):
        assert launches_of(case, arch)[-1].kernel.endswith("_masked")


@each_architecture
def test_unequal_rows_are_put_in_order(arch):
    for case in named("blocks_unequal", "blocks_unequal_256", "blocks_unequal_causal"):
        assert "order_jobs" in [launch.kernel for launch in launches_of(case, arch)], case


@each_architecture
@pytest.mark.parametrize(
    "case", [c for c in CASES if Tag.REDO in c.tags and c.variant in BF16], ids=str
)
def test_redo_cases_are_redone(case, arch):
    assert reaches(case, arch, trap_on_redo)


@each_architecture
@pytest.mark.parametrize(
    "name",
    [
        "ragged",
        "split",
        "climb_-8.5",
        "mask_padded_rows",
        "lower_right_4x2",
        "blocks_each_count",
        "blocks_overflow_dropped",
        "packed_empty",
    ],
)
def test_ordinary_cases_do_not(name, arch):
    assert not reaches(CASES_BY_NAME[f"{name}-{BF16[0]}"], arch, trap_on_redo)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_climbing_scores_rescale_on_blackwell_and_normal_ones_do_not(variant):
    assert reaches(CASES_BY_NAME[f"climb_steeply-{variant}"], 100, trap_on_rescale)
    assert reaches(CASES_BY_NAME[f"blocks_climb-{variant}"], 100, trap_on_rescale)
    assert not reaches(CASES_BY_NAME[f"ragged-{variant}"], 100, trap_on_rescale)


@pytest.mark.parametrize(
    "case", named("blocks_far_above_stage_0", "blocks_far_above_stage_1"), ids=str
)
def test_stages_far_apart_are_joined_with_no_redo_and_no_rescale(case):
    assert not reaches(case, 100, trap_on_redo)
    assert not reaches(case, 100, trap_on_rescale)


@pytest.mark.parametrize(("arch", "needs_it"), [(90, False), (100, True), (103, True)])
def test_only_blackwell_needs_the_waiver(arch, needs_it):
    call = plan_inputs(CASES_BY_NAME[f"ragged-{BF16[0]}"].build("cpu"), arch=arch)
    assert run_plan(call, arch=arch) == ({"mma-order"} if needs_it else set())
