CUDA_VERSION: int  # of the toolkit that built the kernels, as 1000 * major + 10 * minor
MIN_DRIVER_VERSION: int
MAX_LENGTH: int
MAX_PACKED_LENGTH: int
MAX_QUERY_TILES: int
MAX_BLOCK_SIZE: int
MAX_SCALE: float
TALLIES: int  # on each GPU

class Features:
    """The calls that an attention kernel serves."""

    dtype: str  # "bf16" or "fp16"
    head_dim: int
    masked: bool  # it takes attn_mask and block_mask
    sparse: bool  # it is masked, and is chosen only where neighbouring query tiles may differ
    tuning: int  # 0, or the number by which the op's `tuning` prefers this alternative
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
def choose_kernel(
    arch: int,
    dtype: str,
    head_dim: int,
    masked: bool,
    block_rows: int = 0,
    tuning: int = 0,
    causal_or_packed: bool = False,
    q_len: int = 0,
    workload: tuple[int, int, int, int] | None = None,
    precision: int = 0,
) -> Kernel:
    """`masked` is for attn_mask. `block_rows` is the height of block_mask's blocks, if any.

    `tuning` is a preference. The next two say whether the call suits it. With `workload`, which
    is the SM count, the heads in the whole batch, the number of keys and the query heads for each
    head of K and V, rules about speed apply. `precision` is a preference too: see `precision_for`.
    """

def read_tallies(ordinal: int) -> list[tuple[int, int]]:
    """For each tally of a GPU, how many of its forks have run in 8 bits, and how many exactly.

    It makes that GPU's context current, and does not wait for work on PyTorch's streams.
    """

def precision_for(
    wanted: int,
    mask_is_bool: bool = True,
    mask_varies_by_row: bool = False,
    mask_varies_by_head: bool = False,
    is_grouped: bool = False,
    scale: float = 1.0,
) -> int:
    """`wanted`, or 0 if the 8-bit kernels cannot take this attn_mask or scale.

    A mask varies along a dimension whose size is above 1 and whose stride is not 0.
    """
