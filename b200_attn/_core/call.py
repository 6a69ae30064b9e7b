"""One call of attention: its arguments, and the facts about them that are read only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from b200_attn import _arguments, _pattern, _scope, _sol, _stats, _torch
from b200_attn._kernels import table
from b200_attn._pattern import Pattern
from b200_attn._tracing import known

TRACING_TYPES = ("FakeTensor", "FunctionalTensor")  # they stand for plain tensors in a tracer

_NOT_DENSE = "a tensor is nested or sparse"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Call:
    """Making one is cheap, and is all that a quick refusal needs. `normalise` does the rest."""

    # Why the arguments must reach SDPA untouched. If they must, the facts below stay unset.
    foreign_reason: str | None

    device: torch.device
    dtype: torch.dtype  # after autocast
    query_shape: torch.Size
    key_shape: torch.Size
    head_dim: int  # never a symbol

    # What few calls have. As defaults of the class they cost the others nothing.
    precision = _scope.EXACT  # a wish, which the plan may not grant
    if_faster = False  # whether it was meant for SDPA, and is ours only where that is a gain
    needs_gradient = False  # set by `rules.reason`
    pattern: Pattern | None = None
    sol: _sol.Setting | None = None  # with `if_faster` a wish, and the fallback is dense
    lower_right_bias: Tensor | None = None  # the attn_mask that became `pattern`, for SDPA

    # Set by `normalise`.
    value_shape: torch.Size
    leading: list[int]  # the output's sizes ahead of the last two
    is_canonical: bool  # whether the op takes the tensors as they stand

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        self.query = query
        self.key = key
        self.value = value
        self.mask = attn_mask
        self.dropout_p = dropout_p
        self.is_causal = is_causal
        self.scale = scale
        self.enable_gqa = enable_gqa
        self.is_traced = is_compiling()  # sizes may then be symbols

        if not (
            type(query) is type(key) is type(value) is Tensor
            and (attn_mask is None or type(attn_mask) is Tensor)
            and _torch.missing_reason is None
        ):
            self._resolve_causal_bias()
            self.foreign_reason = _torch.missing_reason or self._subclass_reason()
            if self.foreign_reason is not None:
                return
        if query.is_nested or key.is_nested:
            self.foreign_reason = _NOT_DENSE
        elif not self.is_traced and _torch.is_jit_tracing():
            self.foreign_reason = "torch.jit.trace is recording"
        else:
            self.foreign_reason = None
            self.device = query.device
            self.dtype = query.dtype
            self.query_shape = query.shape
            self.key_shape = key.shape
            if self.is_traced or _torch.is_any_autocast_enabled():
                self.dtype = _arguments.dtype_after_autocast(query)
            if len(self.query_shape) < 2 or len(self.key_shape) < 2:
                _arguments.check_shapes(self.query_shape, self.key_shape, value.shape, enable_gqa)
            self.head_dim = self.query_shape[-1]
            if self.is_traced:  # a graph is tied to the table's size, or else to none of them
                self.head_dim = next((size for size in table.HEAD_DIMS if size == self.head_dim), 0)

    def _resolve_causal_bias(self) -> None:
        bias: Any = self.mask
        if not _arguments.is_causal_bias(bias):
            return
        if self.is_causal:
            raise _arguments.InvalidArgument(
                "attn_mask is a causal bias, so is_causal must be False"
            )
        if bias.seq_len_q == bias.seq_len_kv or bias.variant == type(bias.variant).UPPER_LEFT:
            self.mask, self.is_causal = None, True
        elif _has_length(self.query, bias.seq_len_q) and _has_length(self.key, bias.seq_len_kv):
            self.mask, self.is_causal = None, True
            self.pattern, self.lower_right_bias = Pattern(lower_right=True), bias

    def add_block_mask(self, block_mask: Tensor, block_size: _pattern.BlockSize) -> None:
        if not isinstance(block_mask, Tensor):
            raise TypeError(
                f"block_mask must be a tensor, not {type(block_mask).__name__}; "
                "b200_attn.masks makes one from other formats"
            )
        rows, keys = _pattern.block_sizes(block_size)
        self.pattern = Pattern(self.lower_right_bias is not None, block_mask, rows, keys)
        if self.foreign_reason is None and type(block_mask) is not Tensor:
            self.foreign_reason = self._subclass_reason()

    @classmethod
    def packed(
        cls,
        tensors: Sequence[Tensor],
        offsets: Sequence[Tensor],
        is_causal: bool,
        scale: float | None,
    ) -> "Call":
        """Of [total, H, D] tensors, which become one sample. The offsets are of query and key."""
        _pattern.check_packed(*tensors, *offsets)
        query, key, value = (each.unsqueeze(0).transpose(1, 2) for each in tensors)
        call = cls(query, key, value, None, 0, is_causal, scale, enable_gqa=True)
        call.pattern = Pattern(lower_right=True, cu_seq_q=offsets[0], cu_seq_k=offsets[1])
        if call.foreign_reason is None and not type(offsets[0]) is type(offsets[1]) is Tensor:
            call.foreign_reason = call._subclass_reason()
        return call

    def _tensors(self) -> dict[str, Tensor]:
        pattern = self.pattern or _pattern.PLAIN
        optional = {
            "attn_mask": self.mask,
            "block_mask": pattern.block_mask,
            "cu_seq_q": pattern.cu_seq_q,
            "cu_seq_k": pattern.cu_seq_k,
        }
        given = {name: tensor for name, tensor in optional.items() if tensor is not None}
        return {"query": self.query, "key": self.key, "value": self.value, **given}

    def _subclass_reason(self) -> str | None:
        for name, tensor in self._tensors().items():
            if type(tensor) not in _PLAIN_TYPES:
                kind = type(tensor).__name__
                if _arguments.is_causal_bias(tensor):
                    return "attn_mask is causal_lower_right for other lengths than the inputs have"
                if not (kind in TRACING_TYPES and self.is_traced):
                    return f"{name} is a tensor subclass ({kind})"
        return None

    def non_tensor(self) -> str | None:
        """A complaint about the first argument that should be a tensor and is not."""
        for name, tensor in self._tensors().items():
            if not isinstance(tensor, Tensor):
                return f"{name} must be a tensor, not {type(tensor).__name__}"
        return None

    def normalise(self) -> None:
        """Applies autocast, and raises if the tensors do not suit each other.

        It may instead find a `foreign_reason`, of those that take too long to look for at first.
        """
        query, key, value, mask = self.query, self.key, self.value, self.mask
        if (
            value.is_nested
            or not query.layout is key.layout is value.layout is torch.strided
            or (mask is not None and (mask.is_nested or mask.layout != torch.strided))
        ):
            self.foreign_reason = _NOT_DENSE
            return
        if not self._types_agree():
            tensors = _arguments.autocast(query, key, value, mask)
            _arguments.check_types(*tensors)
            self.query, self.key, self.value, self.mask = tensors

        q_shape, k_shape = self.query_shape, self.key_shape
        self.value_shape = v_shape = value.shape
        self.is_canonical = self._fits_the_op()
        holds = known if self.is_traced else bool
        if self.is_canonical:
            self.leading = [q_shape[0], q_shape[1]]
        else:
            shapes = q_shape, k_shape, v_shape
            _arguments.check_shapes(*shapes, self.enable_gqa, holds)
            self.leading = _arguments.leading_shape(*shapes, self.enable_gqa, holds)
        if mask is not None:
            scores = [*self.leading, q_shape[-2], k_shape[-2]]
            _arguments.check_mask_shape(mask.shape, scores, holds)
        if (pattern := self.pattern) is not None and pattern.block_mask is not None:
            scores = [*self.leading, q_shape[-2], k_shape[-2]]
            sizes = pattern.block_rows, pattern.block_keys
            _pattern.check_block_mask(pattern.block_mask, *sizes, scores, self.device)

    def _types_agree(self) -> bool:
        """Whether there is plainly nothing to cast, and nothing wrong with a dtype or a device."""
        dtype, device, mask = self.dtype, self.device, self.mask
        return (
            self.query.dtype is self.key.dtype is self.value.dtype is dtype
            and self.key.device == self.value.device == device
            and (mask is None or (mask.dtype in (torch.bool, dtype) and mask.device == device))
        )

    def _fits_the_op(self) -> bool:
        """Whether the shapes are valid, and need no broadcasting."""
        query, key, value = self.query_shape, self.key_shape, self.value_shape
        if not len(query) == len(key) == len(value) == 4:
            return False
        if self.is_traced:
            are_alike = all(known(key[dim] == value[dim]) for dim in range(4))
            are_alike = are_alike and known(query[0] == key[0])
        else:
            are_alike = key == value and query[0] == key[0]
        return (
            are_alike
            and query[3] == key[3]
            and (query[1] == key[1] or (self.enable_gqa and key[1] != 0 and query[1] % key[1] == 0))
        )

    def signature(self) -> _stats.Signature:
        masked, words, count = self.mask is not None, "", 1
        if (pattern := self.pattern) is not None:
            words = _pattern.in_words(pattern)
            count = 1 if pattern.cu_seq_q is None else pattern.cu_seq_q.size(0) - 1
        elif self.sol is not None:
            words = _sol.in_words(self.sol)
        return self.query_shape, self.key_shape, self.dtype, self.is_causal, masked, words, count

    def needs(self) -> table.Needs:
        block_rows = 0 if self.pattern is None else _pattern.rows_of_blocks(self.pattern)
        if self.sol is not None:
            block_rows = _sol.BLOCK
        return self.dtype, self.head_dim, self.mask is not None, block_rows


def _has_length(tensor: object, length: int) -> bool:
    return (
        isinstance(tensor, Tensor)
        and not tensor.is_nested
        and tensor.dim() >= 2
        and tensor.size(-2) == length
    )
