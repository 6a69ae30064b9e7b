"""Makes the `block_mask` of `b200_attn.attention`: from other formats, or for sliding tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from b200_attn._arguments import InvalidArgument, require_values
from b200_attn._pattern import count_blocks

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

__all__ = ["SlidingTiles", "from_flex", "from_indices", "sliding_tiles"]

_SCORES_PER_CHUNK = 2**24
_NO_LENGTHS = "flex_mask does not say how many keys there are. Build it with the real seq_lengths."


def from_indices(
    indices: Tensor,
    counts: Tensor,
    key_blocks: int,
    *,
    full_indices: Tensor | None = None,
    full_counts: Tensor | None = None,
) -> Tensor:
    """The mask [..., query blocks, key_blocks] that keeps the listed blocks. No host sync.

    Each row of `indices`, [..., query blocks, any width], lists blocks of keys, and `counts`,
    [..., query blocks], says how many of them count. The others are ignored, and so is a negative
    index. One past the last block is an error, which on a GPU is a failed device-side assertion.

    FlashAttention-4 has a second pair of lists. The blocks of both are kept whole.
    """
    if not isinstance(key_blocks, (int, Integral, torch.SymInt)):
        raise TypeError(f"key_blocks must be an int, not {type(key_blocks).__name__}")
    if key_blocks < 0:
        raise InvalidArgument(f"key_blocks must not be negative, but is {key_blocks}")
    kept = _listed("", indices, counts, key_blocks)
    if full_indices is None and full_counts is None:
        return kept
    if full_indices is None or full_counts is None:
        raise InvalidArgument("full_indices and full_counts must be given together")
    kept_whole = _listed("full_", full_indices, full_counts, key_blocks)
    sizes = zip(full_counts.shape[::-1], counts.shape[::-1], strict=False)
    if any(full != other and full != 1 and other != 1 for full, other in sizes):
        raise InvalidArgument(
            f"full_counts {list(full_counts.shape)} must broadcast with counts {list(counts.shape)}"
        )
    return kept | kept_whole


def _listed(prefix: str, indices: Tensor, counts: Tensor, key_blocks: int) -> Tensor:
    for name, tensor in ((f"{prefix}indices", indices), (f"{prefix}counts", counts)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in (torch.int32, torch.int64):
            raise InvalidArgument(f"{name} must be int32 or int64, not {tensor.dtype}")
        if tensor.device != indices.device:
            raise InvalidArgument(
                f"{name} is on device {tensor.device}, but {prefix}indices is on {indices.device}"
            )
    if indices.dim() < 2 or counts.shape != indices.shape[:-1]:
        raise InvalidArgument(
            f"{prefix}indices {list(indices.shape)} must be [..., query blocks, width], and "
            f"{prefix}counts {list(counts.shape)} the same without the last dimension"
        )
    is_counted = _is_counted(indices, counts)
    is_past_the_end = is_counted & (indices >= key_blocks)
    require_values(~is_past_the_end.any(), f"{prefix}indices has a block past the last of the keys")
    # What is ignored goes to a spare column.
    columns = indices.where(is_counted & (indices >= 0) & ~is_past_the_end, key_blocks)
    kept = indices.new_zeros(*counts.shape, key_blocks + 1, dtype=torch.bool)
    return kept.scatter_(-1, columns.long(), True)[..., :key_blocks]


def _is_counted(indices: Tensor, counts: Tensor) -> Tensor:
    return torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)


def from_flex(flex_mask: "BlockMask") -> Tensor:
    """The mask that means the same as FlexAttention's. Its `block_size` is `flex_mask.BLOCK_SIZE`.

    Raises if `mask_mod` keeps only a part of some block, or if the mask does not say all that it
    means. Finding that out waits for the GPU.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it loads the compiler

    if not isinstance(flex_mask, BlockMask):
        raise TypeError(f"flex_mask must be a BlockMask, not {type(flex_mask).__name__}")
    query_blocks, key_blocks = map(count_blocks, flex_mask.seq_lengths, flex_mask.BLOCK_SIZE)

    # Given no lengths, FlexAttention takes the width of the lists for the number of key blocks. A
    # result of one column would then broadcast over all the keys.
    if key_blocks == flex_mask.kv_indices.size(-1) == 1 and flex_mask.q_indices is None:
        raise InvalidArgument(_NO_LENGTHS)

    def as_4d_mask(indices: Tensor, counts: Tensor) -> Tensor:
        if ((indices >= key_blocks) & _is_counted(indices, counts)).any():
            raise InvalidArgument(_NO_LENGTHS)
        mask = from_indices(indices, counts, key_blocks)[..., :query_blocks, :]
        return mask[(None,) * (4 - mask.dim())]

    kept = as_4d_mask(flex_mask.kv_indices, flex_mask.kv_num_blocks)
    _check_broadcasting(flex_mask, kept)
    partial_blocks = kept.nonzero()
    block_scores = math.prod(map(min, flex_mask.seq_lengths, flex_mask.BLOCK_SIZE))
    chunk = max(1, _SCORES_PER_CHUNK // max(1, block_scores))
    for start in range(0, len(partial_blocks), chunk):
        blocks = partial_blocks[start : start + chunk]
        scores_kept = _evaluate_mask_mod(flex_mask, blocks)
        is_whole = scores_kept.all(dim=1)
        if len(cut := blocks[scores_kept.any(dim=1) & ~is_whole]):
            raise InvalidArgument(
                f"flex_mask keeps only a part of block {cut[0].tolist()}, and a block_mask keeps "
                "whole blocks. Give what mask_mod does inside a block as is_causal or attn_mask."
            )
        kept[blocks.unbind(dim=1)] = is_whole
    if flex_mask.full_kv_indices is None or flex_mask.full_kv_num_blocks is None:
        return kept
    return kept | as_4d_mask(flex_mask.full_kv_indices, flex_mask.full_kv_num_blocks)


def _check_broadcasting(flex_mask: "BlockMask", kept: Tensor) -> None:
    """A size of 1 may stand for any batch, or any heads. `mask_mod` must not tell them apart."""
    indices = list(torch.zeros(4, dtype=torch.int64, device=kept.device))
    for dim, (what, size) in enumerate((("batch", "B"), ("head", "H"))):
        if kept.size(dim) == 1:
            indices[dim] = _unreadable(
                indices[dim],
                f"flex_mask has blocks for {size}=1 or {size}=None, but its mask_mod reads the "
                f"{what} index. Build it with the real {size}, or if that is 1, do not read it.",
            )
    flex_mask.mask_mod(*indices)


def _unreadable(tensor: Tensor, complaint: str) -> Tensor:
    """It lends its dtype, device and shape, and raises if its value is used."""

    class Unreadable(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = getattr(func, "__name__", "")
            if not (name == "__get__" or name.startswith("new_") or name.endswith("_like")):
                raise InvalidArgument(complaint)
            return func(*(tensor if type(each) is cls else each for each in args), **(kwargs or {}))

    return tensor.as_subclass(Unreadable)


def _evaluate_mask_mod(flex_mask: "BlockMask", blocks: Tensor) -> Tensor:
    """[blocks, scores], for rows of (batch, head, query block, key block)."""
    from torch.nn.attention.flex_attention import create_mask

    (q_len, kv_len), (rows, keys) = flex_mask.seq_lengths, flex_mask.BLOCK_SIZE
    batch, head, query_block, key_block = blocks.unbind(dim=1)

    def is_kept(block: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
        # Past the end of the sequence, its last row or key is repeated.
        q_index = (query_block[block] * rows + row).clamp(max=q_len - 1)
        kv_index = (key_block[block] * keys + key).clamp(max=kv_len - 1)
        return flex_mask.mask_mod(batch[block], head[block], q_index, kv_index)

    sizes = len(blocks), 1, min(rows, q_len), min(keys, kv_len)
    return create_mask(is_kept, *sizes, device=blocks.device).flatten(1)


@dataclass(frozen=True, eq=False)
class SlidingTiles:
    """A sliding window over tiles of a video, and the order of tokens in which a tile is a block.

    query, key, value = (x[:, :, tiles.order] for x in (query, key, value))
    out = b200_attn.attention(
        query, key, value, tiles.attn_mask, block_mask=tiles.block_mask, block_size=tiles.block_size
    )[:, :, tiles.inverse]
    """

    block_mask: Tensor  # [tiles, tiles]
    block_size: int
    order: Tensor  # the token at each position. Padding repeats a token, and so is finite.
    inverse: Tensor  # the position of each token
    attn_mask: Tensor | None  # [1, positions], false for padding. None if there is no padding.


def sliding_tiles(
    latent: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int],
    *,
    device: torch.device | str | None = None,
) -> SlidingTiles:
    """Sliding Tile Attention's mask. It changes the video, and we have not judged by how much.

    All three are (frames, height, width): `latent` and `tile` in tokens, and `window` in tiles.
    Each tile sees the window around it, which is moved inwards at a border so as to keep its size.
    An even window reaches one tile further back than forward.

    Tiles that the latent's end cuts short are padded. So are all, to a multiple of 128 tokens,
    unless a tile has a multiple of 64. Padding takes time, so prefer such a tile, and one that
    divides the latent.
    """
    for name, sizes in (("latent", latent), ("tile", tile), ("window", window)):
        is_triple = isinstance(sizes, Sequence) and len(sizes) == 3
        if not is_triple or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise InvalidArgument(f"{name} must be three positive ints, not {sizes}")
    grid = list(map(count_blocks, latent, tile))
    block_size = math.prod(tile)
    if block_size % 64 != 0:
        block_size = 128 * count_blocks(block_size, 128)

    frames, rows, columns = (
        _window_along(*sizes, device) for sizes in zip(grid, window, strict=True)
    )
    block_mask = torch.kron(frames, torch.kron(rows, columns))

    # A tile's tokens keep their order. Its padding comes last, where whole tiles of it are skipped.
    frame, row, column = (
        torch.arange(length, device=device) // size
        for length, size in zip(latent, tile, strict=True)
    )
    tile_of_token = ((frame[:, None, None] * grid[1] + row[:, None]) * grid[2] + column).flatten()
    tiles, tokens = tile_of_token.sort(stable=True)
    rank_in_tile = torch.arange(len(tokens), device=device) - torch.searchsorted(tiles, tiles)
    positions = tiles * block_size + rank_in_tile

    length = math.prod(grid) * block_size
    order = tokens.new_zeros(length).scatter_(0, positions, tokens)
    inverse = torch.empty_like(tokens).scatter_(0, tokens, positions)
    is_token = tokens.new_zeros(length, dtype=torch.bool).scatter_(0, positions, True)
    attn_mask = is_token.unsqueeze(0) if length > len(tokens) else None
    return SlidingTiles(block_mask, block_size, order, inverse, attn_mask)


def _window_along(tiles: int, window: int, device: torch.device | str | None) -> Tensor:
    """[tiles, tiles]: which tiles each sees, along one axis."""
    index = torch.arange(tiles, device=device)
    first = (index - window // 2).clamp(0, max(tiles - window, 0)).unsqueeze(1)
    return (first <= index) & (index < first + window)
