"""Checks each Blackwell kernel against float64, and races it, before the process relies on it.

An exact kernel stands in for SDPA, and an 8-bit kernel for the exact one. Each gives its calls back
if it cannot be used.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from b200_attn import _scope, _sol, _warnings
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._kernels.extension import _C
from b200_attn._selfcheck import errors, probes, race, stress

SWITCH = "B200_ATTN_SELF_CHECK"  # "0" for no GPU, "1" for every GPU, and otherwise for Blackwell
FIRST_BLACKWELL = 100


class Clearance(NamedTuple):
    reason: str | None  # why no kernel may be launched
    in_eight_bits: bool = False  # whether the plan may be asked for them


@dataclass(frozen=True)
class _Verdict:
    fault: str | None = None
    is_context_lost: bool = False
    is_slower: bool = False  # than SDPA
    is_pointless: bool = False  # it has 8 bits, and is slower than the exact kernel


class Admission:
    """All that a process has learnt of one GPU. Variants are named by their index in the table."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tunings: dict[torch.dtype, int] = {}  # as `tune` has stored them
        self.is_checked = False
        if not isinstance(gpu := devices.find_gpu(device), str):  # or the launch says what is wrong
            self._gpu = gpu
            self.tunings = {dtype: tuning_file.preferred(gpu, dtype) for dtype in table.DTYPES}
            by_default = gpu.arch >= FIRST_BLACKWELL
            self.is_checked = {"0": False, "1": True}.get(os.environ.get(SWITCH, ""), by_default)
        self.clearances: dict[tuple[table.Needs, str], Clearance] = {}  # those that are final
        self.slower: dict[int, int] = {}  # than SDPA, each with the variant that lost the race
        self.admitted: set[int] = set()
        self._barred: set[int] = set()  # 8-bit ones, which share little code with the exact ones
        self._failure: str | None = None  # the exact ones share theirs, so one condemns all
        self._backward_failures: dict[table.Needs, str | None] = {}  # of those that were checked
        self._lock = threading.Lock()

    def choose(
        self,
        arguments: tuple[Any, ...],
        tuning: int,
        eight_bits: bool,
        pinned: bool,
        sol: _sol.Setting | None = None,
    ) -> int:
        """The variant that a launch with these arguments would run."""
        gpu = self._gpu
        return _C.choose_kernel(
            gpu.arch,
            gpu.sm_count,
            *arguments,
            tuning,
            eight_bits,
            pinned,
            None,
            sol,
        )

    def clear(self, needs: table.Needs, precision: str) -> Clearance:
        """The first time, it checks every variant that such a call can get, at any size."""
        wants_eight_bits = precision == _scope.EIGHT_BIT
        if not self.is_checked or needs[0] not in table.DTYPES or needs[1] not in table.HEAD_DIMS:
            return Clearance(None, wants_eight_bits)
        arch, tuning = self._gpu.arch, self.tunings[needs[0]]
        with self._lock:
            default, narrow, tuned = (
                table.choose(arch, needs, each) for each in (table.DEFAULT, table.NARROW, tuning)
            )
            tuning = table.VARIANTS[tuned].tuning  # the default, if no such call suits the other
            for variant in (default, narrow, tuned):
                if reason := self._failure or self._admit(variant):
                    return Clearance(reason)
            if default in self.slower:  # a narrow variant has no race of its own
                self.slower[narrow] = default

            eight_bit = table.choose_eight_bit(arch, needs) if wants_eight_bits else None
            if eight_bit is not None and (obstacle := self._admit(eight_bit, tuning)):
                if self._failure is None:  # and the next call tries again
                    _warnings.warn_once(
                        f"b200_attn is using the exact kernel, and not 8 bits: {obstacle}"
                    )
                return Clearance(self._failure)
            is_allowed = eight_bit is not None and eight_bit not in self._barred
            return self.clearances.setdefault((needs, precision), Clearance(None, is_allowed))

    def clear_backward(self, needs: table.Needs) -> str | None:
        """Why no such call may be served if it needs a gradient. The first time, it checks some."""
        if not self.is_checked:
            return None
        if reason := (
            self.clearances.get((needs, _scope.EXACT)) or self.clear(needs, _scope.EXACT)
        )[0]:
            return reason
        with self._lock:
            if needs not in self._backward_failures:
                variant = table.VARIANTS[table.choose(self._gpu.arch, needs, table.DEFAULT)]
                verdict = self._judge(functools.partial(_examine_backward, self.device, variant))
                if isinstance(verdict, str):
                    return verdict
                self._backward_failures[needs] = (
                    verdict.fault and "the gradients failed their self-check"
                )
                if verdict.fault is not None:
                    consequence = "From now on PyTorch gets such calls where they need a gradient."
                    self._warn("the gradients", verdict, consequence)
            return self._backward_failures[needs]

    def _judge(self, examine: Callable[[], _Verdict]) -> _Verdict | str:
        """The verdict, or why there can be none for now."""
        if _is_capturing(self.device):
            return "the kernel's self-check cannot run during graph capture; warm up first"
        errors.wait_for(self.device)  # an error of the caller's earlier work is not the kernel's
        # A new thread is free of the caller's autocast, dispatch modes and tracing.
        with ThreadPoolExecutor(max_workers=1) as pool:
            verdict = pool.submit(_reach_verdict, self.device, examine).result()
        return verdict or "there is too little free memory for the kernel's self-check"

    def _admit(self, variant: int, rival_tuning: int = table.DEFAULT) -> str | None:
        """Why a variant must not be used, if so. An 8-bit one may be barred instead.

        `rival_tuning` is that of the exact kernel that an 8-bit one races.
        """
        if variant in self.admitted or variant in self._barred:
            return None
        features = table.VARIANTS[variant]
        verdict = self._judge(functools.partial(_examine, self.device, features, rival_tuning))
        if isinstance(verdict, str):
            return verdict
        if verdict.fault is not None:
            self._withdraw(variant, verdict)
            return self._failure
        if verdict.is_pointless:
            self._barred.add(variant)
            _warnings.warn(
                f"b200_attn: on this GPU {table.name(variant)} was slower than the exact kernel, "
                "which now gets its calls."
            )
            return None
        if verdict.is_slower:
            self.slower[variant] = variant
        self.admitted.add(variant)
        return None

    def _withdraw(self, variant: int, verdict: _Verdict) -> None:
        """Ends the use of a faulty variant, and of all that share its code."""
        self.clearances.clear()
        if verdict.is_context_lost or table.VARIANTS[variant].precision == _scope.EXACT:
            self._failure = f"{table.name(variant)} failed its self-check"
            consequence = "From now on this process uses PyTorch's SDPA on that GPU."
        else:
            variants = table.VARIANTS.items()
            self._barred.update(index for index, each in variants if each.precision != _scope.EXACT)
            consequence = (
                "From now on the exact kernels get this process's 8-bit calls on that GPU."
            )
        self._warn(table.name(variant), verdict, consequence)

    def _warn(self, culprit: str, verdict: _Verdict, consequence: str) -> None:
        if verdict.is_context_lost:
            consequence = (
                "CUDA now refuses all work in this process, so it must be restarted, without "
                "b200_attn."
            )
        _warnings.warn(
            f"b200_attn: KERNEL SELF-CHECK FAILED for {culprit} on {self.device} "
            f"({verdict.fault}). {consequence} Please report this, with the output of "
            "`python -m b200_attn check`.",
            RuntimeWarning,
        )


