"""The shared case list against float64."""

import pytest

from tests.support.cases import CASES, MOSTLY_UNMASKED, Tag
from tests.support.gpu import assert_same_bits, in_several_waves, run, run_pinned
from tests.support.oracle import assert_lse_close, assert_rows_close, check, oracle

pytestmark = pytest.mark.gpu

# These reach tails, causality, all kinds of mask tile, each route of its entries, the split, the
# second try, the redo and every helper kernel.
_MEMCHECK = {
    "ragged",
    "causal_257x500",
    "gqa_k_and_v_differ",
    "overflow_split",
    "overflow_with_mask",
    "jump_split_with_mask",
    "mask_padded_rows",
    "mask_key_bias",
    "mask_dense_bias_fp32",
    "mask_aligned_per_head_bool",
    "mask_aligned_bias",
    "padding_keys",
    "padding_dense",
    "mask_odd_start_additive",
    "mask_transposed_bool",
    "lower_right_900x260",
    "blocks_64",
    "blocks_192x256",
    "blocks_every_other",
    "blocks_long",
    "blocks_dense_mask",
    "blocks_overflow_split",
    "lists_each_count",
    "lists_long",
    "lists_uneven",
    "lists_ragged_cubes",
    "lists_causal_keys",
    "lists_key_bias",
    "lists_overflow",
    "packed_causal",
    "packed_empty",
    "packed_pairs",
    "packed_strided_offsets",
    "packed_600_sequences",
    *(case.name.rpartition("-")[0] for case in CASES if case.name.startswith("packed_offsets_")),
}
_MEMCHECK_IN_WAVES = {
    "overflow_one_item_of_many",
    "mask_padded_rows",
    "blocks_unequal",
    "packed_overflow",
}


def marked(cases, memcheck):
    def marks(case):
        if Tag.HUGE_STORAGE in case.tags:
            return [pytest.mark.huge]
        return [pytest.mark.memcheck] if case.name.rpartition("-")[0] in memcheck else []

    return [pytest.param(case, id=case.name, marks=marks(case)) for case in cases]


def check_copies(inputs, out, lse):
    """The results are those of one or more copies of the call."""
    expected = oracle(inputs)
    out, lse = out.reshape(-1, *expected.out.shape), lse.reshape(-1, *expected.lse.shape)
    assert_rows_close(out, expected.out.expand_as(out))
    assert_lse_close(lse, expected.lse.expand_as(lse))


@pytest.mark.parametrize("case", marked(CASES, _MEMCHECK))
def test_alone(case):
    inputs = case.build("cuda")
    out, lse = run(inputs)
    check(inputs, out, lse)
    assert_same_bits(run(inputs, with_lse=False), out)


@pytest.mark.parametrize(
    "case",
    marked([c for c in CASES if not c.tags & (Tag.HUGE_STORAGE | Tag.COPY)], _MEMCHECK_IN_WAVES),
)
def test_in_several_waves(case):
    """Alone, a small case gives no CTA a second item, and any long walk over keys is split."""
    inputs = case.build("cuda")
    check_copies(inputs, *run(in_several_waves(inputs)))


@pytest.mark.parametrize("tuning", ["default", "narrow"])
@pytest.mark.parametrize(
    "case",
    marked(
        [c for c in MOSTLY_UNMASKED if c.variant.head_dim == 64 and Tag.HUGE_STORAGE not in c.tags],
        _MEMCHECK,
    ),
)
def test_in_each_width(case, tuning):
    """Left to itself, the plan gives most of these the narrow variant, and packed ones never."""
    inputs = case.build("cuda")
    calls = [inputs] if Tag.COPY in case.tags else [inputs, in_several_waves(inputs)]
    for call in calls:
        results, kernel = run_pinned(call, tuning)
        assert kernel.endswith("_narrow") == (tuning == "narrow" and inputs.attn_mask is None)
        check_copies(inputs, *results)
