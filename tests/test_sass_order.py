"""The order of events in Blackwell's softmax loop. ptxas can undo it without changing a result."""

import re

import pytest

from b200_attn._kernels import table
from tests.support import sass
from tests.support.cases.case import TILE
from tests.test_sass import EXACT_KERNELS, listing_of_kernel, trips_of

_KERNELS = [
    pytest.param(each, id=f"{each.arch}-{each.name}")
    for each in EXACT_KERNELS
    if each.arch >= 100 and each.features.head_dim == 128
    # tune's candidates have the default's order in either type.
    if "bf16" in each.name or each.features.tuning_name == "default"
]


@pytest.fixture(scope="module", params=_KERNELS)
def kernel(request):
    return request.param


@pytest.fixture(scope="module")
def tiles(kernel):
    """By kind of tile, its instructions from the first load of scores on."""
    trips = trips_of(kernel.arch, kernel.name, TILE)
    starts = {kind: places(trip, is_score_load)[0] for kind, trip in trips.items()}
    return {kind: trip[starts[kind] :] + trip[: starts[kind]] for kind, trip in trips.items()}


def is_score_load(instruction):
    return instruction.opcode == "LDTM"


def places(tile, matches):
    return [at for at, each in enumerate(tile) if matches(each)]


def exponentials_before_arrivals(tile):
    """Of the scores. The arrivals are the factor's, `p_early` and `p_full`."""
    arrivals = places(tile, lambda each: each.is_arrival)
    factor, early, full = (sass.Work.of(tile[:at]).exponentials for at in arrivals)
    of_the_factor = sass.Work.of(tile).exponentials % 2  # the scores' come in pairs
    return factor - of_the_factor, early - of_the_factor, full - of_the_factor


def test_the_score_loads_come_together_at_the_start(tiles):
    for kind, tile in tiles.items():
        loads = places(tile, is_score_load)
        assert len(loads) == TILE // 32, kind
        assert sass.Work.of(tile[: loads[-1]]).exponentials == 0, kind
        assert loads[-1] < 32, kind


def test_the_factor_is_sent_before_the_exponentials(tiles):
    for kind, tile in tiles.items():
        assert exponentials_before_arrivals(tile)[0] == 0, kind


def test_pv_starts_with_a_fifth_of_the_exponentials_to_go(tiles):
    for kind, tile in tiles.items():
        _, early, full = exponentials_before_arrivals(tile)
        assert early <= 0.8 * full, kind


def test_on_a_b300_the_loads_take_the_maximum(kernel, tiles):
    compared = sum(each.comparisons for each in tiles["careful"] if not is_score_load(each))
    compared -= TILE - sass.Work.of(tiles["plain"]).exponentials  # a polynomial's clamp is one
    assert (compared < TILE // 2) == (kernel.arch == 103)


@pytest.mark.parametrize(
    "name", [each.name for each in table.KERNELS if each.arch == 100 and "8bit" in each.name]
)
def test_in_8_bits_pv_has_all_of_p_before_the_row_is_summed(name):
    letters = {"STTM": "P", "SYNCS.ARRIVE": "a", "HADD2": "+", "HFMA2": "+", "F2FP.F16.E4M3": "+"}
    found = re.findall("|".join(letters), listing_of_kernel(100, name))
    assert "PaPa" + 128 * "+" in "".join(letters[each] for each in found)
