"""What every launch plan must satisfy, however its tiles and rules are tuned.

Addresses are made up and never followed, so the sizes can be any.
"""

import heapq
import itertools
import operator
import os
import shlex
import subprocess
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from b200_attn import _C
from tests.support import _planner
from tests.support.plan import FOR_EIGHT_BITS, MAX_LENGTH, PRECISIONS, TUNINGS, WINDOW_ROWS

WORKSPACE = 2**47
MAX_WORKSPACE_BYTES = 64 * 2**20
MAX_SHARED_BYTES = 227 * 1024
NONE, UPPER_LEFT, LOWER_RIGHT = CORNERS = tuple(_planner.Causality.__members__.values())
UNPINNED = False, None  # and with no least density
GPUS = [(90, 114), (90, 132), (100, 148), (103, 160)]  # architecture and SMs

Facts = namedtuple(
    "Facts",
    "workers jobs item_rows key_tile partials stats tile_states norms index tickets order"
    " sequences lists key_bits",
)
Piece = namedtuple("Piece", "job batch head first_row tile_begin tile_end slot")


def expanded(*sizes):
    """All heads share their memory, which keeps the strides within TMA's reach at any length."""
    return _planner.TensorInfo(2**46, _planner.ScalarType.BF16, sizes, (0, 0, sizes[-1], 1))


def key_mask(batch, keys, is_additive):
    dtype = _planner.ScalarType.BF16 if is_additive else _planner.ScalarType.BOOL
    return _planner.TensorInfo(2**45, dtype, (batch, 1, 1, keys), (keys, 0, 0, 1))


def ceil_div(a, b):
    return -(-a // b)


@dataclass(frozen=True)
class Problem:
    gpu: tuple[int, int]
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int = 128
    causal: _planner.Causality = NONE
    masked: bool = False
    block_size: tuple[int, int] | None = None  # of a block mask for each head
    tuning: int = 0
    is_additive: bool = False  # of the mask
    sequences: int | None = None
    precision: int = 0
    sol: _planner.Sol | None = None

    def block_mask(self):
        rows, keys = map(ceil_div, (self.q_len, self.kv_len), self.block_size)
        sizes, strides = (
            (1, self.heads, rows, keys),
            (self.heads * rows * keys, rows * keys, keys, 1),
        )
        mask = _planner.TensorInfo(2**44, _planner.ScalarType.BOOL, sizes, strides)
        return _planner.BlockMask(mask, *self.block_size)

    def offsets(self):
        sizes = 1, 1, 1, self.sequences + 1
        offsets = _planner.TensorInfo(2**43, _planner.ScalarType.INT32, sizes, (0, 0, 0, 1))
        return _planner.PackedOffsets(offsets, offsets)

    def plan(self):
        """The launches, and the workspace's size."""
        query, key = (
            expanded(self.batch, self.heads, length, self.head_dim)
            for length in (self.q_len, self.kv_len)
        )
        mask = key_mask(self.batch, self.kv_len, self.is_additive) if self.masked else None
        blocks = self.block_mask() if self.block_size else None
        offsets = None if self.sequences is None else self.offsets()
        preferences = _planner.Tuning(self.tuning), _planner.Precision(self.precision), *UNPINNED
        call = _planner.Call(
            query, key, key, mask, self.causal, None, blocks, offsets, *preferences, self.sol
        )
        return _planner.plan(call, query, 0, WORKSPACE, *self.gpu)

    def keys_seen_by(self, row):
        if self.causal == NONE:
            return self.kv_len
        diagonal = self.kv_len - self.q_len if self.causal == LOWER_RIGHT else 0
        return min(row + 1 + diagonal, self.kv_len)


block_sides = st.sampled_from([64, 128, 192, 256])
block_sizes = st.none() | st.tuples(block_sides, block_sides)


def problems(gpus, lengths, block_sizes=block_sizes):
    sizes = st.integers(1, 3), st.integers(1, 48), lengths, lengths, st.sampled_from([64, 128])
    corners = st.sampled_from([NONE, *CORNERS])
    flags = st.booleans()
    tunings = st.sampled_from([0, 0, *TUNINGS.values()])
    return st.builds(Problem, gpus, *sizes, corners, flags, block_sizes, tunings, flags)


def near_a_tile_edge(max_tiles):
    tiles, offset = st.integers(1, max_tiles), st.sampled_from([-127, -1, 0, 1])
    return st.builds(lambda tiles, offset: 128 * tiles + offset, tiles, offset)


real_gpus = st.sampled_from(GPUS)
any_gpus = real_gpus | st.tuples(st.sampled_from([90, 100, 103]), st.integers(1, 20))
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def attention_launch(launches):
    (launch,) = (each for each in launches if each["kernel"].startswith("attention"))
    return launch


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """Gives the Facts and Pieces of a plan."""
    source = Path(__file__).with_name("walk_plan.cpp")
    program = tmp_path_factory.mktemp("plan") / source.stem
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    csrc = source.parents[2] / "csrc"
    subprocess.run(
        [*compiler, "-std=c++17", "-ftrapv", f"-I{csrc}", source, "-o", program], check=True
    )

    def run(launches):
        params = attention_launch(launches)["params"]
        for launch in launches:
            if launch["kernel"] in ("classify_mask_tiles", "bound_scores"):
                params += launch["params"]
        text = subprocess.check_output(program, input=params)
        facts, *pieces = (map(int, line.split()) for line in text.splitlines())
        return Facts(*facts), [Piece(*piece) for piece in pieces]

    return run


def by_item(pieces):
    items = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.tile_begin):
        items[piece.batch, piece.head, piece.first_row].append(piece)
    return items


