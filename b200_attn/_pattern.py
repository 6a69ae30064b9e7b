"""The ways to restrict a call's keys that SDPA has no argument for, and their rules."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from b200_attn._arguments import InvalidArgument
from b200_attn._tracing import always, known

BlockSize = int | tuple[int, int]  # a pair is rows, then keys

BLOCK_UNIT = 64
_MAX_BLOCK_SIZE = 2**30


class Pattern(NamedTuple):
    """The op's arguments after SDPA's, in its order. An ordinary call has no `Pattern`."""

    lower_right: bool = False  # where the diagonal lies, if the call is causal
    block_mask: Tensor | None = None
    block_rows: int = 128
    block_keys: int = 128
    # With these, sequences are packed along the rows of [1, H, total, D] tensors.
    cu_seq_q: Tensor | None = None
    cu_seq_k: Tensor | None = None


PLAIN = Pattern()


def in_words(pattern: Pattern) -> str:
    """What `stats` adds to a call's shape."""
    if pattern.cu_seq_q is not None:
        return " packed"
    words = " lower-right" if pattern.lower_right else ""
    if pattern.block_mask is not None:
        words += f" in blocks of {pattern.block_rows}x{pattern.block_keys}"
    return words


def rows_of_blocks(pattern: Pattern) -> int:
    """Of a block with 128 keys that would get the same kernel, or 0 if there is no block mask."""
    if pattern.block_mask is None:
        return 0
    return pattern.block_rows if pattern.block_keys % 128 == 0 else BLOCK_UNIT


def block_sizes(block_size: BlockSize) -> tuple[int, int]:
    """A block's rows and keys. A graph is tied to them."""
    sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) == 2 and all(isinstance(size, (int, Integral)) for size in sizes):
        rows, keys = operator.index(sizes[0]), operator.index(sizes[1])
        if all(0 < size <= _MAX_BLOCK_SIZE and size % BLOCK_UNIT == 0 for size in (rows, keys)):
            return rows, keys
    raise InvalidArgument(
        f"block_size must be a multiple of 64 from 64 to 2^30, or a pair of them, not {block_size}"
    )


def count_blocks(length: int, size: int) -> int:
    return (length + size - 1) // size


def check_block_mask(
    block_mask: Tensor, rows: int, keys: int, scores: Sequence[int], device: torch.device
) -> None:
    """Raises unless the mask suits scores of this shape. Symbolic sizes wait until the op runs."""
    expected = [*scores[:-2], count_blocks(scores[-2], rows), count_blocks(scores[-1], keys)]
    if block_mask.is_nested or block_mask.layout != torch.strided:
        raise InvalidArgument(f"block_mask must be a dense tensor, and broadcast to {expected}")
    shape = block_mask.shape
    fits = block_mask.dtype == torch.bool and len(shape) <= len(expected)
    for dim in range(-len(shape), 0):
        fits = fits and not (always(shape[dim] != 1) and always(shape[dim] != expected[dim]))
    if not fits:
        raise InvalidArgument(
            f"block_mask is {block_mask.dtype} {list(shape)}, but must be bool and broadcast to "
            f"{expected}, for {scores[-2]} queries and {scores[-1]} keys in blocks of "
            f"{rows} x {keys}"
        )
    if block_mask.device != device:
        raise InvalidArgument(
            f"block_mask is on device {block_mask.device}, but query is on {device}"
        )


def check_packed(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor
) -> None:
    """Raises unless these are tensors of the shapes that `attention_varlen` takes."""
    inputs = ("query", query), ("key", key), ("value", value)
    offsets = ("cu_seq_q", cu_seq_q), ("cu_seq_k", cu_seq_k)
    for name, tensor in (*inputs, *offsets):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise InvalidArgument(f"{name} must be a dense tensor")

    for name, tensor in inputs:
        if tensor.dim() != 3:
            raise InvalidArgument(f"{name} {list(tensor.shape)} must be [total, heads, head size]")
        heads = tensor.size(1)
        if heads != query.size(1) and (heads == 0 or query.size(1) % heads != 0):
            raise InvalidArgument(
                f"the heads of {name} {list(tensor.shape)} must divide those of query "
                f"{list(query.shape)}"
            )
    if key.size(2) != query.size(2):
        raise InvalidArgument(
            f"key {list(key.shape)} must have the head size of query {list(query.shape)}"
        )
    if known(value.size(0) != key.size(0)):
        raise InvalidArgument(
            f"value {list(value.shape)} must have the length of key {list(key.shape)}"
        )
    check_offsets(cu_seq_q, cu_seq_k, query.device)


def check_offsets(cu_seq_q: Tensor, cu_seq_k: Tensor, device: torch.device) -> None:
    for name, tensor in (("cu_seq_q", cu_seq_q), ("cu_seq_k", cu_seq_k)):
        if tensor.dtype != torch.int32 or tensor.dim() != 1 or always(tensor.size(0) == 0):
            raise InvalidArgument(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be int32 [sequences + 1]"
            )
        if tensor.device != device:
            raise InvalidArgument(f"{name} is on device {tensor.device}, but query is on {device}")
    if always(cu_seq_k.size(0) != cu_seq_q.size(0)):
        raise InvalidArgument(
            f"cu_seq_k {list(cu_seq_k.shape)} must have the shape of cu_seq_q "
            f"{list(cu_seq_q.shape)}"
        )
