"""Makes the CPU pass for a supported GPU, so that routing can be tested without one.

The extension's own C++ checks, copies and allocates. Only the launch is replaced, by the oracle, so
nothing that passes here says anything about a kernel.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

import b200_attn
from b200_attn import _C, _packed, _warnings
from b200_attn._core import rules
from b200_attn._kernels import devices, table, tuning_file
from b200_attn._pattern import Pattern
from b200_attn._selfcheck import admission, race, stress
from tests.support import sol_oracle
from tests.support.oracle import Inputs, oracle
from tests.support.plan import PRECISIONS, plan


def launched_inputs(query, key, value, mask, causal, scale, with_lse, *rest):
    """The arguments of a launch, as the oracle takes them."""
    fields = Pattern(*rest[: len(Pattern._fields)])._asdict()
    block_size = fields.pop("block_rows"), fields.pop("block_keys")
    return Inputs(query, key, value, mask, causal, scale, True, block_size=block_size, **fields)


def expected_sol(query, key, value, mask=None, scale=None, tau=1.0, sinks=None, dense_rows=True):
    """Sol-Attn's output and LSE, by the oracle's own routing."""
    keys = None if mask is None else mask[(None,) * (4 - mask.dim())][:, :, 0]
    options = {"scale": scale, "tau": tau, "keys": keys}
    kept, _ = sol_oracle.routing(query, key, sinks=sinks if dense_rows else None, **options)
    kept[..., sorted({token // 64 for token in sinks or ()})] = True
    return sol_oracle.attention(query, key, value, kept, scale=scale, keys=keys)


class Preferences(NamedTuple):
    tuning: int = 0
    precision: int = 0
    pinned: bool = False
    least_density: float | None = None
    sol: tuple[float, int, int, bool] | None = None


_IS_TOO_SMALL = rules.is_too_small


def serve_any_size(monkeypatch):
    """For tiny models, where strict mode would also forbid the calls that no kernel serves."""
    monkeypatch.setattr(rules, "is_too_small", lambda call: False)


@dataclass
class SimulatedGpu:
    """On it a patch serves a call of any size, since the oracle is slow."""

    arch: int = 90
    sm_count: int = 4
    launches: list[Inputs] = field(default_factory=list)  # what each launch was given
    kernels: list[str] = field(default_factory=list)  # and the name of the kernel that it chose
    times: dict[str, float] = field(default_factory=dict)  # over SDPA's, where not 1, by kernel
    is_pinned: bool = False  # whether a call that is too small to pay gets 8 bits all the same
    computes: bool = True  # or the results are left unwritten, which suits a long call

    def install(self, monkeypatch):
        monkeypatch.setattr(devices, "find_gpu", self.find_gpu)
        monkeypatch.setattr(_C, "forward", self.forward)
        serve_any_size(monkeypatch)
        monkeypatch.setattr(race, "compare", self.race)
        monkeypatch.setattr(stress, "HEADS", 2)  # the oracle would take seconds at video size
        monkeypatch.setattr(stress, "KEYS", 200)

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
        """`rest` is the launch's other arguments: a `Pattern`'s fields, and `Preferences`."""
        pattern = Pattern(*rest[: len(Pattern._fields)])
        preferences = Preferences(*rest[len(Pattern._fields) :])
        if self.is_pinned and preferences.precision == PRECISIONS["8bit"]:
            preferences = preferences._replace(pinned=True)
        arguments = query, key, value, mask, causal, scale, with_lse, *pattern, *preferences
        planned = plan(*arguments, arch=self.arch, sm_count=self.sm_count)
        tensors, out, lse = (planned.query, planned.key, planned.value), planned.out, planned.lse
        inputs = launched_inputs(*tensors, mask, causal, scale, with_lse, *pattern)
        self.launches.append(inputs)
        self.kernels.append(table.KERNELS[planned.kernel].name)
        if self.computes and out.numel() and key.numel():
            _packed.assert_offsets(pattern, query, key)  # as the kernel does
            if preferences.sol is None:
                expected = oracle(inputs)
                expected_out, expected_lse = expected.out, expected.lse
            else:
                tau, start, stop, dense_rows = preferences.sol
                setting = tau, range(start, stop), dense_rows
                expected_out, expected_lse = expected_sol(*tensors, mask, scale, *setting)
            out.copy_(expected_out)
            if with_lse:
                lse.copy_(expected_lse)
        self.spoil(inputs, out, lse)
        return out, lse, planned.copies, planned.kernel

    def precisions_of(self, function, *args, **kwargs):
        """Calls a function, and gives the precision of each kernel that it launched."""
        self.kernels.clear()
        function(*args, **kwargs)
        return ["8bit" if "_8bit" in name else "exact" for name in self.kernels]


def as_in_a_new_process(monkeypatch):
    """Forgets the counts, the warnings, the self-checks so far and the tuning."""
    monkeypatch.setattr(_warnings, "_given", set())
    monkeypatch.setattr(admission, "of", functools.cache(admission.Admission))
    b200_attn.stats(reset=True)


@pytest.fixture
def fresh_state(monkeypatch, tmp_path):
    """A new process, of a user who has not run `tune`."""
    as_in_a_new_process(monkeypatch)
    monkeypatch.setattr(tuning_file, "_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv(admission.SWITCH, raising=False)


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


@pytest.fixture
def real_speed_rule(simulated_gpu, monkeypatch):
    monkeypatch.setattr(rules, "is_too_small", _IS_TOO_SMALL)