@seeded
@given(problems(any_gpus, near_a_tile_edge(70)))
@example(Problem((90, 132), 1, 40, 75600, 75600))
@example(Problem((100, 148), 1, 40, 75600, 75600, causal=UPPER_LEFT))
@example(Problem((100, 148), 1, 1, 1000, 2200, causal=LOWER_RIGHT))
@example(Problem((90, 132), 1, 1, 1, MAX_LENGTH))
@example(Problem((103, 160), 1, 159, 1, MAX_LENGTH))
def test_every_tile_is_computed_exactly_once(walk, problem):
    facts, pieces = walk(problem.plan()[0])
    items = by_item(pieces)
    first_rows = range(0, problem.q_len, facts.item_rows)
    assert set(items) == set(
        itertools.product(range(problem.batch), range(problem.heads), first_rows)
    )

    def tiles_seen_by(row):
        return ceil_div(problem.keys_seen_by(row), facts.key_tile)

    for (_, _, first_row), parts in items.items():
        assert all(part.tile_begin < part.tile_end for part in parts)
        # Up to the diagonal. A piece that lies wholly beyond it visits one tile all the same.
        last_row = first_row + facts.item_rows - 1
        seen = tiles_seen_by(min(last_row, problem.q_len - 1))
        needed = [part for part in parts if part.tile_begin < max(seen, 1)]
        assert [part.tile_begin for part in needed] == [0, *(p.tile_end for p in needed[:-1])]
        assert seen <= needed[-1].tile_end
        assert all(one.tile_end <= other.tile_begin for one, other in itertools.pairwise(parts))
        assert all(p.tile_end <= max(tiles_seen_by(last_row), p.tile_begin + 1) for p in parts)
        assert parts[-1].tile_end <= ceil_div(problem.kv_len, facts.key_tile)


def assert_apart(regions, workspace_bytes):
    """Each region is an address and a size."""
    edges = [edge for start, size in sorted(regions) for edge in (start, start + size)]
    edges = [WORKSPACE, *edges, WORKSPACE + workspace_bytes]
    assert edges == sorted(edges)
    assert all(start % 16 == 0 for start, _ in regions)


