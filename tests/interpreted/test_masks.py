"""How a mask's entries reach the softmax, and which of its tiles are computed at all."""

import math
from dataclasses import replace

import pytest
import torch

from tests.interpreted.checks import check_schedules
from tests.interpreted.effort import effort
from tests.interpreted.sampling import by_name, pick, run
from tests.support.cases import VARIANTS, Draw, padding
from tests.support.cases.case import BF16_64, TILE
from tests.support.cases.masks import FORMS, encode
from tests.support.interpreter import ARCHITECTURES, plan_inputs, run_inputs, run_plan
from tests.support.oracle import Inputs

_PADDING = -8192  # TileStates::kPadding


def padding_runs():
    """The helpers that decide have one source, so by default a case gets one run."""
    for name, variants in by_name(padding.CASES).items():
        every = [(case, arch) for case in variants for arch in ARCHITECTURES]
        yield from (run(*each, is_sampled=each == pick(every, name)) for each in every)


def with_padding_as(inputs, number):
    mask = inputs.attn_mask
    return replace(inputs, attn_mask=mask.masked_fill(mask <= _PADDING, number))


@pytest.mark.parametrize(("case", "arch"), list(padding_runs()))
def test_padded_tiles_are_left_out_only_in_the_cases_that_allow_it(case, arch):
    inputs = case.build("cpu")
    removed, kept = (with_padding_as(inputs, number) for number in (-math.inf, -1.0))
    own, fewest, most = (effort(each, arch=arch).mmas for each in (inputs, removed, kept))
    assert fewest < most
    if case in padding.LEFT_OUT:
        assert own == fewest
    elif case in padding.PARTLY_LEFT_OUT:
        assert fewest < own <= most
    else:
        assert own >= most  # a NaN has some work redone


def test_q_and_k_are_read_for_their_norms_only_where_a_tile_is_padded():
    def norms_stored(inputs):
        counts = []
        run_inputs(inputs, arch=90, counts=counts)
        (bound,) = (each for each in counts if each.kernel == "bound_scores")
        return bound.total(r"st\.global")

    inputs = padding.padded(Draw(BF16_64, "cpu"))
    assert norms_stored(inputs) > 0
    assert norms_stored(with_padding_as(inputs, -math.inf)) == 0


_VIEWS = {
    "one_row": lambda mask: mask[:1, : 2 * TILE],
    "aligned": lambda mask: mask[:, : 2 * TILE],
    "misaligned": lambda mask: mask[:, 1 : 2 * TILE + 1],
}


def route_taken(inputs, arch):
    """Told by what the call executes, beyond what it does under a mask that keeps everything."""

    def executed(mask):
        counts = []
        call = replace(inputs, attn_mask=mask)
        check_schedules(call, arch=arch, schedules=["latest"], counts=counts)
        opcodes = r"cp\.async\.bulk\.tensor", r"ld\.shared", r"ld\.global"
        return torch.tensor([counts[-1].total(opcode) for opcode in opcodes])

    extra = executed(inputs.attn_mask) - executed(torch.ones(1, 1, dtype=torch.bool))
    routes = {(1, 1, 0): "tiles", (0, 1, 1): "key row", (0, 0, 1): "direct"}
    return routes[tuple(extra.sign().tolist())]


def route_runs():
    for view in _VIEWS:
        for form in FORMS:
            for arch in ARCHITECTURES:
                sampled = (
                    [] if arch == 103 else pick([VARIANTS[:2], VARIANTS[2:]], view, form, arch)
                )
                yield from (run(view, form, v, arch, is_sampled=v in sampled) for v in VARIANTS)


@pytest.mark.parametrize(("view", "form", "variant", "arch"), list(route_runs()))
def test_the_route_of_the_entries(view, form, variant, arch):
    draw = Draw(variant, "cpu")
    mask = _VIEWS[view](encode(draw.coin(70, 3 * TILE), form, draw.dtype))
    if arch != 90 and variant.head_dim == 128:  # it has no room to buffer them
        expected = "direct"
    elif view == "one_row":
        expected = "key row"
    else:
        expected = "tiles" if view == "aligned" and form != "fp32" else "direct"
    assert route_taken(Inputs(*draw.qkv(70, 2 * TILE), mask), arch) == expected


_KEEPS, _ALTERS, _COUNTS = 1, 2, 4  # of TileStates


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("sm_count", "ctas"), [(20, 69), (2, 18), (1, 9)])
def test_a_cta_classifies_several_tiles_once_there_are_many(sm_count, ctas, form):
    """The last CTA gets fewer. A glance settles the speckled tiles, and none of the others."""
    draw, rows, keys = Draw(BF16_64, "cpu"), 3, 23
    # As the entries that fill a tile, and the one that differs.
    kinds = {
        _KEEPS | _COUNTS: (0, 0),
        _ALTERS: (-math.inf, -math.inf),
        _KEEPS | _ALTERS | _COUNTS: (-math.inf, 0),
    }
    if form != "bool":
        kinds[_KEEPS | _ALTERS] = (-math.inf, _PADDING)
    states = torch.tensor(list(kinds))[draw.arange(rows * keys) % len(kinds)].view(rows, keys)
    entries = torch.empty(rows, TILE, keys, TILE)
    for state, (usual, other) in kinds.items():
        entries.transpose(1, 2)[states == state] = usual
        entries[:, 100, :, 50][states == state] = other
    is_speckled = draw.coin(rows, keys, heads=0.3)
    entries.transpose(1, 2)[is_speckled] = encode(draw.coin(TILE, TILE), "fp32", None)
    states[is_speckled] = _KEEPS | _ALTERS | _COUNTS

    entries = entries.view(rows * TILE, keys * TILE)
    mask = entries == 0 if form == "bool" else entries.to(encode(is_speckled, form, draw.dtype))
    call = plan_inputs(Inputs(*draw.qkv(*mask.shape), mask), arch=90, sm_count=sm_count)
    classify = call.launches[0]
    assert (classify.kernel, classify.grid) == ("classify_mask_tiles", ctas)
    run_plan(replace(call, launches=[classify]), arch=90)
    assert bytes(states.flatten().tolist()) in bytes(call.workspace.numpy())
