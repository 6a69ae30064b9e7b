from typing import Any

from torch import Tensor

CUDA_VERSION: int  # of the toolkit that built the kernels, as 1000 * major + 10 * minor
MIN_DRIVER_VERSION: int
MAX_SCALE: float

class Features:
    """The calls that an attention kernel serves."""

    dtype: str  # "bf16" or "fp16"
    head_dim: int
    masked: bool  # it takes attn_mask and block_mask
    sparse: bool  # it is masked, and gathers the blocks of 64 keys that each query tile keeps
    tuning: int  # 0, or the number by which a call's `tuning` prefers this alternative
    precision: int  # 0 if it is exact, and 1 for 8 bits
    tuning_name: str  # "default", "pairs" and so on

class Kernel:
    """A row of csrc/variants.def, as built for one architecture."""

    index: int  # in kernels()
    arch: int  # compute capability, major * 10 + minor
    name: str
    features: Features | None  # None for a helper
    cubin: memoryview

def driver_version() -> int: ...
def kernels() -> list[Kernel]: ...
def forward(*call: Any) -> tuple[Tensor, Tensor | None, int, int]:
    """The output, the log-sum-exp if asked for, the inputs copied, and the kernel's index.

    `call` is the op's arguments up to `cu_seq_k`, and then:

    tuning, precision  preferences, which the call may not suit
    pinned             it gets them even where another variant would be faster
    least_density      or None. With it, a pinned and masked 8-bit call is dual all the same.
    sol                optional: Sol-Attn's tau, first sink and end of the sinks, and whether the
                       sinks' own rows run dense. A `block_mask` then receives the routing.

    Raises ValueError for an invalid call, and OverflowError for one beyond the kernels' limits.
    """

def choose_kernel(arch: int, sm_count: int, *call: Any) -> int:
    """The index that `forward` would give. The tensors need only `dtype`, `shape` and `stride`."""
