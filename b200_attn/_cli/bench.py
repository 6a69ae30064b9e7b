"""`python -m b200_attn bench`: the kernels beside SDPA and other libraries, on this GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from tqdm import tqdm

from b200_attn import _functional, _scope, _sol, _sol_blockwise, _strict, _text, _torch
from b200_attn._cli import peers, timing
from b200_attn._kernels import devices, table
from b200_attn._pattern import count_blocks
from b200_attn._selfcheck import probes

OURS = "b200_attn"
OURS_EXACT = "b200_attn, exact"  # a contender where 8 bits are asked for
OURS_DENSE = "b200_attn, dense"  # and one under a block mask or Sol-Attn
MASKS = {
    "padding": "one bool row that hides the last tenth of the keys",
    "additive": "that row as 0 and -10000",
    "dense": "that row for each query, Lq x Lk",
    "bias": "a random Lq x Lk bias",
}


@dataclass(frozen=True)
class Blocks:
    density: float
    size: int

    def mask(self, q_len: int, kv_len: int, device: torch.device) -> torch.Tensor:
        """For all heads and samples. Each row of blocks keeps as many as the others."""
        rows, columns = count_blocks(q_len, self.size), count_blocks(kv_len, self.size)
        generator = torch.Generator(device).manual_seed(2)
        ranks = torch.rand(rows, columns, generator=generator, device=device).argsort()
        return ranks < self.kept(kv_len)

    def kept(self, kv_len: int) -> int:
        return max(1, round(self.density * count_blocks(kv_len, self.size)))


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool = False
    blocks: Blocks | None = None
    sol: _sol.Sol | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.batch, self.heads, self.q_len, self.kv_len, self.head_dim

    def tensors(
        self, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> list[torch.Tensor]:
        """Standard normal, in the layout of models: [B, L, H, D] seen as [B, H, L, D]."""
        generator = torch.Generator(device).manual_seed(0)
        return [
            torch.randn(
                (self.batch, length, self.heads, self.head_dim),
                generator=generator,
                device=device,
                dtype=dtype,
            ).transpose(1, 2)
            for length in (self.q_len, self.kv_len, self.kv_len)
        ]

    def mask(self, kind: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """One of `MASKS`, for all heads and samples."""
        if kind == "bias":
            generator = torch.Generator(device).manual_seed(1)
            sizes = self.q_len, self.kv_len
            return torch.randn(sizes, generator=generator, device=device, dtype=dtype)
        kept = torch.arange(self.kv_len, device=device)[None] < self.kv_len - self.kv_len // 10
        if kind == "additive":
            return torch.zeros_like(kept, dtype=dtype).masked_fill(~kept, -10000)
        return kept.repeat(self.q_len, 1) if kind == "dense" else kept

    def tflops(self, milliseconds: float) -> float:
        """The customary count: two matrix products, less what lies above a causal diagonal."""
        scores: float = self.q_len * self.kv_len
        if self.causal:
            side = min(self.q_len, self.kv_len)
            scores = side * side / 2 + (self.q_len - side) * self.kv_len
        return 4 * self.batch * self.heads * scores * self.head_dim / milliseconds / 1e9


WAN = Shape("Wan 1.3B, 480p", 1, 12, 32760, 32760, 128)
SHAPES = (
    WAN,
    Shape("Wan cross-attention", 1, 40, 75600, 512, 128),
    Shape("LTX-2", 1, 32, 6144, 6144, 128),
    Shape("CogVideoX 5B", 2, 48, 17776, 17776, 64),
    Shape("Flux", 1, 24, 4608, 4608, 128),
    Shape("Causal, 8K", 4, 16, 8192, 8192, 128, causal=True),
)


@dataclass(frozen=True)
class Measurement:
    """Each dictionary is by contender."""

    ms: dict[str, float]
    row_errors: dict[str, float]  # against float64
    left_out: dict[str, str]
    is_right: bool  # of ours
    kernel: str | None = None  # which ran, where 8 bits were asked for


def measure(
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype,
    mask_kind: str | None,
    libraries: Sequence[str],
    precision: str = _scope.EXACT,
) -> Measurement:
    query, key, value = shape.tensors(device, dtype)
    mask = None if mask_kind is None else shape.mask(mask_kind, device, dtype)
    # Models give masks four dimensions, and SDPA's choice of a backend depends on that.
    arguments = query, key, value, None if mask is None else mask[None, None], 0.0, shape.causal
    backend = SDPBackend(_torch.choose_sdpa_backend(*arguments)).name
    sparse: dict[str, Any] = {}
    if (blocks := shape.blocks) is not None:
        block_mask = blocks.mask(shape.q_len, shape.kv_len, device)
        sparse = {"block_mask": block_mask, "block_size": blocks.size}
    elif shape.sol is not None:
        sparse = {"sparse": shape.sol}
    contenders: dict[str, Callable[[], torch.Tensor]] = {
        OURS: lambda: _functional.attention(*arguments, **sparse, precision=precision)
    }
    kernel, tolerance = None, probes.ROW_TOLERANCE[dtype]
    if precision == _scope.EIGHT_BIT:
        contenders[OURS_EXACT] = lambda: _functional.attention(*arguments, **sparse)
        kernel = _functional.explain(*arguments, **sparse, precision=precision).kernel
        if kernel != _functional.explain(*arguments, **sparse).kernel:
            tolerance = probes.SHARP_TOLERANCE.row
    if sparse:
        contenders[OURS_DENSE] = lambda: _functional.attention(*arguments, precision=precision)
    contenders[f"SDPA ({backend})"] = lambda: _scope.stock_sdpa(*arguments)
    left_out = {}
    for name in libraries:
        try:
            contenders[name] = peers.contender(name, query, key, value, shape.causal)
        except peers.LeftOut as reason:
            left_out[name] = str(reason)
    with _strict.strict():
        errors = {}
        for name, call in contenders.items():
            options = sparse if name in (OURS, OURS_EXACT) else {}
            if options and shape.sol is not None:
                errors[name] = _sol_error(call(), query, key, value, shape.sol)
            else:
                errors[name] = probes.sampled_error(
                    call(), query, key, value, shape.causal, mask, **options
                )
        times = timing.race(contenders)
    return Measurement(times, errors, left_out, errors[OURS] <= tolerance, kernel)


def _sol_error(
    out: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sol: _sol.Sol
) -> float:
    """The median over the first head's rows. In others, rounding may have flipped a block."""
    query, key, value = query[0, 0].float(), key[0, 0], value[0, 0]
    expected, _ = _sol_blockwise.attention(
        query, key, value, None, None, False, *_sol.setting_of(sol)
    )
    return ((out[0, 0] - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def bench(
    device: torch.device,
    shapes: Sequence[Shape],
    dtype: torch.dtype = torch.bfloat16,
    mask: str | None = None,
    precision: str = _scope.EXACT,
) -> bool:
    """Prints a table for each shape, and returns whether all were served and right."""
    libraries = _libraries_that_can_race(device, mask)
    passed = True
    for shape in (progress := tqdm(shapes, unit="shape", leave=False, disable=None)):
        progress.set_description(shape.name)
        try:
            result = measure(shape, device, dtype, mask, libraries, precision)
        except (torch.OutOfMemoryError, _strict.UnsupportedAttention) as error:
            passed, lines = False, [f"not timed: {str(error).splitlines()[0]}"]
        else:
            passed, lines = passed and result.is_right, _table(shape, result)
        masking = "causal" if shape.causal else f"{mask or 'no'} mask"
        if (blocks := shape.blocks) is not None:
            masking = f"{blocks.kept(shape.kv_len)} blocks of {blocks.size} keys in each row"
        elif shape.sol is not None:
            masking = f"Sol-Attn at tau {shape.sol.tau:g}, whose row error is a median"
        sizes = ",".join(map(str, shape.sizes))
        title = f"\n{shape.name}: B,H,Lq,Lk,D = {sizes}, {table.dtype_name(dtype)}, {masking}"
        progress.write("\n  ".join([title, *lines]))
    return passed


def _libraries_that_can_race(device: torch.device, mask: str | None) -> list[str]:
    if mask is not None:
        print(f"{', '.join(peers.NAMES)} are left out: their kernels take no mask")
        return []
    found = []
    for name in peers.NAMES:
        try:
            peers.load(name, devices.supported_gpu(device))
        except peers.LeftOut as reason:
            print(f"{name} is left out: {reason}")
        else:
            found.append(name)
    return found


def _table(shape: Shape, result: Measurement) -> list[str]:
    rows = [("", "ms", "TFLOP/s", "row error", "our speed-up")]
    for name, ms in result.ms.items():
        verdict = "" if result.is_right else "WRONG"
        last = verdict if name == OURS else f"{ms / result.ms[OURS]:.2f}x"
        error = result.row_errors[name]
        rows.append((name, f"{ms:.3f}", f"{shape.tflops(ms):.0f}", f"{error:.1e}", last))
    lines = _text.columns(rows, "<>>>>")
    if result.kernel is not None:
        lines.append(f"{OURS} was asked for 8 bits, and ran {result.kernel}")
    return lines + [f"{name} is left out: {reason}" for name, reason in result.left_out.items()]
