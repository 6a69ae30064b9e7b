"""`python -m b200_attn check`: every kernel variant against float64, and against SDPA's speed.

The kernels run in a child process, which is replaced after an error, so that a trap or a hang in
one variant costs neither the report nor the others' results.
"""

import contextlib
import platform
import time
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

import b200_attn
from b200_attn import _scope
from b200_attn._cli import child
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._kernels.extension import _C
from b200_attn._selfcheck import admission, probes, race, stress

# The longest that a sound build may take, over SDPA's time. On an H200 it takes about 0.85. No
# Blackwell GPU has been timed, and SDPA is stronger there, so that limit only catches the gross.
HOPPER_TIME_LIMIT = 1.2
BLACKWELL_TIME_LIMIT = 1.5
# An 8-bit variant has the same limits over the exact kernel's time.

_REMARK = "  <- "

Line = tuple[str, bool]  # of the report, and whether what it tells of has passed


def environment(device: torch.device) -> str:
    architectures = ", ".join(f"sm_{arch}a" for arch in table.ARCHITECTURES)
    toolkit = devices.cuda_release(_C.CUDA_VERSION)
    driver = _C.driver_version()
    gpu = devices.find_gpu(device)
    facts = {
        "b200_attn": b200_attn.__version__,
        "kernels": f"{architectures}; CUDA {toolkit}; {table.build_digest()}",
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "driver": f"for CUDA {devices.cuda_release(driver)}" if driver else "none",
        "GPU": gpu if isinstance(gpu, str) else f"{gpu.name}, sm_{gpu.arch}, {gpu.sm_count} SMs",
    }
    if not isinstance(gpu, str):
        facts["tuning"] = ", ".join(
            f"{table.TUNING_NAMES[tuning_file.preferred(gpu, dtype)]} for {table.dtype_name(dtype)}"
            for dtype in table.DTYPES
        )
    return "\n".join(f"{name:<10} {fact}" for name, fact in facts.items())


def check_all(device: torch.device, timeout: float, verbose: bool = False) -> bool:
    """Prints a report as it goes, and returns whether every variant passed.

    Unless `verbose`, it tells only of the variants that need a look.
    """
    arch = devices.supported_gpu(device).arch
    indices = list(table.variants_of(arch))
    verdicts: list[bool] = []
    with tqdm(total=len(indices), unit="variant", leave=False, disable=None) as progress:
        while pending := [table.VARIANTS[index] for index in indices[len(verdicts) :]]:
            for passed, lines in _until_an_error(device, pending, timeout):
                if shown := [line for line in lines if verbose or not passed or _REMARK in line]:
                    title = (
                        f"{'ok' if passed else 'FAILED':<6} {table.name(indices[len(verdicts)])}"
                    )
                    progress.write("\n         ".join([title, *shown]))
                verdicts.append(passed)
                progress.update()
    if verbose or not all(verdicts):
        print(f"\n{_limits(arch)}\n")
    hint = "" if verbose else " --verbose shows each one's errors and times."
    print(f"{sum(verdicts)} of {len(verdicts)} variants passed.{hint}")
    return all(verdicts)


def _limits(arch: int) -> str:
    rows = " and ".join(
        f"{tolerance:.1e} in {table.dtype_name(dtype)}"
        for dtype, tolerance in probes.ROW_TOLERANCE.items()
    )
    limits = (
        f"Tolerances against float64: {rows} for the relative error of any row,\n"
        f"and {probes.LSE_TOLERANCE:.1e} for its LSE. Two runs must give the same bits, and a "
        f"variant may take {_time_limit(arch):g} times as long as SDPA."
    )
    if all(each.precision == _scope.EXACT for each in table.variants_of(arch).values()):
        return limits
    mean, smooth, sharp = (
        f"{each.row:g} and {each.lse:g}"
        for each in (probes.MEAN_TOLERANCE, probes.SMOOTH_TOLERANCE, probes.SHARP_TOLERANCE)
    )
    return (
        f"{limits}\nAn 8-bit variant is timed beside the exact kernel. Its tolerances are\n"
        f"{smooth}, but {mean} with a mean in v, and {sharp} for climbing or peaked scores."
    )


def _time_limit(arch: int) -> float:
    return BLACKWELL_TIME_LIMIT if arch >= admission.FIRST_BLACKWELL else HOPPER_TIME_LIMIT


def _until_an_error(
    device: torch.device, variants: Sequence[table.Features], timeout: float
) -> Iterator[tuple[bool, list[str]]]:
    """Each variant's verdict and report, from one child process."""
    lines: list[str] = []
    with contextlib.closing(child.run(_check_each, device, variants, timeout=timeout)) as messages:
        for message in messages:
            if isinstance(message, str):
                lines.append(message)
            elif isinstance(message, child.Failure):
                yield False, [*lines, message.cause]
                return
            else:
                yield message, lines
                if not (variants := variants[1:]):
                    return
                lines = []


def _check_each(device: torch.device, variants: Sequence[table.Features]) -> Iterator[str | bool]:
    """Runs in the child. For each variant, the lines of its report and then whether it passed."""
    for variant in variants:
        all_passed = True
        for line, passed in _report(device, variant):
            yield line
            all_passed = all_passed and passed
        yield all_passed


def _report(device: torch.device, variant: table.Features) -> Iterator[Line]:
    """The steps of the self-check, and what they cost."""
    torch.zeros(1, device=device)  # a process that comes to the self-check has its context already
    torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    yield from (_accuracy(probes.run(each)) for each in probes.probes(device, variant))
    probe = stress.probe(device, variant)
    yield _accuracy(stress.run(probe))
    limit = _time_limit(devices.supported_gpu(device).arch)
    if variant.precision == _scope.EXACT:
        yield _speed(race.against_sdpa(probe), limit, "`python -m b200_attn tune` may help")
    else:
        yield _speed(race.against_exact(probe), limit, "the self-check would set it aside")
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated(device)
    yield f"this self-check took {seconds:.2f} s and {peak / 2**20:.0f} MiB", True


def _accuracy(result: probes.Result) -> Line:
    return str(result) if result.passed else f"{result}{_REMARK}WRONG", result.passed


def _speed(outcome: race.Outcome | None, limit: float, if_lost: str) -> Line:
    if outcome is None:
        return "not timed, since SDPA has no fused kernel that runs here", True
    if outcome.at_least > limit:
        return f"{outcome}{_REMARK}TOO SLOW", False
    if outcome.at_most > limit:
        return f"{outcome}{_REMARK}this settles nothing: is the GPU busy?", True
    return f"{outcome}{_REMARK}{if_lost}" if outcome.is_lost else str(outcome), True
