"""`python -m b200_attn tune`: finds the fastest of the alternative kernels, and stores the choice.

Each candidate has a child process of its own. The clock may drift from one child to the next, so
each times SDPA too, and candidates are compared by their speed over SDPA's.
"""

import importlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from b200_attn import _scope
from b200_attn._cli import bench, child, timing
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._selfcheck import probes, stress

SHAPE = bench.WAN
ROUNDS = 5
MIN_GAIN = 1.02  # over the default, for an alternative to be chosen


@dataclass(frozen=True)
class Timing:
    """Milliseconds for a call, in each round."""

    own: list[float]
    sdpa: list[float]

    @property
    def speed_ups(self) -> list[float]:
        return [sdpa / own for own, sdpa in zip(self.own, self.sdpa, strict=True)]

    @property
    def speed_up(self) -> float:
        return statistics.median(self.speed_ups)

    def clearly_beats(self, other: "Timing") -> bool:
        """By a margin, and even in its worst round against the other's best."""
        is_apart = min(self.speed_ups) > max(other.speed_ups)
        return is_apart and self.speed_up >= MIN_GAIN * other.speed_up


def tune(device: torch.device, dtype: torch.dtype, timeout: float) -> bool:
    """Prints a table as it goes. Returns whether every candidate passed and a choice was stored."""
    gpu = devices.supported_gpu(device)
    print(f"{SHAPE.name}, in {table.dtype_name(dtype)}: B,H,Lq,Lk,D = {SHAPE.sizes}")
    print(f"{'candidate':<18}{'ms':>8}{'TFLOP/s':>9}{'SDPA ms':>9}  speed-up (range)", flush=True)
    results = {}
    for variant in _candidates(gpu.arch, dtype):
        results[variant.tuning] = _in_a_child(_try_candidate, device, variant, timeout=timeout)
        _print_row(table.TUNING_NAMES[variant.tuning], results[variant.tuning], "FAILED")
    if importlib.util.find_spec("flash_attn") is not None:
        _print_row("FA4", _in_a_child(_try_fa4, device, dtype, timeout=timeout), "left out")
    print()

    timings = {tuning: each for tuning, each in results.items() if isinstance(each, Timing)}
    if any(isinstance(each, child.Failure) and each.is_out_of_memory for each in results.values()):
        print("Nothing is stored, since memory ran out. Run this again when the GPU is free.")
        return False
    return _store_the_winner(gpu, dtype, timings) and len(timings) == len(results)


def winner(timings: Mapping[int, Timing]) -> int | None:
    """The default, unless another is clearly faster. `timings` has those that passed, by tuning."""
    default = timings.get(table.DEFAULT)
    contenders = [
        tuning
        for tuning, each in timings.items()
        if default is None or each is default or each.clearly_beats(default)
    ]
    return max(contenders, key=lambda tuning: timings[tuning].speed_up, default=None)


def _candidates(arch: int, dtype: torch.dtype) -> list[table.Features]:
    kind = dtype, SHAPE.head_dim, table.Masking.NONE
    variants = table.variants_of(arch).values()
    return [each for each in variants if each[:3] == kind and each.precision == _scope.EXACT]


def _in_a_child(
    work: Callable[..., Iterator[probes.Result | Timing]], *arguments: object, timeout: float
) -> Timing | child.Failure:
    """The child's timing, if nothing went wrong before or after it."""
    messages = list(child.run(work, *arguments, timeout=timeout))
    for message in messages:
        if isinstance(message, child.Failure):
            return message
        if isinstance(message, probes.Result) and not message.passed:
            return child.Failure(f"wrong in {message}")
    return next(message for message in messages if isinstance(message, Timing))


def _try_candidate(
    device: torch.device, variant: table.Features
) -> Iterator[probes.Result | Timing]:
    """Runs in the child: the self-check's calls, the timing, and a last check while it is hot."""
    for result in _self_check(device, variant):
        yield result
        if not result.passed:
            return
    inputs = SHAPE.tensors(device, variant.dtype)
    name = "the timed call, before and after"
    probe = probes.Probe(name, inputs[0], inputs[1], inputs[2], tuning=variant.tuning)
    before = probes.call(probe)
    yield _time_beside_sdpa(lambda: probes.call(probe, with_lse=False), inputs)
    yield stress.run(probe, before)


def _self_check(device: torch.device, variant: table.Features) -> Iterator[probes.Result]:
    yield from map(probes.run, probes.probes(device, variant))
    yield stress.run(stress.probe(device, variant))


def _try_fa4(device: torch.device, dtype: torch.dtype) -> Iterator[Timing]:
    """Runs in a child of its own, so that no fault of its is laid on a candidate."""
    attend = importlib.import_module("flash_attn.cute").flash_attn_func
    inputs = SHAPE.tensors(device, dtype)
    query, key, value = (each.transpose(1, 2) for each in inputs)
    yield _time_beside_sdpa(lambda: attend(query, key, value), inputs)


def _time_beside_sdpa(run: Callable[[], object], inputs: list[torch.Tensor]) -> Timing:
    contenders = {"own": run, "sdpa": lambda: _scope.stock_sdpa(*inputs)}
    return Timing(**timing.readings(contenders, rounds=ROUNDS))


def _print_row(name: str, result: Timing | child.Failure, if_failed: str) -> None:
    if isinstance(result, child.Failure):
        cells = f"{'not timed' if result.is_out_of_memory else if_failed}: {result.cause}"
    else:
        own, sdpa = statistics.median(result.own), statistics.median(result.sdpa)
        cells = (
            f"{own:>8.2f}{SHAPE.tflops(own):>9.0f}{sdpa:>9.2f}{result.speed_up:>9.3f}x "
            f"({min(result.speed_ups):.3f} to {max(result.speed_ups):.3f})"
        )
    print(f"{name:<18}{cells}", flush=True)


def _store_the_winner(gpu: devices.Gpu, dtype: torch.dtype, timings: Mapping[int, Timing]) -> bool:
    tuning, path = winner(timings), tuning_file.path(gpu, dtype)
    try:
        if tuning is None:
            print("No candidate passed, so none is chosen. Please report this.")
            path.unlink(missing_ok=True)
            return False
        print(f"Chosen for {table.dtype_name(dtype)}: {table.TUNING_NAMES[tuning]}.")
        if tuning == table.DEFAULT:
            print("No other candidate is clearly faster.")
        if timings[tuning].speed_up < 1:
            print("SDPA is faster still.")
        tuning_file.store(gpu, dtype, tuning)
    except OSError as error:
        print(f"{path} cannot be written, so nothing changes: {error}")
        print("Set XDG_CACHE_HOME to a folder that can, here and where the model runs.")
        return False
    print(f"Stored in {path}, for processes that start from now on.")
    return True
