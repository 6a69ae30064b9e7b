"""xfuser from PyPI, left at its default backend, under Ulysses and ring."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

if importlib.util.find_spec("xfuser") is None:  # importing it takes seconds
    pytest.skip("needs xfuser", allow_module_level=True)

from tests.stacks.hosts import assert_agrees
from tests.stacks.xdit_inputs import JOINT, keys_kept, peaked_qkv
from tests.support import denoisers
from tests.support.launcher import run_module
from tests.support.oracle import assert_rows_close

ON_GPU = [pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (1, 2)]


def exact(*tensors, **options):
    return F.scaled_dot_product_attention(*(each.double() for each in tensors), **options)


def check_across_ranks(results, kind, wan):
    ranks, tensors = len(results), peaked_qkv("cpu")
    query, key, value = tensors
    steps = ranks if kind == "ring" else 1
    for rank, result in enumerate(results):
        blocks = len(wan.model.blocks)
        served = {"Wan": blocks * (steps + 1), "plain": steps, "causal": min(steps, rank + 1)}
        own_query = query.chunk(ranks, dim=2)[rank]
        expected = {
            "plain": exact(own_query, key, value),
            "causal": exact(*tensors, is_causal=True).chunk(ranks, dim=2)[rank],
        }
        if ranks > 1:
            pairs = (own_query, query), (key, key), (value, value)
            joined = (torch.cat([main, each[:, :, :JOINT]], dim=2) for main, each in pairs)
            expected["joint"], served["joint"] = exact(*joined), steps
        assert {name: each["served"] for name, each in result.items()} == served
        assert not any(each["declined"] for each in result.values())
        for name, out in expected.items():
            assert_rows_close(result[name]["out"], out)
    stock = wan.step().cpu()
    return max(assert_agrees(result["Wan"]["out"], stock) for result in results)


def check_within_a_rank(result):
    query, key, value = peaked_qkv("cpu")
    masked = exact(query, key, value, attn_mask=keys_kept("cpu")[:, None, None, :])
    expected = {
        **dict.fromkeys(("mask", "indices", "compiled"), (masked, 1, 0)),
        # These two are xDiT's to compute.
        "float32": (exact(query, key, value), 0, 1),
        "short causal": (exact(query[:, :, :100], key, value, is_causal=True), 0, 0),
    }
    for name, (out, served, declined) in expected.items():
        assert (result[name]["served"], result[name]["declined"]) == (served, declined), name
        assert_rows_close(result[name]["out"].bfloat16(), out)


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), *ON_GPU])
def test_every_call_is_served_and_matches_one_process(
    device, ranks, tmp_path, subtests, record_property
):
    run_module("tests.stacks.xdit_ranks", device, ranks, tmp_path, on_gpu=device != "cpu")
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    wan = denoisers.build("Wan", device)
    for kind in ("ulysses", "ring"):
        with subtests.test(kind):
            distance = check_across_ranks([each[kind] for each in results], kind, wan)
            record_property("figure", f"xDiT's Wan, {kind} {ranks} on {device}: {distance:.2e}")
    with subtests.test("within a rank"):
        check_within_a_rank(results[0]["alone"])
