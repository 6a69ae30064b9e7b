"""One call of attention: its arguments, and the facts about them that are read only once."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from b200_attn import _arguments, _pattern, _precision, _stats, _torch
from b200_attn._kernels import table
from b200_attn._pattern import Pattern
from b200_attn._tracing import always, known

_NOT_DENSE = "a tensor is nested or sparse"
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = ("FakeTensor", "FunctionalTensor")  # stand for plain tensors under torch.export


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
    precision = _precision.EXACT  # a wish, which the plan may not grant
    pattern: Pattern | None = None
    lower_right_bias: Tensor | None = None  # the attn_mask that became `pattern`, for SDPA

    # Set by `normalise`.
    was_cast = False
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
        self.came_masked = attn_mask is not None  # a causal bias may turn into `is_causal` below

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

    def add_offsets(self, cu_seq_q: Tensor, cu_seq_k: Tensor) -> None:
        self.pattern = Pattern(lower_right=True, cu_seq_q=cu_seq_q, cu_seq_k=cu_seq_k)
        if self.foreign_reason is None and not type(cu_seq_q) is type(cu_seq_k) is Tensor:
            self.foreign_reason = self._subclass_reason()

    def _tensors(self) -> dict[str, Tensor]:
        pattern = self.pattern or Pattern()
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
                if not (kind in _TRACING_TYPES and self.is_traced):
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
            self.was_cast = any(
                new is not old for new, old in zip(tensors, (query, key, value, mask), strict=True)
            )

        q_shape, k_shape = self.query_shape, self.key_shape
        self.value_shape = v_shape = value.shape
        self.is_canonical = self._fits_the_op()
        if self.is_canonical:
            self.leading = [q_shape[0], q_shape[1]]
        else:
            _arguments.check_shapes(q_shape, k_shape, v_shape, self.enable_gqa)
            self.leading = _arguments.leading_shape(q_shape, k_shape, v_shape, self.enable_gqa)
        if mask is not None:
            scores = [*self.leading, q_shape[-2], k_shape[-2]]
            _arguments.check_mask_shape(mask.shape, scores, self.is_traced)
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
        masked = self.mask is not None
        words = "" if self.pattern is None else _pattern.in_words(self.pattern)
        return self.query_shape, self.key_shape, self.dtype, self.is_causal, masked, words

    def needs(self) -> table.Needs:
        block_rows = 0 if self.pattern is None else _pattern.rows_of_blocks(self.pattern)
        return self.dtype, self.head_dim, self.mask is not None, block_rows

    def kv_heads(self) -> tuple[int, int]:
        """Those of key and of value, in a call that is normalised."""
        key, value = self.key_shape, self.value_shape
        return key[-3] if len(key) > 2 else 1, value[-3] if len(value) > 2 else 1

    def wish(self) -> tuple[bool, bool, bool, bool, float] | None:
        """The fields of a `table.Wish`, if a normalised call has one.

        They are plain values, which can leave a graph.
        """
        if self.precision == _precision.EXACT:
            return None
        heads, mask = self.leading[-1] if self.leading else 1, self.mask
        key_heads, value_heads = self.kv_heads()
        scale = 1.0 if self.scale is None else self.scale
        if self.is_traced:  # it may be a symbol, so only its sign leaves the graph
            scale = 1.0 if known(scale > 0) else 0.0
        return (
            mask is None or mask.dtype == torch.bool,
            mask is not None and _varies(mask, -2),
            mask is not None and _varies(mask, -3),
            not (known(key_heads == heads) and known(value_heads == heads)),
            float(scale),
        )


def _varies(mask: Tensor, dim: int) -> bool:
    return mask.dim() >= -dim and not (always(mask.size(dim) == 1) or always(mask.stride(dim) == 0))


def _has_length(tensor: object, length: int) -> bool:
    return (
        isinstance(tensor, Tensor)
        and not tensor.is_nested
        and tensor.dim() >= 2
        and tensor.size(-2) == length
    )