@seeded
@given(problems(any_gpus, near_a_tile_edge(70)))
@example(Problem((90, 132), 2, 32, 4000, 1024, masked=True, is_additive=True))
@example(Problem((90, 132), 2, 32, 128, 1024, masked=True, is_additive=True))
@example(Problem((90, 132), 2, 32, 4000, 128, masked=True, is_additive=True))
def test_each_helper_runs_if_needed_and_has_room_of_its_own(walk, problem):
    launches, workspace_bytes = problem.plan()
    facts, pieces = walk(launches)
    assert all(
        len(parts) == 1 or min(p.slot for p in parts) >= 0 for parts in by_item(pieces).values()
    )
    slots = [piece.slot for piece in pieces if piece.slot >= 0]
    assert len(set(slots)) == len(slots)
    has_tickets, has_index = facts.jobs > facts.workers, problem.masked or problem.block_size
    may_be_padded = problem.masked and problem.is_additive
    hides_keys = problem.causal != NONE or problem.block_size
    is_bounded = may_be_padded and not hides_keys and min(problem.q_len, problem.kv_len) > 128
    is_sparse = attention_launch(launches)["kernel"].endswith("_sparse")
    has_key_bits = is_sparse and problem.masked and not problem.is_additive
    runs = {
        "classify_mask_tiles": problem.masked and not has_key_bits,
        "mark_keys": has_key_bits,
        "list_blocks": is_sparse,
        "bound_scores": is_bounded,
        "index_tiles": has_index and not is_sparse,  # either zeroes the tickets too
        "reset_tickets": has_tickets and not has_index,
        "order_jobs": facts.order,
        attention_launch(launches)["kernel"]: True,
        "merge_splits": slots,
    }
    assert [launch["kernel"] for launch in launches] == [name for name in runs if runs[name]]

    key_tiles = ceil_div(problem.kv_len, facts.key_tile)
    regions = [(facts.tickets, 4)] if has_tickets else []
    if slots:
        rows = (max(slots) + 1) * facts.item_rows
        regions += [(facts.partials, rows * problem.head_dim * 4), (facts.stats, rows * 2 * 4)]
    if has_key_bits:
        regions += [(facts.key_bits, problem.batch * ceil_div(key_tiles, 64) * 128 * 8)]
    elif problem.masked:
        regions += [(facts.tile_states, problem.batch * key_tiles)]
    if is_bounded:
        regions += [(facts.norms, launches[1]["grid"] * 2 * 4)]
    if has_index:
        rows = problem.batch if problem.masked else 1
        if problem.block_size:
            rows *= problem.heads
            varies = problem.q_len > problem.block_size[0] or (is_sparse and problem.causal != NONE)
            rows *= ceil_div(problem.q_len, 128) if varies else 1
        if is_sparse:
            regions += [(facts.lists, rows * (key_tiles + 2) * 8)]
        else:
            regions += [(facts.index, rows * ceil_div(key_tiles, 32) * 16)]
    if facts.order:
        regions += [(facts.order, facts.jobs * 4)]
    assert_apart(regions, workspace_bytes)


@seeded
@given(
    gpu=any_gpus,
    heads=st.integers(1, 48),
    head_dim=st.sampled_from([64, 128]),
    # The first and the last are the rows before and after all sequences.
    lengths=st.lists(st.integers(0, 2) | near_a_tile_edge(200), min_size=2).filter(any),
)
def test_packed_sequences_have_room_and_tickets_for_any_offsets(
    walk, gpu, heads, head_dim, lengths
):
    total = sum(lengths)
    problem = Problem(gpu, 1, heads, total, total, head_dim, sequences=len(lengths) - 2)
    launches, workspace_bytes = problem.plan()
    facts, _ = walk(launches)
    assert [launch["kernel"] for launch in launches[:-1]] == ["list_sequences"]
    jobs = heads * sum(ceil_div(length, facts.item_rows) for length in lengths)
    assert jobs <= facts.jobs
    regions = [(facts.sequences, 24 * len(lengths))]
    if facts.jobs > facts.workers:
        regions += [(facts.tickets, 4)]
    assert_apart(regions, workspace_bytes)


