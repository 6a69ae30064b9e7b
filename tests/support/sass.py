"""Reads a kernel's machine code, and finds the ways around its softmax loop. It needs no GPU."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from b200_attn import _C

# Instructions per thread and tile on a B200, for D = 128 with no mask.
B200_LOOP_LIMITS = {"plain": 500, "careful": 590}
LIMITS_CUDA_VERSION = 13000  # another toolkit may need a few more

_LINE = re.compile(
    r"^(?P<label>\.L_\w+):"
    r"|^\s*/\*[0-9a-f]+\*/\s+(?P<guard>@\S+\s+)?(?P<name>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.MULTILINE,
)
_LABEL = re.compile(r"\.L_\w+")
_BRANCHES = ("BRA",)
# An indirect branch picks among Blackwell's small roles, so no softmax lies behind it.
_ENDS = ("EXIT", "RET", "BPT", "BRX", "BRXU")
_FEWEST_LOADS_OF_ENTRIES = 8  # from shared memory, where a tile's mask has been staged


@dataclass(frozen=True)
class Instruction:
    name: str  # with its modifiers, as in MUFU.EX2
    operands: str
    is_guarded: bool

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_exponential(self) -> bool:
        return self.name.startswith("MUFU.EX2")

    @property
    def is_arrival(self) -> bool:
        return self.name.startswith("SYNCS.ARRIVE")

    @property
    def comparisons(self) -> int:
        if self.name.startswith("LDTM.STAT.x32"):  # a load that also takes the maximum
            return 32
        return {"FMNMX": 1, "FMNMX3": 2}.get(self.opcode, 0)

    @property
    def falls_through(self) -> bool:
        has_condition = self.is_guarded or (self.opcode == "BRA" and "," in self.operands)
        return has_condition or self.opcode not in _BRANCHES + _ENDS


Trip = tuple[Instruction, ...]


class Work(NamedTuple):
    """The counts that tell one way around a loop from another."""

    exponentials: int = 0
    comparisons: int = 0
    packed_values: int = 0
    arrivals: int = 0
    shared_loads: int = 0

    @classmethod
    def of(cls, code: Sequence[Instruction]) -> "Work":
        return cls(
            sum(each.is_exponential for each in code),
            sum(each.comparisons for each in code),
            sum(2 for each in code if each.opcode == "F2FP"),
            sum(each.is_arrival for each in code),
            sum(each.opcode == "LDS" for each in code),
        )

    def plus(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(self, other, strict=True)))


class _Way(NamedTuple):
    loop: int  # its first block
    work: Work
    trip: Trip


def built_cubin(arch: int, name: str) -> memoryview | None:
    """None if the build leaves that architecture out."""
    cubins = {each.name: each.cubin for each in _C.kernels() if each.arch == arch}
    return cubins[name] if cubins else None


def find_nvdisasm() -> str | None:
    """The toolkit's, or that of the nvidia-cuda-nvdisasm package."""
    packaged = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvdisasm"))
    return shutil.which("nvdisasm") or next(map(str, packaged), None)


def disassemble(cubin: bytes) -> str:
    if (nvdisasm := find_nvdisasm()) is None:
        raise FileNotFoundError("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # The analysis takes most of its time, and only finds the targets of indirect branches.
        command = [nvdisasm, "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def softmax_trips(listing: str, scores: int) -> dict[str, Trip]:
    """The usual way once around a loop that turns a thread's `scores` into probabilities.

    The "careful" way takes their maximum, and the "plain" way does not. Each has no mask to apply
    and nothing to rescale, and finds every barrier ready.
    """
    ways: dict[str, list[_Way]] = {}
    for way in _ways(_flow_graph(listing)):
        if way.work.shared_loads >= _FEWEST_LOADS_OF_ENTRIES:
            continue
        # A polynomial may stand in for some exponentials, at one comparison each.
        if way.work.packed_values >= scores and way.work.exponentials >= scores // 2:
            kind = "careful" if way.work.comparisons > scores * 3 // 4 else "plain"
            ways.setdefault(kind, []).append(way)
    return {kind: _usual(ways[kind]) for kind in sorted(ways)}


def eight_bit_trip(listing: str) -> Trip:
    """The shortest way once around the loop of a Hopper kernel that has integer products."""
    trips = (way.trip for way in _ways(_flow_graph(listing)))
    return min((trip for trip in trips if any(each.opcode == "IGMMA" for each in trip)), key=len)


def basic_blocks(listing: str) -> list[Trip]:
    return [code for _, code in _flow_graph(listing).nodes(data="code")]


def _usual(ways: list[_Way]) -> Trip:
    """The very shortest may be a work item's first tile, which has fewer barriers to signal."""
    shortest = min(ways, key=lambda way: len(way.trip))
    alike = (
        way
        for way in ways
        if way.loop == shortest.loop and way.work.packed_values == shortest.work.packed_values
    )
    return min(alike, key=lambda way: (-way.work.arrivals, len(way.trip))).trip


def _flow_graph(listing: str) -> nx.DiGraph:
    """The basic blocks, each named by its first instruction's index and holding its `code`."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            code.append(Instruction(line["name"], line["operands"].strip(), bool(line["guard"])))
    jumps = (at for at, each in enumerate(code) if each.opcode in _BRANCHES + _ENDS)
    starts = sorted({0, len(code), *labels.values(), *(at + 1 for at in jumps)})

    graph = nx.DiGraph()
    graph.add_node(len(code), code=())
    for start, end in pairwise(starts):
        graph.add_node(start, code=tuple(code[start:end]))
        last = code[end - 1]
        if last.falls_through:
            graph.add_edge(start, end)
        if last.opcode in _BRANCHES:
            graph.add_edges_from((start, labels[name]) for name in _LABEL.findall(last.operands))
    return graph


def _ways(graph: nx.DiGraph) -> Iterator[_Way]:
    """For each loop, the shortest trip that does each distinct amount of work."""
    order = list(nx.dfs_postorder_nodes(graph, source=0))[::-1]
    rank = {block: at for at, block in enumerate(order)}
    works = {block: Work.of(graph.nodes[block]["code"]) for block in order}
    # In this order only the edges that close a loop point backwards, wherever the compiler has
    # put the rarely taken blocks.
    heads = {head for tail in order for head in graph[tail] if rank[head] <= rank[tail]}
    for head in sorted(heads):
        later = order[rank[head] :]
        body = nx.ancestors(graph.subgraph(later), head)
        arriving: dict[int, dict[Work, Trip]] = {head: {Work(): ()}}
        for block in later:
            for earlier_work, earlier in arriving.pop(block, {}).items():
                work, trip = earlier_work.plus(works[block]), earlier + graph.nodes[block]["code"]
                for successor in graph[block]:
                    if successor == head:
                        yield _Way(head, work, trip)
                    elif rank[successor] > rank[block] and successor in body:
                        best = arriving.setdefault(successor, {})
                        best[work] = min(best.get(work, trip), trip, key=len)
