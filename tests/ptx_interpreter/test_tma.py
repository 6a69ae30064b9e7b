"""TMA's layout, clipping and ordering."""

import pytest
import torch

from tests.ptx_interpreter import Finding, encode_tensor_map
from tests.ptx_interpreter.snippets import BOX_ROWS, SIDE, check_claims, rule_broken_by, run

LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


def copy_box(row):
    return f"""
        @!first exit;
        mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;                  // needed: mbarrier-init-fence
        mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;  // 2048 -> 2064: deadlock
        {LOAD} [tiles], [source, {{0, {row}}}], [bar];        // tiles -> tiles+128: misaligned
        WAIT [bar], 0;                                        // needed: race, 0 -> 1: race
        {STORE} [target, {{0, {row}}}], [tiles];              // target -> input: tensor-map
        cp.async.bulk.commit_group;                           // needed: exit
        cp.async.bulk.wait_group.read 0;                      // needed: exit, 0 -> 1: exit
    """


@pytest.mark.parametrize("row", [-3, 8, 30])
def test_a_clipped_box_counts_in_full_and_stores_only_what_is_inside(row):
    tensors = check_claims(copy_box(row), rows=40)
    expected = torch.full_like(tensors.source, torch.nan)
    inside = slice(max(row, 0), row + BOX_ROWS)
    expected[inside] = tensors.source[inside]
    torch.testing.assert_close(tensors.target, expected, rtol=0, atol=0, equal_nan=True)


WINDOW = 2**30  # rows


def windows(matrix):
    """Dimension 3 slides a window along the rows, and dimension 1 clips a box at its end.

    At WINDOW, dimension 2 steps back by a window, because the address wraps at 2^64.
    """
    return {
        "address": matrix.data_ptr(),
        "sizes": (SIDE, WINDOW, WINDOW + 1, 2**20),
        "stride_bytes": (2 * SIDE, 2**34 - 2 * SIDE, 2 * SIDE),
        "box": (SIDE, BOX_ROWS, 1, 1),
    }


def copy_rows(count, step, wrap=WINDOW):
    """CTA c copies `count` rows, fewer than a box has, that end at row `count + c * step`."""
    corner = f"{{0, {WINDOW - count}, {wrap}, %r0}}"
    return f"""
        @!first exit;
        mad.lo.u32 %r0, %ctaid.x, {step}, {count};
        mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;
        mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;
        {LOAD.replace("2d", "4d")} [tiles], [source, {corner}], [bar];
        WAIT [bar], 0;
        {STORE.replace("2d", "4d")} [target, {corner}], [tiles];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;
    """


def test_only_the_rows_inside_a_window_count_for_bounds_and_races():
    options = {"map_layout": windows, "grid": 3}
    tensors = check_claims(copy_rows(5, step=5), rows=15, **options)
    assert torch.equal(tensors.target, tensors.source)
    assert rule_broken_by(copy_rows(5, step=4), rows=15, **options) == "race"
    assert rule_broken_by(copy_rows(5, step=5), rows=14, **options) == "out-of-bounds"
    assert rule_broken_by(copy_rows(5, step=-1), rows=15, **options) == "out-of-bounds"
    with_gaps = run(copy_rows(5, step=6), rows=17, **options).target
    assert with_gaps.isnan().any(1).nonzero().flatten().tolist() == [5, 11]


def test_the_map_of_a_load_must_begin_inside_a_buffer():
    """These are the same windows with no wrap, so every row that is read is in bounds."""

    def early_windows(matrix):
        return windows(matrix) | {"address": matrix.data_ptr() - WINDOW * 2 * SIDE}

    with pytest.raises(Finding, match=r"(?s)\[tensor-map\].* a load's map begins at .* no buffer"):
        run(copy_rows(5, step=5, wrap=0), rows=15, map_layout=early_windows)


