"""Small calls that between them take every path through a kernel, judged against float64."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from b200_attn import _backward, _blockwise, _packed, _scope
from b200_attn._kernels import devices, table
from b200_attn._kernels.extension import _C
from b200_attn._pattern import PLAIN, Pattern, count_blocks

ROW_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}  # relative L2, for every row
LSE_TOLERANCE = 1e-3


class Tolerance(NamedTuple):
    row: float
    lse: float


# For 8 bits. Rounding moves a row by up to a tenth on normal inputs, which would hide many faults.
# So most probes have inputs on which it averages out: see `Draw.inputs`.
SMOOTH_TOLERANCE = Tolerance(row=0.08, lse=0.1)
MEAN_TOLERANCE = Tolerance(row=0.02, lse=0.05)  # where the result is mostly the values' mean
SHARP_TOLERANCE = Tolerance(row=0.25, lse=0.4)  # where a few keys hold most of a row's weight

_RUN = 64  # keys whose values have a mean of their own
_SCORES_AT_ONCE = 2**21  # in float64, with a few temporaries of their size


@dataclass(frozen=True)
class Probe:
    name: str
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    pattern: Pattern | None = None
    tuning: int = table.DEFAULT
    precision: str = _scope.EXACT
    eight_bit_tolerance: Tolerance = SMOOTH_TOLERANCE
    least_density: float | None = None  # with it, an 8-bit probe is dual
    sol: tuple[float, int, int, bool] | None = None  # as `_C.forward` takes it

    def tolerance(self) -> Tolerance:
        if self.precision == _scope.EXACT:
            return Tolerance(ROW_TOLERANCE[self.query.dtype], LSE_TOLERANCE)
        return self.eight_bit_tolerance


@dataclass(frozen=True)
class Result:
    name: str
    row_error: float
    lse_error: float
    passed: bool

    def __str__(self) -> str:
        return f"{self.name}: row error {self.row_error:.1e}, LSE error {self.lse_error:.1e}"


class Draw:
    """Seeded inputs for one variant. It leaves the user's random numbers alone."""

    def __init__(self, device: torch.device, variant: table.Features) -> None:
        self.device, self.dtype, self.head_dim = device, variant.dtype, variant.head_dim
        self.precision = variant.precision
        self.gpu = devices.supported_gpu(device)
        # With one seed for all, an alternative might find the default's answers in its output.
        self.generator = torch.Generator(device).manual_seed(variant.tuning)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def inputs(
        self, batch: int, heads: int, kv_heads: int, q_len: int, kv_len: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            self.normal(batch, *size, self.head_dim).transpose(1, 2)
            for size in ((q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads))
        )
        if self.precision == _scope.EIGHT_BIT:
            # Each run of values gets its own mean. Errors of rounding then cancel within a run,
            # while a tile that is lost, repeated or weighed wrongly moves the whole row.
            runs = torch.arange(kv_len, device=self.device) // _RUN
            value += self.normal(batch, kv_heads, count_blocks(kv_len, _RUN), self.head_dim)[
                :, :, runs
            ]
        return query, key, value


def probes(device: torch.device, variant: table.Features) -> Iterator[Probe]:
    """The calls for one variant, each of which chooses that variant."""
    draw = Draw(device, variant)
    if variant.precision == _scope.EIGHT_BIT:
        for probe in _in_eight_bits(draw, variant):
            yield replace(probe, precision=variant.precision)
        return
    if variant.masking is not table.Masking.NONE:
        yield from _masked(draw, variant)
        return
    kinds = [_ordinary(draw, masked=False), _diagonals_and_sequences(draw)]
    if variant.tuning not in (table.DEFAULT, table.NARROW):
        kinds.append(_for_pairs(draw))
    for probe in itertools.chain(*kinds):
        probe = replace(probe, tuning=variant.tuning)
        if _suits_its_tuning(probe, draw.gpu.arch):
            yield probe