@pytest.mark.parametrize("row_bytes", [256, 3 * 40 * 256, 2**34 - 16, 2**34, 2**39 + 48])
@pytest.mark.parametrize("total", [2, 75600, WINDOW_ROWS])
def test_a_packed_map_begins_with_its_tensor_and_each_window_ends_at_its_row(total, row_bytes):
    start, sizes, strides = 2**46, (1, 1, total, 128), (0, 0, row_bytes // 2, 1)
    tensor = _planner.TensorInfo(start, _planner.ScalarType.BF16, sizes, strides)
    offsets = Problem(GPUS[0], 1, 1, total, total, sequences=2).offsets()
    preferences = _planner.Tuning(0), _planner.Precision(0)
    call = _planner.Call(
        tensor, tensor, tensor, None, NONE, None, None, offsets, *preferences, *UNPINNED, None
    )
    launches, _ = _planner.plan(call, tensor, 0, WORKSPACE, *GPUS[0])
    for tensor_map in attention_launch(launches)["tensor_maps"]:
        assert tensor_map["address"] == start
        assert tensor_map["sizes"] == [128, WINDOW_ROWS, 1, total + 1, WINDOW_ROWS + 1]
        assert all(step % 16 == 0 and step < 2**40 for step in tensor_map["stride_bytes"])
        for end in (1, total):
            last_row = WINDOW_ROWS - 1, 0, end, WINDOW_ROWS  # row, head, window and wrap
            offset = sum(map(operator.mul, last_row, tensor_map["stride_bytes"]))
            assert offset % 2**64 == (end - 1) * row_bytes % 2**64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q_len": WINDOW_ROWS + 1}, r"more than 2\^30 packed rows"),
        ({"kv_len": WINDOW_ROWS + 1}, r"more than 2\^30 packed rows"),
        ({"causal": UPPER_LEFT}, "only the lower right causal diagonal"),
        ({"sequences": 2**17}, "the sequences may have more"),
    ],
    ids=["queries", "keys", "upper_left", "sequences"],
)
def test_the_limits_of_packed_sequences(changes, message):
    allowed = Problem(GPUS[0], 1, 127, WINDOW_ROWS, WINDOW_ROWS, causal=LOWER_RIGHT, sequences=2)
    assert allowed.plan()[0]
    with pytest.raises((ValueError, OverflowError), match=message):
        replace(allowed, **changes).plan()


def test_masks_of_too_many_tiles_are_beyond_the_limits_and_not_invalid():
    with pytest.raises(OverflowError, match=r"2\^31 or more distinct tiles"):
        Problem(GPUS[0], 1, 80, 756_000, 756_000, block_size=(1024, 1024)).plan()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("side", [64, 128, 256])
