"""`b200_attn.masks`, against brute force."""

import math
from itertools import product

import pytest
import torch
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    noop_mask,
)

import b200_attn
from b200_attn import InvalidArgument, masks
from tests.support.oracle import Inputs, check
from tests.support.sparse import sliding_window
from tests.support.tensors import qkv


def listed(indices, counts, key_blocks):
    kept = torch.zeros(*counts.shape, key_blocks, dtype=torch.bool)
    for row in product(*map(range, counts.shape)):
        for index in indices[row][: max(counts[row], 0)].tolist():
            if index >= 0:
                kept[row][index] = True
    return kept


def draw_lists(*shape, dtype=torch.int32):
    """For 7 blocks. With repeats, negative indices, counts out of range, and uncounted garbage."""
    counts = torch.randint(-1, shape[-1] + 2, shape[:-1], dtype=dtype)
    is_counted = torch.arange(shape[-1]) < counts[..., None]
    return torch.randint(-2, 7, shape, dtype=dtype).where(is_counted, 99), counts


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (6, 11), (3, 0)], ids=str)
def test_from_indices(shape, dtype):
    lists = draw_lists(*shape, dtype=dtype)
    assert torch.equal(masks.from_indices(*lists, 7), listed(*lists, 7))


def test_from_indices_joins_the_lists_of_full_blocks():
    partial, (indices, counts) = draw_lists(2, 5, 3), draw_lists(2, 5, 2)
    mask = masks.from_indices(*partial, 7, full_indices=indices, full_counts=counts)
    assert torch.equal(mask, listed(*partial, 7) | listed(indices, counts, 7))


def test_from_indices_compiles_and_reads_no_value():
    torch.compiler.reset()
    compiled = torch.compile(masks.from_indices, fullgraph=True, dynamic=True, backend="aot_eager")
    lists = draw_lists(2, 5, 3)
    assert torch.equal(compiled(*lists, 7), listed(*lists, 7))
    assert masks.from_indices(*(each.to("meta") for each in lists), 7).shape == (2, 5, 7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.zeros(5, 3)}, "indices must be int32 or int64, not torch.float32"),
        (
            {"counts": torch.zeros(4).int()},
            r"must be \[..., query blocks, width\], and counts \[4\]",
        ),
        ({"counts": torch.zeros(5, device="meta").int()}, "counts is on device meta"),
        ({"key_blocks": -1}, "key_blocks must not be negative"),
        ({"full_counts": torch.zeros(5).int()}, "must be given together"),
        (
            {"full_indices": torch.zeros(4, 3).int(), "full_counts": torch.zeros(4).int()},
            r"full_counts \[4\] must broadcast with counts \[5\]",
        ),
    ],
)
def test_from_indices_names_what_is_wrong(change, message):
    indices, counts = draw_lists(5, 3)
    with pytest.raises(InvalidArgument, match=message):
        masks.from_indices(**{"indices": indices, "counts": counts, "key_blocks": 7, **change})


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["indices", "full_indices"])
def test_a_counted_index_past_the_last_block_is_an_error(name, is_compiled):
    torch.compiler.reset()
    convert = masks.from_indices
    if is_compiled:
        convert = torch.compile(convert, fullgraph=True, backend="aot_eager")
    good, counts = torch.tensor([[6, 7]]), torch.tensor([1])
    lists = {"indices": good, "counts": counts, "full_indices": good, "full_counts": counts}
    assert convert(**lists, key_blocks=7).sum() == 1
    with pytest.raises(RuntimeError, match=f"^{name} has a block past the last"):
        convert(**lists | {name: good + 1}, key_blocks=7)


