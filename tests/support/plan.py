"""The launches of a call, made without a GPU, for the PTX interpreter and for tests."""

from dataclasses import dataclass

import torch

from b200_attn import _C
from b200_attn._pattern import count_blocks
from tests.support import _planner

# By name, what a launch takes as `tuning`.
TUNINGS = {
    each.features.tuning_name: each.features.tuning for each in _C.kernels() if each.features
}
PRECISIONS = {"exact": 0, "8bit": 1}
# The helpers that no exact call has.
FOR_EIGHT_BITS = {"choose_precision", "measure_channels", "finish_channels", "quantise"}

MAX_LENGTH, WINDOW_ROWS = _planner.MAX_LENGTH, _planner.WINDOW_ROWS

_WORKSPACE_ALIGNMENT = 256
_SCALAR_TYPES = {
    torch.bool: _planner.ScalarType.BOOL,
    torch.bfloat16: _planner.ScalarType.BF16,
    torch.float16: _planner.ScalarType.FP16,
    torch.float32: _planner.ScalarType.FP32,
    torch.int32: _planner.ScalarType.INT32,
}


@dataclass(frozen=True)
class TensorMap:
    """`TensorMapArgs` of csrc/host/launch_args.h."""

    param_offset: int
    element_bytes: int
    address: int
    sizes: list[int]
    stride_bytes: list[int]
    box: list[int]
    swizzle_bytes: int = 128


@dataclass(frozen=True)
class Launch:
    """`Launch` of csrc/host/launch_args.h."""

    kernel: str
    grid: int
    block: int
    cluster: int
    shared_bytes: int
    params: bytes  # in place of each tensor map, ones but for the bits that the launcher clears
    tensor_maps: list[TensorMap]


@dataclass(frozen=True)
class Plan:
    """The launches in stream order, and every tensor that they address."""

    launches: list[Launch]
    query: torch.Tensor  # the caller's, or the extension's copy
    key: torch.Tensor
    value: torch.Tensor
    other_inputs: list[torch.Tensor]  # the masks and the offsets
    out: torch.Tensor  # this and the next two are uninitialised, unless there are no launches
    lse: torch.Tensor | None
    workspace: torch.Tensor | None
    copies: int
    kernel: int  # the attention kernel's index in the table
    routing: torch.Tensor | None = None  # the block mask that Sol-Attn writes


def plan(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    with_lse: bool = True,
    lower_right: bool = False,
    block_mask: torch.Tensor | None = None,
    block_rows: int = 128,
    block_keys: int = 128,
    cu_seq_q: torch.Tensor | None = None,
    cu_seq_k: torch.Tensor | None = None,
    tuning: int = 0,
    precision: int = 0,
    pinned: bool = False,
    least_density: float | None = None,
    sol: tuple[float, int, int, bool] | None = None,
    *,
    arch: int,
    sm_count: int,
) -> Plan:
    """Runs the real checks, copies and allocations on CPU tensors, and plans the launches.

    The positional arguments are those of `_C.forward`.
    """
    if sol is not None and block_mask is None:
        count = count_blocks(query.size(2), 64)
        block_mask = torch.empty(*query.shape[:2], count, count, dtype=torch.bool)
        block_rows = block_keys = 64
    options = mask, causal, scale, with_lse, lower_right, block_mask, block_rows, block_keys
    preferences = tuning, precision, pinned, least_density, sol
    query, key, value, out, lse, workspace, copies, kernel = _planner.dry_run(
        arch, sm_count, query, key, value, *options, cu_seq_q, cu_seq_k, *preferences
    )
    if workspace is not None:
        workspace = _aligned_like(workspace)
    corner = _planner.Causality.LOWER_RIGHT if lower_right else _planner.Causality.UPPER_LEFT
    blocks = offsets = None
    if block_mask is not None:
        blocks = _planner.BlockMask(_describe(block_mask), block_rows, block_keys)
    if cu_seq_q is not None:
        offsets = _planner.PackedOffsets(_describe(cu_seq_q), _describe(cu_seq_k))
    call = _planner.Call(
        *map(_describe, (query, key, value)),
        None if mask is None else _describe(mask),
        corner if causal else _planner.Causality.NONE,
        scale,
        blocks,
        offsets,
        _planner.Tuning(tuning),
        _planner.Precision(precision),
        pinned,
        least_density,
        sol and _planner.Sol(*sol),
    )
    fields, _ = _planner.plan(
        call, _describe(out), _address(lse), _address(workspace), arch, sm_count
    )
    given, routing = (block_mask, None) if sol is None else (None, block_mask)
    others = [each for each in (mask, given, cu_seq_q, cu_seq_k) if each is not None]
    launches = [
        Launch(**{**launch, "tensor_maps": [TensorMap(**each) for each in launch["tensor_maps"]]})
        for launch in fields
    ]
    return Plan(launches, query, key, value, others, out, lse, workspace, copies, kernel, routing)


def _aligned_like(workspace: torch.Tensor) -> torch.Tensor:
    """The CPU's allocator aligns less than the GPU's."""
    padded = workspace.new_empty(len(workspace) + _WORKSPACE_ALIGNMENT)
    return padded.narrow(0, -padded.data_ptr() % _WORKSPACE_ALIGNMENT, len(workspace))


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _describe(tensor: torch.Tensor) -> _planner.TensorInfo:
    tensor = tensor[(None,) * (4 - tensor.dim())]
    return _planner.TensorInfo(
        tensor.data_ptr(), _SCALAR_TYPES[tensor.dtype], tensor.shape, tensor.stride()
    )
