"""The fallbacks' loops as ops, which torch.compile neither unrolls nor ties to one length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from b200_attn import _arguments, _blockwise, _packed, _sol_blockwise

_Loop = Callable[..., tuple[Tensor, Tensor]]


def _define(name: str, parameters: str, loop: _Loop, fake: _Loop, *tags: torch.Tag) -> None:
    """Defines the op, and another for its backward pass, which runs the loop under autograd."""
    forward, backward = f"b200_attn::{name}", f"b200_attn::{name}_backward"
    torch.library.define(forward, f"({parameters}) -> (Tensor, Tensor)", tags=tags)
    torch.library.impl(forward, "CompositeExplicitAutograd", loop)
    torch.library.register_fake(forward, fake)

    def gradients(wanted: list[int], d_out: Tensor, d_lse: Tensor, *inputs: Any) -> list[Tensor]:
        # Autograd is shut out while an op runs, and leaving inference mode lets it back in.
        with torch.inference_mode(False), torch.enable_grad():
            arguments = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
            leaves = [arguments[index].requires_grad_() for index in wanted]
            out, lse = loop(*arguments)
            # The log-sum-exp does not depend on value, which may be the only leaf.
            results = (out, lse) if lse.requires_grad else (out,)
            found = torch.autograd.grad(results, leaves, (d_out, d_lse)[: len(results)])
        return [each.clone(memory_format=torch.contiguous_format) for each in found]

    schema = f"(int[] wanted, Tensor d_out, Tensor d_lse, {parameters}) -> Tensor[]"
    torch.library.define(backward, schema, tags=tags)
    torch.library.impl(backward, "CompositeExplicitAutograd", gradients)
    torch.library.register_fake(backward, _fake_gradients)

    def differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        wanted = [index for index, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted]
        found = getattr(torch.ops.b200_attn, f"{name}_backward")(wanted, d_out, d_lse, *inputs)
        by_index = dict(zip(wanted, found, strict=True))
        return tuple(by_index.get(index) for index in range(len(ctx.needs_input_grad)))

    torch.library.register_autograd(forward, differentiate, setup_context=_save_inputs)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
    ctx.constants = [None if isinstance(each, Tensor) else each for each in inputs]


def _fake_gradients(wanted: list[int], d_out: Tensor, d_lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [inputs[index].new_empty(inputs[index].shape) for index in wanted]


def _empty_results(query: Tensor, value: Tensor, leading: Sequence[int]) -> tuple[Tensor, Tensor]:
    rows = (*leading, query.size(-2))
    exact = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*rows, value.size(-1)), query.new_empty(rows, dtype=exact)


def _fake_blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    diagonal: int | None,
    scale: float | None,
    enable_gqa: bool,
    *blocks: object,
) -> tuple[Tensor, Tensor]:
    leading = _arguments.leading_shape(query.shape, key.shape, value.shape, enable_gqa)
    return _empty_results(query, value, leading)


def _fake_sol(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    enable_gqa: bool,
    *setting: object,
) -> tuple[Tensor, Tensor]:
    return _fake_blockwise(query, key, value, mask, 0.0, None, scale, enable_gqa)


def _fake_packed(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return _empty_results(query, value, query.shape[:2])


_define(
    "_blockwise",
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, SymInt? diagonal, "
    "float? scale, bool enable_gqa, Tensor? block_mask=None, int block_rows=128, "
    "int block_keys=128",
    _blockwise.attention,
    _fake_blockwise,
)
_define(
    "_sol",
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool enable_gqa, "
    "float tau, int sink_start, int sink_stop, bool dense_rows",
    _sol_blockwise.attention,
    _fake_sol,
)
_define(
    "_packed",
    "Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor cu_seq_k, bool is_causal, "
    "float? scale",
    _packed.attention,
    _fake_packed,
    torch.Tag.cudagraph_unsafe,  # it reads the offsets on the host
)