def in_whole_blocks(rows, keys):
    return lambda batch, head, row, key: (row // rows + key // keys + batch) % (head + 2) == 0


@pytest.mark.parametrize(
    ("q_len", "kv_len", "size"),
    [(256, 384, (128, 128)), (300, 333, (64, 128)), (50, 200, (128, 64))],
)
def test_from_flex_means_what_the_mask_mod_does(simulated_gpu, q_len, kv_len, size):
    """FlexAttention calls the blocks at a ragged end partial, although they lose no score."""
    mask_mod, sizes = in_whole_blocks(*size), (2, 3, q_len, kv_len)
    flex_mask = create_block_mask(mask_mod, *sizes, device="cpu", BLOCK_SIZE=size)
    blocks = {"block_mask": masks.from_flex(flex_mask), "block_size": flex_mask.BLOCK_SIZE}
    inputs = Inputs(*qkv(*sizes), create_mask(mask_mod, *sizes, device="cpu"))
    check(inputs, b200_attn.attention(inputs.query, inputs.key, inputs.value, **blocks))


def test_from_flex_applies_the_mask_mod_to_listed_blocks_but_not_to_full_ones():
    def lists(*rows):
        indices = torch.tensor([[[[*row, 0, 0, 0][:3] for row in rows]]], dtype=torch.int32)
        return torch.tensor([[list(map(len, rows))]], dtype=torch.int32), indices

    def not_the_middle(batch, head, row, key):
        return key // 128 != 1

    flex_mask = BlockMask.from_kv_blocks(
        *lists([0, 1], [2]), *lists([], [1]), mask_mod=not_the_middle
    )
    assert masks.from_flex(flex_mask).tolist() == [[[[True, False, False], [False, True, True]]]]


@pytest.mark.parametrize(
    ("mask_mod", "block"),
    [
        (lambda batch, head, row, key: row >= key, r"\[0, 0, 0, 0\]"),
        (lambda batch, head, row, key: (head == 0) | (row < 299) | (key < 332), r"\[0, 1, 2, 2\]"),
    ],
    ids=["causal", "the_last_score"],
)
def test_from_flex_refuses_a_block_that_is_cut(monkeypatch, mask_mod, block):
    monkeypatch.setattr(masks, "_SCORES_PER_CHUNK", 2 * 128 * 128)
    flex_mask = create_block_mask(mask_mod, 1, 2, 300, 333, device="cpu")
    with pytest.raises(InvalidArgument, match=f"only a part of block {block}"):
        masks.from_flex(flex_mask)


@pytest.mark.parametrize(
    "rows", [[[0], [1], [2]], [[0], [0], [0]], [[0, 1], [1, 2], [2, 0]]], ids=str
)
def test_from_flex_does_not_guess_the_number_of_keys(rows):
    indices = torch.tensor([[rows]], dtype=torch.int32)
    lists = torch.full((1, 1, 3), indices.size(-1), dtype=torch.int32), indices
    with pytest.raises(InvalidArgument, match="seq_lengths"):
        masks.from_flex(BlockMask.from_kv_blocks(*lists, compute_q_blocks=False))
    told = BlockMask.from_kv_blocks(*lists, compute_q_blocks=False, seq_lengths=(384, 384))
    assert torch.equal(masks.from_flex(told), listed(indices, lists[0], 3))


_TABLE = torch.tensor([0, 1])


@pytest.mark.parametrize(
    "reads",
    [lambda index: index, lambda index: _TABLE[index], lambda index: (index == 0).long()],
    ids=["arithmetic", "a table", "a comparison"],
)
@pytest.mark.parametrize(("dim", "size"), [(0, "B"), (1, "H")])
def test_from_flex_does_not_guess_the_batch_or_the_heads(dim, size, reads):
    def mask_mod(batch, head, row, key):
        return key // 128 == reads((batch, head)[dim])

    def convert(count, function):
        sizes = {"B": None, "H": None, size: count}
        return masks.from_flex(
            create_block_mask(function, **sizes, Q_LEN=256, KV_LEN=256, device="cpu")
        )

    with pytest.raises(InvalidArgument, match=f"{size}=None"):
        convert(None, mask_mod)
    assert convert(2, and_masks(mask_mod, noop_mask)).sum() == 4
    assert convert(None, and_masks(noop_mask)).all()


def test_other_types_are_type_errors():
    with pytest.raises(TypeError, match="must be a BlockMask, not Tensor"):
        masks.from_flex(torch.ones(2, 2, dtype=torch.bool))
    with pytest.raises(TypeError, match="indices must be a tensor, not list"):
        masks.from_indices([[0]], torch.ones(1).int(), 1)
    with pytest.raises(TypeError, match="key_blocks must be an int, not float"):
        masks.from_indices(*draw_lists(5, 3), 896 / 128)


@pytest.mark.parametrize(
    ("latent", "tile", "window", "block_size", "is_padded"),
    [
        ((4, 16, 12), (4, 4, 4), (1, 3, 2), 64, False),
        ((8, 8, 16), (2, 8, 8), (3, 5, 1), 128, False),
        ((5, 9, 11), (2, 4, 8), (2, 1, 1), 64, True),
        ((4, 10, 9), (1, 5, 3), (3, 1, 2), 128, True),
        ((1, 1, 1), (3, 7, 7), (3, 3, 3), 256, True),
    ],
)
def test_sliding_tiles(simulated_gpu, latent, tile, window, block_size, is_padded):
    tiles, length = masks.sliding_tiles(latent, tile, window), math.prod(latent)
    assert (tiles.block_size, tiles.attn_mask is not None) == (block_size, is_padded)
    assert torch.equal(tiles.order[tiles.inverse], torch.arange(length))
    inputs = Inputs(*qkv(1, 1, length), sliding_window(latent, tile, window))
    tiled = (each[:, :, tiles.order] for each in (inputs.query, inputs.key, inputs.value))
    blocks = {"block_mask": tiles.block_mask, "block_size": tiles.block_size}
    with b200_attn.strict():
        check(inputs, b200_attn.attention(*tiled, tiles.attn_mask, **blocks)[:, :, tiles.inverse])


def test_a_window_keeps_its_size_at_a_border_and_tokens_keep_their_order_in_a_tile():
    tiles = masks.sliding_tiles((1, 2, 160), (1, 2, 32), (1, 1, 3))
    rows = ["".join(str(int(kept)) for kept in row) for row in tiles.block_mask]
    assert rows == ["11100", "11100", "01110", "00111", "00111"]
    assert tiles.order[64:128].tolist() == [*range(32, 64), *range(192, 224)]


@pytest.mark.parametrize("wrong", [(4, 4), (4, 0, 4), (4, 4, 4.0), 4], ids=str)
@pytest.mark.parametrize("name", ["latent", "tile", "window"])
def test_sliding_tiles_names_a_wrong_size(name, wrong):
    sizes = {"latent": (4, 4, 4), "tile": (4, 4, 4), "window": (1, 1, 1), name: wrong}
    with pytest.raises(InvalidArgument, match=f"{name} must be three positive ints"):
        masks.sliding_tiles(**sizes)