def test_the_swizzle_and_the_zero_fill():
    tensors = run(
        f"""
        @first mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;
        bar.sync 0;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;
        @first {LOAD} [tiles], [source, {{0, 0}}], [bar];
        WAIT [bar], 0;
        mad.lo.u32 %r0, thread, 4, tiles;
        ld.shared.u32 %r1, [%r0];
        st.global.u32 [own_out], %r1;
        """,
        threads=512,
        rows=11,
    )
    shared = tensors.out.view(torch.bfloat16).view(BOX_ROWS, 8, 8)
    for row, chunks in enumerate(tensors.source.view(-1, 8, 8)):
        assert torch.equal(shared[row, torch.arange(8) ^ row % 8], chunks)
    assert not shared[11:].any()


def test_a_staging_buffer():
    check_claims(
        f"""
        mad.lo.u32 %r0, thread, 16, tiles;
        st.shared.v4.u32 [%r0], {{1, 2, 3, 4}};        // needed: unwritten
        fence.proxy.async;                             // needed: proxy-fence
        bar.sync 0;                                    // needed: race
        @first {STORE} [target, {{0, 0}}], [tiles];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;               // needed: race
        bar.sync 0;                                    // needed: race
        st.shared.v4.u32 [%r0], {{5, 6, 7, 8}};
        """,
        threads=128,
    )


def test_a_slot_that_is_read_and_refilled():
    check_claims(f"""
        @first mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;
        bar.sync 0;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;  // 2048 -> 1024: deadlock
        @first {LOAD} [tiles], [source, {{0, 0}}], [bar];
        WAIT [bar], 0;
        ld.shared.u32 %r0, [tiles];
        fence.proxy.async;                               // needed: proxy-fence-after-read
        bar.sync 0;                                      // needed: race
        @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;
        @first {LOAD} [tiles], [source, {{0, 16}}], [bar];
        WAIT [bar], 1;                                   // needed: exit
    """)


def test_multicast():
    tensors = check_claims(
        f"""
        @first mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;                        // needed: mbarrier
        @!first exit;
        mbarrier.arrive.expect_tx.shared.b64 _, [bar], 2048;
        mov.b16 %h0, 3;                              // 3 -> 1: deadlock, 3 -> 7: out-of-bounds
        @rank0 {LOAD}.multicast::cluster [tiles], [source, {{0, 0}}], [bar], %h0;
        WAIT [bar], 0;
        mul.lo.u32 %r0, rank, 16;
        {STORE} [target, {{0, %r0}}], [tiles];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
        """,
        cluster=2,
    )
    assert torch.equal(tensors.target[:32], tensors.source[:16].repeat(2, 1))


@pytest.mark.parametrize(
    "change",
    [
        {"address": 4104},
        {"sizes": (64, 0)},
        {"stride_bytes": (136,)},
        {"stride_bytes": (2**40,)},
        {"box": (64, 257)},
        {"box": (128, 16)},
        {"swizzle_bytes": 16},
    ],
    ids=str,
)
def test_the_limits_of_a_tensor_map(change):
    good = {"address": 4096, "sizes": (64, 64), "stride_bytes": (128,), "box": (64, 16)}
    good |= {"element_bytes": 2, "swizzle_bytes": 128}
    assert len(encode_tensor_map(**good)) == 128
    with pytest.raises(Finding, match="tensor-map"):
        encode_tensor_map(**good | change)


@pytest.mark.parametrize(("rows", "start"), [(1, 384), (64, 0)])
def test_rows_of_bytes_through_a_stride_of_zero(rows, start):
    """A box that is smaller than its swizzle pattern may lie in any of the pattern's rows."""

    def repeated_row(matrix):
        return {
            "address": matrix.data_ptr(),
            "element_bytes": 1,
            "sizes": (2 * SIDE, 1000),
            "stride_bytes": (0,),
            "box": (2 * SIDE, rows),
        }

    tensors = check_claims(
        f"""
        @!first exit;
        mbarrier.init.shared.b64 [bar], 1;
        fence.mbarrier_init.release.cluster;
        mbarrier.arrive.expect_tx.shared.b64 _, [bar], {128 * rows};
        {LOAD} [tiles+{start}], [source, {{0, 900}}], [bar];  // +{start}] -> +64]: misaligned
        WAIT [bar], 0;
        ld.shared.u32 %r0, [tiles+432];
        st.global.u32 [out], %r0;
        """,
        map_layout=repeated_row,
    )
    assert tensors.out[0] == tensors.source.view(torch.int32)[0, 0]
