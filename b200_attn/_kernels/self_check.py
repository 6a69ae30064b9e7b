"""Checks each Blackwell kernel against float64, and races it, before the process relies on it.

An exact kernel stands in for SDPA, and an 8-bit kernel for the exact one. Each gives its calls back
if it cannot be used.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from b200_attn import _precision, _warnings
from b200_attn._kernels import choice, devices, errors, load, probes, race, table

SWITCH = "B200_ATTN_SELF_CHECK"  # "0" for no GPU, "1" for every GPU, and otherwise for Blackwell
FIRST_BLACKWELL = 100


@dataclass(frozen=True)
class _Verdict:
    fault: str | None = None
    is_context_lost: bool = False
    is_slower: bool = False  # than SDPA
    is_pointless: bool = False  # it has 8 bits, and is slower than the exact kernel


_lock = threading.Lock()
# The variants that may be used, by their index, and those of them that lost their race.
_admitted: set[tuple[torch.device, int]] = set()
_slower: set[tuple[torch.device, int]] = set()
# The needs for which every variant that can run may be used, and the tuning to launch them with.
_cleared: dict[tuple[torch.device, table.Needs], int] = {}
# The variants share their code, so one that fails condemns all on that GPU.
_failures: dict[torch.device, str] = {}
# The needs for which it is settled whether a call may ask for 8 bits.
_eight_bits_allowed: dict[tuple[torch.device, table.Needs], bool] = {}
# The 8-bit variants that failed, or lost to the exact kernel. That one shares little of their code.
_barred: set[tuple[torch.device, int]] = set()


def clearance(device: torch.device, needs: table.Needs) -> int | str:
    """The tuning to launch such a call with, or why it must not be launched.

    The first time, it checks the variants that the call can get.
    """
    if (tuning := _cleared.get((device, needs))) is not None:
        return tuning
    gpu = devices.find_gpu(device)
    if isinstance(gpu, str) or needs[0] not in table.DTYPES or needs[1] not in table.HEAD_DIMS:
        return table.DEFAULT  # there is no kernel to check, and the launch will say what is wrong
    with _lock:
        if device in _failures:
            return _failures[device]
        preferred = table.choose(gpu.arch, needs, choice.preferred(gpu, needs[0]))
        for variant in table.choices(gpu.arch, needs, table.VARIANTS[preferred].tuning):
            if (reason := _admit(device, variant)) is not None:
                return reason
        tuning = _cleared[device, needs] = table.VARIANTS[preferred].tuning
    return tuning


def allows_eight_bits(device: torch.device, needs: table.Needs) -> bool:
    """Whether a call that has its clearance may ask the plan for 8 bits.

    The first time, it checks the 8-bit variant that the call can get.
    """
    if (is_allowed := _eight_bits_allowed.get((device, needs))) is not None:
        return is_allowed
    gpu = devices.find_gpu(device)
    if isinstance(gpu, str) or needs[0] not in table.DTYPES or needs[1] not in table.HEAD_DIMS:
        return False
    variant = table.choose_eight_bit(gpu.arch, needs)
    with _lock:
        if variant is not None and (device, variant) not in _barred:
            tuning = _cleared.get((device, needs), table.DEFAULT)
            if (obstacle := _admit(device, variant, tuning)) is not None:
                if device not in _failures:
                    _warnings.warn_once(
                        f"b200_attn is using the exact kernel, and not 8 bits: {obstacle}"
                    )
                return False  # and the next call tries again
        is_allowed = variant is not None and (device, variant) not in _barred
        _eight_bits_allowed[device, needs] = is_allowed
    return is_allowed


def allowed_wish(
    device: torch.device, needs: table.Needs, fields: tuple[Any, ...] | None
) -> table.Wish | None:
    """The wish with these fields, if the gate would pass it on to the plan."""
    return table.Wish(*fields) if fields and allows_eight_bits(device, needs) else None


def objection(
    device: torch.device, needs: table.Needs, precision: str = _precision.EXACT
) -> str | None:
    """Why no kernel may be launched for such a call. It runs every check that the gate would."""
    found = clearance(device, needs)
    if precision == _precision.EIGHT_BIT and not isinstance(found, str):
        allows_eight_bits(device, needs)
        return _failures.get(device)
    return found if isinstance(found, str) else None


def slower_variant(
    device: torch.device, needs: table.Needs, tuning: int, is_causal: bool, wish: table.Wish | None
) -> int | None:
    """The variant that a long call with this clearance gets, if it lost its race against SDPA."""
    if not _slower:  # the usual case, kept short
        return None
    variant = table.choose(devices.supported_gpu(device).arch, needs, tuning, is_causal, wish=wish)
    return variant if (device, variant) in _slower else None


def _admit(device: torch.device, variant: int, rival_tuning: int = table.DEFAULT) -> str | None:
    """Why a variant must not be used, if so. An 8-bit one may be barred instead.

    `rival_tuning` is that of the exact kernel that an 8-bit one races.
    """
    if (device, variant) in _admitted:
        return None
    verdict = _Verdict()
    if _is_wanted(table.KERNELS[variant].arch):
        if _is_capturing(device):
            return "the kernel's self-check cannot run during graph capture; warm up first"
        errors.wait_for(device)  # an error of the caller's earlier work is not the kernel's
        # A new thread is free of the caller's autocast, dispatch modes and tracing.
        with ThreadPoolExecutor(max_workers=1) as pool:
            found = pool.submit(
                _reach_verdict, device, table.VARIANTS[variant], rival_tuning
            ).result()
        if found is None:
            return "there is too little free memory for the kernel's self-check"
        verdict = found
    if verdict.fault is not None:
        if table.VARIANTS[variant].precision == _precision.EXACT or verdict.is_context_lost:
            return _condemn(device, table.name(variant), verdict)
        _bar_eight_bits(device, table.name(variant), verdict)
        return None
    if verdict.is_pointless:
        _barred.add((device, variant))
        _warnings.warn(
            f"b200_attn: on this GPU {table.name(variant)} was slower than the exact kernel, "
            "which now gets its calls.",
            UserWarning,
        )
        return None
    if verdict.is_slower:
        _slower.add((device, variant))
    _admitted.add((device, variant))
    return None


def _is_wanted(arch: int) -> bool:
    return {"0": False, "1": True}.get(os.environ.get(SWITCH, ""), arch >= FIRST_BLACKWELL)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _reach_verdict(
    device: torch.device, variant: table.Features, rival_tuning: int
) -> _Verdict | None:
    """None if memory ran out. That says nothing of the kernel, so the next call checks again."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # for this thread alone
        return _examine(device, variant, rival_tuning)
    except RuntimeError as error:
        if errors.is_out_of_memory(error):
            return None
        return _Verdict(str(error).strip().partition("\n")[0], errors.is_context_lost())


