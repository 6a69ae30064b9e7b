"""Which kernel the forks have run.

A masked call that may get 8 bits is a fork: the GPU gives it to the exact kernel if its masks keep
too little. Only the GPU knows the outcome, so it counts both kinds in a tally in its own memory.
"""

import threading
from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch

from b200_attn._kernels import devices, table
from b200_attn._kernels.extension import _C

# A graph may write to a tally at any time, so none is ever given back. When they run out, the other
# calls share the one that has the index of their 8-bit kernel.
_FIRST_UNSHARED = len(table.KERNELS)


class Tally(NamedTuple):
    device: torch.device
    place: int  # among the GPU's tallies
    eight_bit_kernel: int  # these two are indices in the table
    exact_kernel: int

    @property
    def is_shared(self) -> bool:
        return self.place < _FIRST_UNSHARED


class Runs(NamedTuple):
    eight_bit: int = 0
    exact: int = 0

    def since(self, earlier: "Runs") -> "Runs":
        return Runs(self.eight_bit - earlier.eight_bit, self.exact - earlier.exact)

    def exact_part_of(self, count: int) -> int:
        """A proportion, since the replays of a graph are runs, but are not counted as calls."""
        return round(count * self.exact / (self.eight_bit + self.exact)) if self.exact else 0


_lock = threading.Lock()
_tallies: dict[tuple[torch.device, table.Needs, Hashable], Tally] = {}


def find(device: torch.device, needs: table.Needs, signature: Hashable) -> Tally:
    """The tally for masked calls with this signature, which must be allowed 8 bits."""
    key = device, needs, signature
    if (known := _tallies.get(key)) is not None:
        return known
    arch = devices.supported_gpu(device).arch
    eight_bit, exact = table.choose(arch, needs, wish=table.Wish()), table.choose(arch, needs)
    with _lock:
        place = _FIRST_UNSHARED + len(_tallies)
        if place >= _C.TALLIES:
            return _tallies.get(key, Tally(device, eight_bit, eight_bit, exact))
        return _tallies.setdefault(key, Tally(device, place, eight_bit, exact))


def read(tallies: Collection[Tally]) -> dict[Tally, Runs]:
    """Waits for their GPUs. It leaves out the tallies of one that cannot be asked now."""
    by_device = {device: _fetch(device) for device in {tally.device for tally in tallies}}
    return {
        tally: Runs(*counts[tally.place])
        for tally in tallies
        if (counts := by_device[tally.device])
    }


def _fetch(device: torch.device) -> list[tuple[int, int]] | None:
    try:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # a wait would spoil the graph
                return None
            torch.cuda.synchronize()
            return _C.read_tallies(device.index)
    except RuntimeError:  # a lost context, which the program's own work reports
        return None