def _suits_its_tuning(probe: Probe, arch: int) -> bool:
    """Whether an unmasked call gets the alternative that it prefers, and not the default."""
    _, _, q_len, head_dim = probe.query.shape
    is_packed = probe.pattern is not None and probe.pattern.cu_seq_q is not None
    needs = probe.query.dtype, head_dim, False, 0
    chosen = table.choose(arch, needs, probe.tuning, probe.causal or is_packed, q_len)
    return table.VARIANTS[chosen].tuning == probe.tuning


def _masked(draw: Draw, variant: table.Features) -> Iterator[Probe]:
    for probe in _ordinary(draw, masked=True):
        yield _with_staggered_blocks(probe) if variant.masking is table.Masking.SPARSE else probe
    heights = [
        rows
        for rows in (64, 128, 256)
        if table.VARIANTS[table.choose(draw.gpu.arch, (draw.dtype, draw.head_dim, False, rows))]
        == variant
    ]
    yield _under_a_diagonal(draw, heights[0], min(heights[0], 128))
    yield from (_unequal_rows(draw, rows) for rows in heights)
    if variant.masking is table.Masking.SPARSE and variant.head_dim == 128:
        yield _with_a_tail(draw)


def _ordinary(draw: Draw, masked: bool) -> Iterator[Probe]:
    device = draw.device
    # More tiles than the GPU has SMs, so that a CTA takes several.
    query, key, value = draw.inputs(2, 2 * (draw.gpu.sm_count // 8 + 1), 2, 300, 650)
    padding = torch.ones(2, 1, 1, 650, dtype=torch.bool, device=device)
    padding[0, ..., 40:400] = padding[1, ..., 600:] = False
    yield Probe("many ragged tiles", query, key, value, padding if masked else None)

    query, key, value = draw.inputs(1, 2, 2, 700, 700)
    yield Probe("causal", query, key, value, draw.normal(700, 700) if masked else None, causal=True)

    yield _rescale(draw, "rescale", 200, masked)
    if masked:
        yield from _entries(draw)

    # So few tiles that they are split along the keys. The last rows of the mask have no keys.
    query, key, value = draw.inputs(1, 1, 1, 270, 4200)
    corner = torch.zeros(270, 4200, dtype=torch.bool, device=device)
    corner[:200, :3000] = True
    yield Probe("few tiles", query, key, value, corner if masked else None)


def _entries(draw: Draw) -> Iterator[Probe]:
    """Masks whose rows TMA can address, and finite padding whose tiles are left out."""
    bias = draw.normal(2, 1, 330, 656)
    yield Probe("aligned bools", *draw.inputs(2, 2, 2, 330, 656), bias > -1)
    bias[0, ..., 200:] = bias[1, ..., :300] = -10_000
    yield Probe("aligned bias with padding", *draw.inputs(2, 2, 2, 330, 656), bias)


def _rescale(draw: Draw, name: str, rows: int, masked: bool) -> Probe:
    """A third of the rows climb by 2^60 per 128 keys, past the range of a float, and a third fall.

    So whichever way the keys are walked, some get a second try and then a rescale in each careful
    tile, which in bf16 takes a climb of 2^48. In bf16 the second head is redone.
    """
    query, key, value = draw.inputs(1, 2, 2, rows, 1100)
    query /= 8
    query[..., 0] = 60 * (torch.arange(rows, device=draw.device) % 3 - 1)
    key[..., 0] = torch.arange(1100, device=draw.device) // 128 - 4
    value[:, 1] *= torch.finfo(draw.dtype).max / 1024
    bias = draw.normal(1, 1100, dtype=torch.float32)
    return Probe(name, query, key, value, bias if masked else None, scale=math.log(2))


def _for_pairs(draw: Draw) -> Iterator[Probe]:
    """An alternative may run only in pairs of CTAs, which few of the other calls fill."""
    yield _rescale(draw, "rescale in two CTAs", 456, masked=False)
    yield Probe("an odd number of CTAs", *draw.inputs(1, 1, 1, 32 * 256 + 100, 200))


def _diagonals_and_sequences(draw: Draw) -> Iterator[Probe]:
    inputs = draw.inputs(1, 2, 1, 300, 650)
    yield Probe("lower right", *inputs, causal=True, pattern=Pattern(lower_right=True))

    # Sequences with fewer keys than rows, no rows, no keys, and more keys than rows, between rows
    # that belong to none. There are more items than SMs.
    inputs = draw.inputs(1, draw.gpu.sm_count // 6 + 1, 1, 600, 800)
    cu_seq_q, cu_seq_k = (
        torch.tensor(offsets, dtype=torch.int32, device=draw.device)
        for offsets in ([3, 390, 390, 440, 441, 590], [0, 200, 270, 270, 300, 790])
    )
    packed = Pattern(lower_right=True, cu_seq_q=cu_seq_q, cu_seq_k=cu_seq_k)
    yield Probe("packed", *inputs, pattern=packed)
    yield Probe("packed and causal", *inputs, causal=True, pattern=packed)


def _with_staggered_blocks(probe: Probe) -> Probe:
    """Even blocks of queries lose their first two blocks of keys, and odd ones their last three."""
    counts = (count_blocks(each.size(2), 64) for each in (probe.query, probe.key))
    kept = probe.query.new_ones(*counts, dtype=torch.bool)
    kept[0::2, :2] = kept[1::2, -3:] = False
    return replace(probe, pattern=Pattern(False, kept, 64, 64))


def _under_a_diagonal(draw: Draw, rows: int, keys: int) -> Probe:
    kept = draw.normal(2, count_blocks(330, rows), count_blocks(650, keys)) > 0
    inputs, pattern = draw.inputs(1, 2, 2, 330, 650), Pattern(True, kept, rows, keys)
    return Probe(f"causal blocks of {rows}x{keys}", *inputs, causal=True, pattern=pattern)


def _unequal_rows(draw: Draw, rows: int, keys: int = 128) -> Probe:
    """Enough items and key tiles to be put in order, with an odd number of tiles either way."""
    heads = draw.gpu.sm_count // 2 + 1
    shape = heads, count_blocks(600, rows), count_blocks(2100, keys)
    kept = draw.normal(*shape) > draw.normal(*shape[:2], 1) + 1
    kept[0, 0] = kept[-1, 1] = False
    kept[0, 1] = kept[-1, 0] = True
    pattern = Pattern(False, kept, rows, keys)
    inputs = draw.inputs(1, heads, 1, 600, 2100)
    return Probe(f"unequal rows of blocks of {rows}x{keys}", *inputs, pattern=pattern)


def _with_a_tail(draw: Draw) -> Probe:
    """The keys of each block are all alike, so Sol-Attn's tail is exact, whatever it stands for."""
    query, key, value = draw.inputs(1, 2, 2, 900, 900)
    tokens = torch.arange(900, device=draw.device)
    key = key[:, :, tokens // 64]
    kept = (tokens % 64 < 10 * (tokens // 64 % 9)).view(1, 1, 1, -1)
    return Probe("a sparse call's tail", query, key, value, kept, sol=(1.0, 880, 900, True))


def _in_eight_bits(draw: Draw, variant: table.Features) -> Iterator[Probe]:
    """These variants take no diagonal, and no attn_mask but one of keys."""
    if variant.masking is table.Masking.NONE:
        yield from _structured(draw)
        return
    for probe in itertools.chain(map(_with_masked_keys, _structured(draw)), _duals(draw)):
        yield _with_staggered_blocks(probe) if variant.masking is table.Masking.SPARSE else probe
    for rows, keys in ((64, 64), (128, 128), (256, 256)):
        chosen = table.choose_eight_bit(draw.gpu.arch, (draw.dtype, draw.head_dim, False, rows))
        if chosen is not None and table.VARIANTS[chosen] == variant:
            yield _unequal_rows(draw, rows, keys)
    if variant.masking is table.Masking.SPARSE:
        yield _with_a_tail(draw)


def _structured(draw: Draw) -> Iterator[Probe]:
    """Calls whose inputs have what quantisation must allow for, and normal noise lacks."""
    # More tiles than the GPU has SMs, in grouped heads that each have scales of their own.
    query, key, value = draw.inputs(2, 2 * (draw.gpu.sm_count // 8 + 1), 2, 300, 650)
    query[1] *= 4
    key[1] /= 4
    value[:, 1, :, ::3] *= 2
    yield Probe("many ragged tiles", query, key, value)

    # The mean of the keys changes only the LSE. That of the values shows a sum that loses bits.
    # There are so few tiles that they are split along the keys.
    query, key, value = draw.inputs(1, 1, 1, 270, 4200)
    key += 4 * draw.normal(draw.head_dim)
    value[..., ::4].abs_()  # in 8 bits, only a channel of one sign is centred
    yield Probe(
        "few tiles, and a mean in k and v",
        query,
        key,
        value + 1,
        eight_bit_tolerance=MEAN_TOLERANCE,
    )

    # A third of the rows climb by 3 bits for each 128 keys, far past P's range, and a third fall.
    query, key, value = draw.inputs(1, 2, 2, 200, 1100)
    query[..., 0] = 8 * (torch.arange(200, device=draw.device) % 3 - 1)
    key[..., 0] = 3 * (torch.arange(1100, device=draw.device) // 128 - 4)
    yield Probe(
        "climbing and falling scores", query, key, value, eight_bit_tolerance=SHARP_TOLERANCE
    )

    query, key, value = draw.inputs(1, 2, 2, 200, 1100)
    yield Probe("peaked rows", 3 * query, key, value, eight_bit_tolerance=SHARP_TOLERANCE)


def _duals(draw: Draw) -> Iterator[Probe]:
    """The GPU itself chooses 8 bits for the first, and the exact kernel for the second."""
    exact = Tolerance(ROW_TOLERANCE[draw.dtype], LSE_TOLERANCE)
    for name, least_density, tolerance in (
        ("dense enough for 8 bits", 0.1, SMOOTH_TOLERANCE),
        ("too sparse for 8 bits", 0.9, exact),
    ):
        probe = _with_masked_keys(Probe(name, *draw.inputs(1, 2, 2, 200, 650)))
        yield replace(probe, least_density=least_density, eight_bit_tolerance=tolerance)


def _with_masked_keys(probe: Probe) -> Probe:
    """Each sample loses whole tiles and parts of tiles. What they hold would spoil any scale."""
    batch, _, kv_len, _ = probe.key.shape
    kept = probe.key.new_ones(batch, 1, 1, kv_len, dtype=torch.bool)
    kept[0, ..., 100:390] = kept[-1, ..., -50:] = False
    key, value = (each.masked_fill(~kept.mT, 1000) for each in (probe.key, probe.value))
    return replace(probe, key=key, value=value, mask=kept)


def _expected(probe: Probe, heads: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 results of these heads of the query. No probe's attn_mask differs by head."""
    kv_heads = heads // (probe.query.size(1) // probe.key.size(1))
    query = probe.query[:, heads].double()
    key, value = probe.key[:, kv_heads].double(), probe.value[:, kv_heads].double()
    pattern = probe.pattern or PLAIN
    if pattern.cu_seq_q is not None and pattern.cu_seq_k is not None:
        offsets = pattern.cu_seq_q, pattern.cu_seq_k
        return _packed.attention(query, key, value, *offsets, probe.causal, probe.scale)
    diagonal = key.size(2) - query.size(2) if pattern.lower_right else 0
    options = probe.mask, 0.0, diagonal if probe.causal else None, probe.scale, True
    kept = pattern.block_mask
    if kept is not None and kept.dim() == 3:
        kept = kept[heads]
    blocks = kept, pattern.block_rows, pattern.block_keys
    return _blockwise.attention(query, key, value, *options, *blocks)


def call(probe: Probe, with_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    """Launches a probe, which goes round the gate."""
    tensors = probe.query, probe.key, probe.value, probe.mask
    options = probe.causal, probe.scale, with_lse, *(probe.pattern or PLAIN)
    preferences = probe.tuning, probe.precision == _scope.EIGHT_BIT, True, probe.least_density
    out, lse, _, kernel = _C.forward(*tensors, *options, *preferences, probe.sol)
    ran = table.VARIANTS[kernel]
    if (ran.tuning, ran.precision) != (probe.tuning, probe.precision):
        raise RuntimeError(f"the call '{probe.name}' went to {table.name(kernel)}")
    return out, lse


def run(probe: Probe) -> Result:
    out, lse = call(probe)
    assert lse is not None
    batch, head_count, q_len, _ = out.shape
    heads_at_once = max(1, _SCORES_AT_ONCE // (batch * q_len * probe.key.size(2)))
    parts = [
        errors(out[:, heads], lse[:, heads], *_expected(probe, heads))
        for heads in torch.arange(head_count, device=out.device).split(heads_at_once)
    ]
    return judge(probe, parts)


def gradient_errors(device: torch.device, variant: table.Features) -> Iterator[tuple[str, float]]:
    """For each backward kernel that an exact variant can meet, the worst relative L2 error of a
    head's gradient. Gradients must be enabled.
    """
    draw = Draw(device, variant)
    mask = None
    if variant.masking is not table.Masking.NONE:
        mask = torch.ones(2, 1, 1, 330, dtype=torch.bool, device=device)
        mask[0, ..., :40] = mask[1, ..., 200:] = False  # if causal, the first rows have no keys
    for name, q_len, causal in (("dense", 270, False), ("causal", 330, True)):
        inputs = draw.inputs(2, 4, 2, q_len, 330)
        out, lse = call(Probe(name, *inputs, mask, causal))
        assert lse is not None
        d_out = draw.normal(*out.shape)
        query, key, value = leaves = [each.double().requires_grad_() for each in inputs]
        exact = _blockwise.attention(query, key, value, mask, 0, 0 if causal else None, None, True)
        expected = torch.autograd.grad(exact[0], leaves, d_out.double())
        bias = None if mask is None else _backward.bias_of(mask, variant.dtype)
        saved = *inputs, out, _backward.finite(lse), bias
        for allow_cudnn in (True, False):
            found = _backward.gradients(d_out, *saved, causal, False, None, allow_cudnn)
            for letter, ours, theirs in zip("qkv", found, expected, strict=True):
                error = _worst_row_error(ours.flatten(2), theirs.flatten(2))
                yield f"{name}, d{letter}", error.item()


def errors(out: Tensor, lse: Tensor, expected: Tensor, expected_lse: Tensor) -> Tensor:
    """The worst error of a row, and the worst of its LSE, with no wait for the GPU."""
    lse_error = (lse - expected_lse).where(lse != expected_lse, 0).abs().max()
    return torch.stack([_worst_row_error(out, expected), lse_error])


def judge(probe: Probe, parts: list[Tensor]) -> Result:
    """The verdict on a probe, from the `errors` of its parts. NaN fails."""
    row_error, lse_error = torch.stack(parts).amax(dim=0).tolist()
    tolerance = probe.tolerance()
    passed = row_error <= tolerance.row and lse_error <= tolerance.lse
    return Result(probe.name, row_error, lse_error, passed)


def _worst_row_error(out: Tensor, expected: Tensor) -> Tensor:
    """The largest relative L2 error of any row. A row that should be zeros must be exactly so."""
    error = (out.double() - expected).norm(dim=-1)
    return (error / expected.norm(dim=-1)).where(error != 0, 0).max()


def sampled_error(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
) -> float:
    """The worst error over a spread of rows in each head, for calls too large to check whole.

    A `mask` is [Lq, Lk] or [1, Lk], and a `block_mask` has two dimensions. Neither goes with
    `causal`, or with the other.
    """
    rows = torch.linspace(0, query.size(2) - 1, 64, dtype=torch.float64).long().to(query.device)
    if causal:
        mask = torch.arange(key.size(2), device=query.device) <= rows[:, None]
    elif mask is not None:
        mask = mask.expand(query.size(2), -1)[rows]
    elif block_mask is not None:
        mask = block_mask[rows // block_size].repeat_interleave(block_size, 1)[:, : key.size(2)]
    expected = [
        _blockwise.attention(
            query[:, head, rows].double(), key[:, head].double(), value[:, head].double(), mask
        )[0]
        for head in range(query.size(1))
    ]
    return _worst_row_error(out[:, :, rows], torch.stack(expected, dim=1)).item()
