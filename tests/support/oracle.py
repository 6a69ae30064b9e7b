"""The oracle: an explicit float64 softmax, and checks that judge every row by its own error.

SDPA's fused back ends are no oracle, as they answer wrongly for several inputs that we test. An
absolute tolerance is no check, as it passes an all-zero result at long lengths.
"""

import math
import warnings
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

ROW_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}
# Rounding to nearest errs evenly within half an ulp, and an ulp is epsilon / m for a mantissa m.
# Mantissas are spread log-uniformly over [1, 2), so the mean of 1 / m^2 is 3 / (8 ln 2).
_ONE_ROUNDING = math.sqrt(3 / (8 * math.log(2)) / 12)  # root mean square, in epsilons
# A kernel rounds P, and then the output: 2.35e-3 in bf16, and 2.93e-4 in fp16.
_TWO_ROUNDINGS = math.sqrt(2) * _ONE_ROUNDING
LSE_TOLERANCE = 1e-3
# The LSE is an fp32 sum of products, so a large one is only known to a few dozen ulps.
LSE_RELATIVE_TOLERANCE = 2.0**-18

_SCORES_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Inputs:
    """One attention call. The first fields are SDPA's arguments, under its names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    _: KW_ONLY
    lower_right: bool = False  # where the causal diagonal lies
    block_mask: Tensor | None = None
    block_size: tuple[int, int] = (128, 128)
    # With these, sequences are packed along the rows of [1, H, total, D] tensors.
    cu_seq_q: Tensor | None = None
    cu_seq_k: Tensor | None = None

    def arguments(self) -> dict:
        """For `b200_attn.attention`, and without a block mask for SDPA too."""
        assert self.cu_seq_q is None, "packed sequences are for attention_varlen"
        arguments = {
            each.name: getattr(self, each.name) for each in fields(self) if not each.kw_only
        }
        if self.is_causal and self.lower_right:
            from torch.nn.attention.bias import causal_lower_right  # it loads the compiler

            assert self.attn_mask is None, "only the op takes this diagonal beside a mask"
            with warnings.catch_warnings():  # of the NaN that SDPA gives a row with no keys
                warnings.simplefilter("ignore")
                bias = causal_lower_right(self.query.size(-2), self.key.size(-2))
            arguments.update(attn_mask=bias, is_causal=False)
        if self.block_mask is not None:
            arguments.update(block_mask=self.block_mask, block_size=self.block_size)
        return arguments

    def op_arguments(self, with_lse: bool = True) -> tuple:
        """The first arguments of the op, and of `_C.forward`."""
        tensors = self.query, self.key, self.value, self.attn_mask
        options = self.is_causal, self.scale, with_lse, self.lower_right
        return *tensors, *options, self.block_mask, *self.block_size, self.cu_seq_q, self.cu_seq_k


class Expected(NamedTuple):
    out: Tensor
    lse: Tensor  # natural log; -inf in a row with no keys


def oracle(inputs: Inputs, rows: Tensor | None = None) -> Expected:
    """Attention in float64 on the inputs' device, for all query rows or only those in `rows`."""
    if rows is None:
        rows = torch.arange(inputs.query.size(-2), device=inputs.query.device)
    if inputs.cu_seq_q is not None:
        return _each_sequence(inputs, rows)
    query, key, value = inputs.query, inputs.key.double(), inputs.value.double()
    if inputs.enable_gqa:
        key, value = (_for_each_head(query, each) for each in (key, value))
    scale = query.size(-1) ** -0.5 if inputs.scale is None else inputs.scale
    scores_per_row = math.prod(query.shape[:-2]) * key.size(-2)
    chunks = rows.split(max(1, _SCORES_PER_CHUNK // max(1, scores_per_row)))
    # A dropped block is not read, so a NaN in its V does not count, as it would if weighted by 0.
    drops_values = inputs.block_mask is not None and not value.isfinite().all()
    if drops_values:
        block_rows = rows // inputs.block_size[0]
        chunks = rows.split(block_rows.unique_consecutive(return_counts=True)[1].tolist())

    outs, lses = [], []
    for chunk in chunks:
        seen = value.where(_kept_by_blocks(inputs, chunk[:1]).mT, 0.0) if drops_values else value
        scores = _masked(query[..., chunk, :].double() @ key.mT * scale, inputs, chunk)
        lse = scores.logsumexp(-1)
        # exp(scores - lse) would not sum to 1 where the LSE is so large that it absorbs the log.
        out = scores.softmax(-1) @ seen
        # A row with no keys gives zeros, whatever V holds.
        outs.append(out.masked_fill((lse == -math.inf).unsqueeze(-1), 0.0))
        lses.append(lse)
    return Expected(torch.cat(outs, dim=-2), torch.cat(lses, dim=-1))


def _for_each_head(query: Tensor, grouped: Tensor) -> Tensor:
    """A single head is left to broadcast."""
    heads = grouped.size(-3)
    return grouped if heads == 1 else grouped.repeat_interleave(query.size(-3) // heads, dim=-3)


def sequence_spans(inputs: Inputs) -> list[tuple[slice, slice]]:
    """The rows and the keys of each packed sequence. Those of an unused tail have none."""
    q_offsets, kv_offsets = (
        each.clamp(min=0).cummax(0).values.tolist() for each in (inputs.cu_seq_q, inputs.cu_seq_k)
    )
    spans = zip(pairwise(q_offsets), pairwise(kv_offsets), strict=True)
    return [(slice(*rows), slice(*keys)) for rows, keys in spans]


def _each_sequence(inputs: Inputs, rows: Tensor) -> Expected:
    """Rows that belong to no sequence have no keys."""
    out = torch.zeros_like(inputs.query[:, :, rows], dtype=torch.float64)
    lse = torch.full_like(out[..., 0], -math.inf)
    for span, keys in sequence_spans(inputs):
        query, key, value = (
            inputs.query[:, :, span],
            inputs.key[:, :, keys],
            inputs.value[:, :, keys],
        )
        if query.numel() and key.numel():
            inside = (rows >= span.start) & (rows < span.stop)
            alone = replace(inputs, query=query, key=key, value=value, cu_seq_q=None, cu_seq_k=None)
            out[:, :, inside], lse[:, :, inside] = oracle(alone, rows[inside] - span.start)
    return Expected(out, lse)


def _kept_by_blocks(inputs: Inputs, rows: Tensor) -> Tensor:
    """The block mask with an entry for each of these rows and for each key."""
    kept = torch.atleast_2d(inputs.block_mask)
    keys = torch.arange(inputs.key.size(-2), device=rows.device)
    for dim, indices, size in zip((-2, -1), (rows, keys), inputs.block_size, strict=True):
        if kept.size(dim) > 1:
            kept = kept.index_select(dim, indices // size)
    return kept


def _masked(scores: Tensor, inputs: Inputs, rows: Tensor) -> Tensor:
    if inputs.attn_mask is not None:
        mask = torch.atleast_2d(inputs.attn_mask)
        if mask.size(-2) > 1:
            mask = mask[..., rows, :]
        if mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -math.inf)
        else:
            scores = scores + mask.double()
    keys = torch.arange(scores.size(-1), device=scores.device)
    if inputs.block_mask is not None:
        scores = scores.masked_fill(~_kept_by_blocks(inputs, rows), -math.inf)
    if inputs.is_causal:
        diagonal = len(keys) - inputs.query.size(-2) if inputs.lower_right else 0
        scores = scores.masked_fill(keys > rows.unsqueeze(-1) + diagonal, -math.inf)
    return scores


def sample_rows(length: int, device: torch.device | str, count: int = 64) -> Tensor:
    """The first and last rows, which lie in edge tiles, and seeded random ones between them."""
    drawn = torch.randint(length, (count,), generator=torch.Generator().manual_seed(length))
    return torch.cat([torch.tensor([0, length - 1]), drawn]).unique().to(device)


def relative_l2(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected).norm() / expected.norm()).item()


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's relative L2 error.

    It is infinite if a NaN or an infinity is missing or misplaced, or a row of zeros is not exact.
    """
    difference = _difference(actual, expected).norm(dim=-1)
    size = expected.nan_to_num(0.0, 0.0, 0.0).norm(dim=-1)
    return torch.where(difference == 0, 0.0, difference / size)


def _difference(actual: Tensor, expected: Tensor) -> Tensor:
    actual = actual.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    distance = (actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return distance.masked_fill(same, 0.0)


def _describe_failures(excess: Tensor) -> tuple[tuple[int, ...], str]:
    """The position at which an error is the largest multiple of its tolerance, and the spread."""
    wrong = (excess > 1).nonzero()
    worst = tuple(int(index) for index in torch.unravel_index(excess.argmax().cpu(), excess.shape))
    return worst, (
        f"{len(wrong)} of {excess.numel()} rows are wrong, all within "
        f"{wrong.amin(0).tolist()}..{wrong.amax(0).tolist()}; the worst is {list(worst)}"
    )


def assert_rows_close(actual: Tensor, expected: Tensor) -> float:
    """Holds every row to the tolerance of `actual`'s dtype, and returns the worst error."""
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if actual.numel() == 0:
        return 0.0
    tolerance = ROW_TOLERANCE[actual.dtype]
    errors = row_errors(actual, expected)
    worst_error = errors.max().item()
    if not worst_error <= tolerance:
        row, spread = _describe_failures(errors / tolerance)
        feature = int(_difference(actual[row], expected[row]).argmax())
        raise AssertionError(
            f"output: {spread}, with relative error {worst_error:.3g} > {tolerance:g}: feature "
            f"{feature} is {actual[row][feature].item():.6g}, "
            f"expected {expected[row][feature].item():.6g}"
        )
    return worst_error


def assert_only_rounding_error(actual: Tensor, expected: Tensor) -> None:
    """Holds the root mean square of the rows' errors to what two roundings to nearest cause.

    A row's tolerance must allow for the unluckiest row, and so passes a small error in all of them.
    """
    has_size = expected.nan_to_num(0.0, 0.0, 0.0).norm(dim=-1) > 0
    errors = row_errors(actual, expected)[has_size]
    if len(errors) == 0:
        return
    # Rows share their V, so 5% of chance remains however many there are.
    margin = 1.05 + 1 / math.sqrt(len(errors))
    limit = margin * _TWO_ROUNDINGS * torch.finfo(actual.dtype).eps
    error = errors.square().mean().sqrt().item()
    assert error <= limit, (
        f"output: {len(errors)} rows have a root mean square error of {error:.3g} > {limit:.3g}"
    )


def assert_lse_close(actual: Tensor, expected: Tensor) -> None:
    assert actual.dtype == torch.float32, f"the LSE is {actual.dtype}"
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    size = expected.nan_to_num(0.0, 0.0, 0.0).abs()
    excess = _difference(actual, expected) / (LSE_TOLERANCE + LSE_RELATIVE_TOLERANCE * size)
    if (excess > 1).any():
        row, spread = _describe_failures(excess)
        raise AssertionError(
            f"LSE: {spread}, which is {actual[row].item():.9g}, expected {expected[row].item():.9g}"
        )


def check(
    inputs: Inputs, out: Tensor, lse: Tensor | None = None, rows: Tensor | None = None
) -> float:
    """Checks a whole result, or only its `rows`, against float64. Returns the worst row error."""
    expected = oracle(inputs, rows)
    chosen = slice(None) if rows is None else rows
    worst_error = assert_rows_close(out[..., chosen, :], expected.out)
    if lse is not None:
        assert_lse_close(lse[..., chosen], expected.lse)
    return worst_error