def test_a_block_mask_for_each_head_of_a_video_needs_little_memory(gpu, side):
    launches, workspace_bytes = Problem(gpu, 1, 40, 75600, 75600, block_size=(side, side)).plan()
    assert workspace_bytes <= 128 * 2**20
    assert "order_jobs" in [launch["kernel"] for launch in launches]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("sizes", "causal"),
    [
        ((1, 1, 1, 2**20), NONE),
        ((1, 3, 32760, 32760), NONE),
        ((4, 16, 8192, 8192), UPPER_LEFT),
        ((4, 16, 8192, 9000), LOWER_RIGHT),
        ((1, 12, 4680, 32760), LOWER_RIGHT),
    ],
)
def test_long_work_is_spread_over_the_whole_gpu(walk, gpu, sizes, causal):
    launches, _ = Problem(gpu, *sizes, causal=causal).plan()
    facts, pieces = walk(launches)
    costs = Counter()
    for piece in pieces:
        costs[piece.job] += piece.tile_end - piece.tile_begin
    loads = [0] * facts.workers
    for cost in costs.values():  # the worker that is free first draws the next ticket
        heapq.heapreplace(loads, loads[0] + cost)
    even_share = costs.total() / (gpu[1] // attention_launch(launches)["cluster"])
    assert max(loads) <= 1.1 * even_share


@seeded
@given(problems(real_gpus, near_a_tile_edge(70) | st.integers(1, 2**29), block_sizes=st.none()))
@example(Problem((103, 160), 1, 1, 1, MAX_LENGTH, masked=True))
@example(Problem((90, 132), 1, 64, MAX_LENGTH, MAX_LENGTH, causal=UPPER_LEFT))
@example(Problem((100, 148), 1, 32, WINDOW_ROWS, WINDOW_ROWS, sequences=10**6))
@example(Problem((100, 148), 1, 1, 1, MAX_LENGTH, block_size=(64, 64)))
def test_launches_are_within_the_limits_at_any_length(problem):
    launches, workspace_bytes = problem.plan()
    if attention_launch(launches)["kernel"].endswith("_sparse"):  # its lists grow as the mask does
        rows = problem.batch * problem.heads * ceil_div(problem.q_len, 128)
        workspace_bytes -= 8 * rows * (ceil_div(problem.kv_len, 128) + 2)
    assert workspace_bytes <= MAX_WORKSPACE_BYTES
    assert attention_launch(launches)["grid"] <= problem.gpu[1]  # persistent
    for launch in launches:
        assert 0 < launch["grid"] < 2**31
        assert launch["grid"] % launch["cluster"] == 0
        assert launch["block"] % 32 == 0
        assert 0 < launch["block"] <= 1024
        assert launch["shared_bytes"] <= MAX_SHARED_BYTES
        assert len(launch["params"]) <= 4096
        for tensor_map in launch["tensor_maps"]:  # the rules of cuTensorMapEncodeTiled
            assert tensor_map["param_offset"] % 64 == 0
            assert all(0 < size <= 2**32 for size in tensor_map["sizes"])
            assert all(step % 16 == 0 and step < 2**40 for step in tensor_map["stride_bytes"])
            assert all(0 < size <= 256 for size in tensor_map["box"])
            assert tensor_map["element_bytes"] * tensor_map["box"][0] <= 128


@pytest.mark.parametrize("gpu", GPUS)
def test_the_plan_can_reach_each_kernel_in_the_table(gpu):
    built = {kernel.name for kernel in _C.kernels() if kernel.arch == gpu[0]}
    choices = (1, 256, 9000), (1, 9000), (64, 128), (NONE, LOWER_RIGHT)
    kinds = [{"masked": True, "is_additive": True}, {"block_size": (64, 64)}, {"sequences": 3}]
    kinds += [{"tuning": each} for each in TUNINGS.values()]
    # 8 bits pay only for a long call, and under a block mask for a very long one.
    long = Problem(gpu, 1, 12, 75600, 75600, precision=PRECISIONS["8bit"])
    in_eight_bits = long, replace(long, masked=True), replace(long, block_size=(64, 64))
    in_eight_bits += (replace(long, block_size=(64, 64), sol=_planner.Sol(1, 0, 0, True)),)
    planned = {launch["kernel"] for each in in_eight_bits for launch in each.plan()[0]}
    planned |= {
        launch["kernel"]
        for *options, kind in itertools.product(*choices, kinds)
        for launch in Problem(gpu, 1, 12, *options, **kind).plan()[0]
    }
    # The helpers are built for every architecture, also for one that has no 8-bit kernels.
    unused = FOR_EIGHT_BITS if gpu[0] == 103 else set()
    assert planned == {name for name in built if "fp16" not in name} - unused


@pytest.mark.parametrize(
    ("heads", "query_tiles", "cluster"),
    [
        (4, 34, 2),  # no CTA is idle
        (3, 33, 2),  # the idle ones find room in the only wave
        (4, 33, 1),  # they would make a second
        (8, 33, 1),  # or a third
        (400, 33, 2),  # one wave in a hundred does not matter
    ],
)
def test_hopper_does_not_pair_its_ctas_where_the_idle_ones_add_a_wave(heads, query_tiles, cluster):
    launches, _ = Problem((90, 132), 1, heads, query_tiles * 128, 512).plan()
    assert attention_launch(launches)["cluster"] == cluster


def cleared_bits(problem):
    """Of the tensor maps of Q, K, V and the output."""
    launch, cleared = attention_launch(problem.plan()[0]), []
    for tensor_map in launch["tensor_maps"]:
        start = tensor_map["param_offset"]
        bits = int.from_bytes(launch["params"][start : start + 128], "little")
        cleared.append([bit for bit in range(1024) if not bits >> bit & 1])
    return cleared


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("kv_len", "is_small"), [(1, True), (511, True), (512, False)])
def test_blackwell_clears_bit_85_in_the_maps_of_views_under_128_kib(gpu, kv_len, is_small):
    """The heads share their memory, so a view's span is its length times 256 bytes."""
    in_k_and_v = [85] if is_small and gpu[0] >= 100 else []
    assert cleared_bits(Problem(gpu, 3, 40, 4000, kv_len)) == [[], in_k_and_v, in_k_and_v, []]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("total", [1, 300, 75600])
def test_blackwell_clears_bit_85_in_every_map_of_packed_sequences(gpu, total):
    expected = [85] if gpu[0] >= 100 else []
    assert cleared_bits(Problem(gpu, 1, 40, total, total, sequences=2)) == [expected] * 4
