"""Makes the CPU pass for a supported GPU, so that routing can be tested without one.

The op's own C++ checks, copies and allocates. Only the launch is replaced, by the oracle, so
nothing that passes here says anything about a kernel.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest

import b200_attn
from b200_attn import _C, _stats, _warnings
from b200_attn._kernels import choice, devices, launch, load, race, self_check, table, tallies
from b200_attn._patch import foreign, hints
from b200_attn._pattern import Pattern
from b200_attn._routing import repeats
from tests.support.oracle import Inputs, oracle
from tests.support.plan import PRECISIONS, plan


def launched_inputs(query, key, value, mask, causal, scale, pattern):
    """The arguments of a launch, as the oracle takes them."""
    fields = (pattern or Pattern())._asdict()
    block_size = fields.pop("block_rows"), fields.pop("block_keys")
    return Inputs(query, key, value, mask, causal, scale, True, block_size=block_size, **fields)


def _with_safe_offsets(inputs):
    if inputs.cu_seq_q is None:
        return inputs
    cu_seq_q = inputs.cu_seq_q.clamp(0, inputs.query.size(2)).cummax(0).values
    return replace(inputs, cu_seq_q=cu_seq_q, cu_seq_k=inputs.cu_seq_k.clamp(0, inputs.key.size(2)))


class Preferences(NamedTuple):
    tuning: int = 0
    precision: int = 0
    pinned: bool = False
    least_density: float | None = None
    tally: int | None = None


@dataclass
class SimulatedGpu:
    arch: int = 90
    sm_count: int = 4
    launches: list[Inputs] = field(default_factory=list)  # what each launch was given
    kernels: list[str] = field(default_factory=list)  # and the name of the kernel that it chose
    times: dict[str, float] = field(default_factory=dict)  # over SDPA's, where not 1, by kernel
    is_pinned: bool = False  # whether a call that is too small to pay gets 8 bits all the same
    computes: bool = True  # or the results are left unwritten, which suits a long call
    is_too_sparse: bool = False  # what a fork finds. The real choice is tested in the interpreter.
    tallies: list[list[int]] = field(default_factory=lambda: [[0, 0] for _ in range(_C.TALLIES)])

    def install(self, monkeypatch):
        monkeypatch.setattr(devices, "find_gpu", self.find_gpu)
        monkeypatch.setattr(launch, "_forward", self.forward)
        monkeypatch.setattr(tallies, "_fetch", lambda device: self.tallies)
        monkeypatch.setattr(_stats, "_runs_at_reset", {})
        monkeypatch.setattr(race, "compare", self.race)
        monkeypatch.setattr(load, "HEADS", 2)  # the oracle would take seconds at video size
        monkeypatch.setattr(load, "KEYS", 200)

    def race(self, ours, theirs, limit=race.CLEARLY_SLOWER):
        """It follows the call of video size, and then the first call of a rival that is ours."""
        *_, before, last = self.kernels
        ratio = self.times.get(last, 1.0)
        if limit == race.NO_GAIN:
            ratio = self.times.get(before, 1.0) / ratio
        return race.Outcome(ratio, ratio, limit=limit)

    def find_gpu(self, device):
        return devices.Gpu("simulated", self.arch, self.sm_count)

    def spoil(self, inputs, out, lse):
        """Replace this to make the kernel misbehave."""

    def forward(self, query, key, value, mask, causal, scale, with_lse, *rest):
        """`rest` is the op's other arguments: a `Pattern`'s fields, and `Preferences`."""
        pattern = Pattern(*rest[: len(Pattern._fields)])
        preferences = Preferences(*rest[len(Pattern._fields) :])
        if self.is_pinned and preferences.precision == PRECISIONS["8bit"]:
            preferences = preferences._replace(pinned=True)
        arguments = query, key, value, mask, causal, scale, with_lse, *pattern, *preferences[:-1]
        planned = plan(*arguments, arch=self.arch, sm_count=self.sm_count)
        tensors, out, lse = (planned.query, planned.key, planned.value), planned.out, planned.lse
        inputs = launched_inputs(*tensors, mask, causal, scale, pattern)
        self.launches.append(inputs)
        self.kernels.append(table.KERNELS[planned.kernel].name)
        if preferences.tally is not None and "_8bit" in self.kernels[-1]:
            self.tallies[preferences.tally][self.is_too_sparse] += 1
        if self.computes and out.numel() and key.numel():
            expected = oracle(_with_safe_offsets(inputs))
            out.copy_(expected.out)
            if with_lse:
                lse.copy_(expected.lse)
        self.spoil(inputs, out, lse)
        return out, lse, planned.copies, planned.kernel

    def precisions_of(self, function, *args, **kwargs):
        """Calls a function, and gives the precision of each kernel that it launched."""
        self.kernels.clear()
        function(*args, **kwargs)
        return ["8bit" if "_8bit" in name else "exact" for name in self.kernels]


def as_in_a_new_process(monkeypatch):
    """Forgets the counts, warnings, decisions and self-checks so far, and the tuning."""
    monkeypatch.setattr(_warnings, "_given", set())
    monkeypatch.setattr(repeats, "_query_shapes", set())
    monkeypatch.setattr(repeats, "_signatures", {})
    monkeypatch.setattr(hints, "was_patched", False)
    monkeypatch.setattr(hints, "were_libraries_patched", False)
    monkeypatch.setattr(foreign, "_passing_on", set())
    monkeypatch.setattr(choice, "preferred", functools.cache(choice.preferred.__wrapped__))
    monkeypatch.setattr(self_check, "_admitted", set())
    monkeypatch.setattr(self_check, "_slower", set())
    monkeypatch.setattr(self_check, "_cleared", {})
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(self_check, "_eight_bits_allowed", {})
    monkeypatch.setattr(self_check, "_barred", set())
    b200_attn.stats(reset=True)


@pytest.fixture
def fresh_state(monkeypatch, tmp_path):
    """A new process, of a user who has not run `tune`."""
    as_in_a_new_process(monkeypatch)
    monkeypatch.setattr(choice, "_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv(self_check.SWITCH, raising=False)


@pytest.fixture
def simulated_gpu(monkeypatch, fresh_state):
    gpu = SimulatedGpu()
    gpu.install(monkeypatch)
    return gpu


@pytest.fixture
def pinned_gpu(simulated_gpu):
    """One on which 8 bits pay at any size."""
    simulated_gpu.is_pinned = True
    return simulated_gpu
