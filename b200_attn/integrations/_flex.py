"""A call with FlexAttention's `BlockMask`, which the kernels serve if it keeps whole blocks."""

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from b200_attn import InvalidArgument, _pattern, _scope, masks
from b200_attn._core import fallback, router, rules
from b200_attn._core.call import Call


def attend(call: Call, flex_mask: BlockMask, with_lse: bool) -> fallback.Results | None:
    """None for a call that is for FlexAttention, which has then been counted."""
    if (reason := _add_blocks(call, flex_mask) or rules.reason(call)) is None:
        call.precision = rules.precision(_scope.in_force())
        return router.attend(call, with_lse)
    fallback.record(call, reason, warn=False)
    return None


def _add_blocks(call: Call, flex_mask: BlockMask) -> str | None:
    """Gives the call its `block_mask`, or says why it cannot have one."""
    rows, keys = flex_mask.BLOCK_SIZE
    q_len, kv_len = flex_mask.seq_lengths
    if rows % _pattern.BLOCK_UNIT or keys % _pattern.BLOCK_UNIT:
        return f"the BlockMask's blocks are no multiple of {_pattern.BLOCK_UNIT} tokens"
    if q_len != call.query.size(2) or kv_len != call.key.size(2):
        return "the BlockMask is for other lengths"
    if flex_mask.mask_mod is noop_mask:
        block_mask = _every_listed_block(flex_mask)
    elif call.is_traced:
        return "a graph cannot tell whether a mask_mod keeps whole blocks"
    else:
        try:
            block_mask = masks.from_flex(flex_mask)
        except InvalidArgument:
            return "the BlockMask may keep parts of blocks"
    call.add_block_mask(block_mask, (rows, keys))
    return None


def _every_listed_block(flex_mask: BlockMask) -> Tensor:
    """Unlike `from_flex`, it never waits for the GPU."""
    rows, columns = map(_pattern.count_blocks, flex_mask.seq_lengths, flex_mask.BLOCK_SIZE)
    return masks.from_indices(
        flex_mask.kv_indices,
        flex_mask.kv_num_blocks,
        columns,
        full_indices=flex_mask.full_kv_indices,
        full_counts=flex_mask.full_kv_num_blocks,
    )[..., :rows, :]