def _examine(device: torch.device, variant: table.Features, rival_tuning: int) -> _Verdict:
    # The largest call comes first, so that little time is lost where memory is short.
    probe = load.probe(device, variant)
    if not (result := load.run(probe)).passed:
        return _Verdict(str(result))
    # No call of SDPA has a block mask, and so gets a sparse variant. No long one gets a narrow one.
    is_raced = variant.masking is not table.Masking.SPARSE and variant.tuning != table.NARROW
    outcome = race.against_sdpa(probe) if is_raced else None
    is_pointless = (
        variant.precision == _precision.EIGHT_BIT
        and race.against_exact(probe, rival_tuning).is_lost
    )
    for probe in probes.probes(device, variant):
        if not (result := probes.run(probe)).passed:
            return _Verdict(str(result))
    return _Verdict(is_slower=outcome is not None and outcome.is_lost, is_pointless=is_pointless)


def _condemn(device: torch.device, kernel: str, verdict: _Verdict) -> str:
    _failures[device] = f"{kernel} failed its self-check"
    for entry in [entry for entry in _cleared if entry[0] == device]:
        del _cleared[entry]
    if verdict.is_context_lost:
        consequence = (
            "CUDA now refuses all work in this process, so it must be restarted, without b200_attn."
        )
    else:
        consequence = "From now on this process uses PyTorch's SDPA on that GPU."
    _warn_of_failure(device, kernel, verdict, consequence)
    return _failures[device]


def _bar_eight_bits(device: torch.device, kernel: str, verdict: _Verdict) -> None:
    """The 8-bit variants share their code too."""
    for index, variant in table.VARIANTS.items():
        if variant.precision == _precision.EIGHT_BIT:
            _barred.add((device, index))
    for entry in [entry for entry in _eight_bits_allowed if entry[0] == device]:
        _eight_bits_allowed[entry] = False
    consequence = "From now on the exact kernels get this process's 8-bit calls on that GPU."
    _warn_of_failure(device, kernel, verdict, consequence)


def _warn_of_failure(
    device: torch.device, kernel: str, verdict: _Verdict, consequence: str
) -> None:
    _warnings.warn(
        f"b200_attn: KERNEL SELF-CHECK FAILED for {kernel} on {device} ({verdict.fault}). "
        f"{consequence} Please report this, with the output of `python -m b200_attn check`.",
        RuntimeWarning,
    )
