"""What the compiler made of the softmax loops. It can undo their design without a warning."""

import functools

import pytest

from b200_attn import _C
from b200_attn._kernels import table
from tests.support import sass
from tests.support.cases import VARIANTS
from tests.support.cases.case import TILE

_HOPPER_SCORES = 64  # per thread and tile
_VALUES_UNDER_PV = {128: 24, 64: 4}
_OTHER_TOOLKITS_SLACK = 1.05

# The 8-bit kernels have another loop, with no exponential for each score and no plain tiles.
EXACT_KERNELS = [
    table.KERNELS[index] for index, each in table.VARIANTS.items() if each.precision == "exact"
]

each_hopper_kernel = pytest.mark.parametrize(
    "kernel", [pytest.param(each, id=each.name) for each in EXACT_KERNELS if each.arch == 90]
)


def listing_of_kernel(arch, kernel):
    if sass.find_nvdisasm() is None:
        pytest.skip("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    if (cubin := sass.built_cubin(arch, kernel)) is None:
        pytest.skip(f"this build has no kernels for sm_{arch}a")
    return sass.disassemble(cubin)


@functools.cache
def trips_of(arch, kernel, scores):
    trips = sass.softmax_trips(listing_of_kernel(arch, kernel), scores)
    assert set(trips) == {"careful", "plain"}
    return trips


def exponentials_after_each_wait(trip):
    """Keyed by the number of wgmma groups that the wait leaves in flight."""
    waits = [at for at, each in enumerate(trip) if each.name.startswith("WARPGROUP.DEPBAR")]
    ends = [*waits[1:], waits[0] + len(trip)]
    counts = {}
    for start, end in zip(waits, ends, strict=True):
        in_flight = int(trip[start].operands.rpartition(",")[-1], 16)
        exponentials = sass.Work.of((trip + trip)[start:end]).exponentials
        counts[in_flight] = counts.get(in_flight, 0) + exponentials
    return counts


@each_hopper_kernel
def test_hopper_exponentials_overlap_pv(kernel):
    for kind, trip in trips_of(90, kernel.name, _HOPPER_SCORES).items():
        counts = exponentials_after_each_wait(trip)
        assert counts[1] >= _VALUES_UNDER_PV[kernel.features.head_dim], kind
        assert counts[0] > 0, f"{kind}: no exponential is left to hide the packing of P"


@each_hopper_kernel
def test_hopper_descriptors_stay_in_uniform_registers(kernel):
    """If ptxas takes the loop for divergent, it moves each descriptor over just before its use."""
    for kind, trip in trips_of(90, kernel.name, _HOPPER_SCORES).items():
        moves, products = (sum(each.opcode == name for each in trip) for name in ("R2UR", "HGMMA"))
        assert moves < products / 2, kind


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_hopper_drops_a_gathered_tile_s_keys_between_exponentials(dtype):
    """Ahead of them, the selects would cost a call with a mask of keys twice as much."""

    def hidden_selects(block):
        at = [at for at, each in enumerate(block) if each.is_exponential]
        if len(at) != _VALUES_UNDER_PV[128]:
            return 0
        return sum(each.opcode == "FSEL" for each in block[at[0] : at[-1]])

    blocks = sass.basic_blocks(listing_of_kernel(90, f"attention_{dtype}_d128_sparse"))
    assert max(map(hidden_selects, blocks)) >= 0.75 * _HOPPER_SCORES


@pytest.mark.parametrize("suffix", ["", "_masked"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_hopper_8_bit_arithmetic_overlaps_both_products(dtype, suffix):
    """O takes the last PV under QK, and the scores become bytes under PV."""
    trip = sass.eight_bit_trip(listing_of_kernel(90, f"attention_{dtype}_d128_8bit{suffix}"))
    qk = min(at for at, each in enumerate(trip) if "GMMA" in each.opcode)
    pv = min(at for at, each in enumerate(trip) if "E4M3" in each.name)
    (drained,) = (
        at
        for at, each in enumerate(trip)
        if each.name.startswith("WARPGROUP.DEPBAR") and each.operands.endswith("0x0")
    )
    assert qk < pv < drained
    for start, end in ((qk, pv), (pv, drained)):
        assert sum(each.opcode == "FFMA" for each in trip[start:end]) >= 0.9 * _HOPPER_SCORES


@pytest.mark.parametrize("suffix", ["", "_pairs", "_paced"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_b200_softmax_loop_is_within_its_limits(dtype, suffix):
    slack = 1 if _C.CUDA_VERSION == sass.LIMITS_CUDA_VERSION else _OTHER_TOOLKITS_SLACK
    for_turns = 6 if suffix == "_paced" else 0  # two barriers, and their numbers
    for kind, trip in trips_of(100, f"attention_{dtype}_d128{suffix}", TILE).items():
        assert len(trip) <= slack * (sass.B200_LOOP_LIMITS[kind] + for_turns), kind


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_b200_sparse_softmax_loop_is_about_as_short_as_the_masked_one(variant):
    """It takes two steps of the walk for each tile, and must not pay more than that."""
    sparse, masked = (trips_of(100, f"attention_{variant}_{x}", TILE) for x in ("sparse", "masked"))
    for kind in sparse:
        assert len(sparse[kind]) <= 1.1 * len(masked[kind]), kind


@pytest.mark.parametrize("suffix", ["", "_sparse"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_b300_uses_no_polynomial(dtype, suffix):
    trip = trips_of(103, f"attention_{dtype}_d128{suffix}", TILE)["plain"]
    assert sass.Work.of(trip).exponentials == TILE


# One loop over four scores. Its barrier's retry and its rescale lie out of line, and jump back.
# The arrival can be skipped, and counts all the same.
_LOOP = """
    MOV R0, RZ
    .L_x_0:
    @!P0 BRA `(.L_x_4)
    .L_x_1:
    BRA.U !UP0, `(.L_x_2)
    FMNMX3 R1, R2, R3, R4, !PT
    FMNMX3 R1, R1, R5, R6, !PT
    @P1 BRA `(.L_x_5)
    .L_x_2:
    @P3 BRA `(.L_x_3)
    SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4], RZ
    .L_x_3:
    MUFU.EX2 R2, R2
    MUFU.EX2 R3, R3
    WARPGROUP.DEPBAR.LE gsb0, 0x0
    MUFU.EX2 R4, R4
    F2FP.BF16.F32.PACK_AB R2, R3, R2
    F2FP.BF16.F32.PACK_AB R4, R5, R4
    WARPGROUP.DEPBAR.LE gsb0, 0x1
    @P2 BRA `(.L_x_0)
    EXIT
    .L_x_4:
    @!P0 BRA `(.L_x_4)
    BRA `(.L_x_1)
    .L_x_5:
    FMUL R7, R7, R8
    BRA `(.L_x_2)
"""


def listing_of(text):
    lines = (line.strip() for line in text.strip().splitlines())
    return "\n".join(line if line.endswith(":") else f"  /*0*/ {line} ;" for line in lines)


def test_a_way_that_reads_buffered_entries_is_not_the_usual_one_for_its_extra_arrival():
    entries = "LDS.64 R8, [R9]\n" * 8 + "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR5], RZ\n"
    loop = _LOOP.replace(".L_x_1:", f".L_x_1:\n@P4 BRA `(.L_x_6)\n{entries}.L_x_6:")
    trips = sass.softmax_trips(listing_of(loop), scores=4)
    assert {kind: len(trip) for kind, trip in trips.items()} == {"plain": 13, "careful": 16}


def test_reading_of_a_known_loop():
    listing = listing_of(_LOOP)
    trips = sass.softmax_trips(listing, scores=4)
    assert {kind: len(trip) for kind, trip in trips.items()} == {"plain": 12, "careful": 15}
    assert exponentials_after_each_wait(trips["plain"]) == {1: 2, 0: 1}
    assert sass.softmax_trips(listing, scores=8) == {}