of = functools.cache(Admission)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _reach_verdict(device: torch.device, examine: Callable[[], _Verdict]) -> _Verdict | None:
    """None if memory ran out. That says nothing of the kernel, so the next call checks again."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # for this thread alone
        return examine()
    except RuntimeError as error:
        if errors.is_out_of_memory(error):
            return None
        return _Verdict(str(error).strip().partition("\n")[0], errors.is_context_lost())


def _examine(device: torch.device, variant: table.Features, rival_tuning: int) -> _Verdict:
    # The largest call comes first, so that little time is lost where memory is short.
    probe = stress.probe(device, variant)
    if not (result := stress.run(probe)).passed:
        return _Verdict(str(result))
    # No call of SDPA has a block mask, and so gets a sparse variant. No long one gets a narrow one.
    is_raced = variant.masking is not table.Masking.SPARSE and variant.tuning != table.NARROW
    outcome = race.against_sdpa(probe) if is_raced else None
    is_pointless = (
        variant.precision == _scope.EIGHT_BIT and race.against_exact(probe, rival_tuning).is_lost
    )
    for probe in probes.probes(device, variant):
        if not (result := probes.run(probe)).passed:
            return _Verdict(str(result))
    return _Verdict(is_slower=outcome is not None and outcome.is_lost, is_pointless=is_pointless)


def _examine_backward(device: torch.device, variant: table.Features) -> _Verdict:
    for name, error in probes.gradient_errors(device, variant):
        if not error <= probes.ROW_TOLERANCE[variant.dtype]:
            return _Verdict(f"{name}: error {error:.1e}")
    return _Verdict()
