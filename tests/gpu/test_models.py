"""Real models under `patch`, at their published widths and lengths."""

import copy
import re

import pytest
import torch

import b200_attn
from b200_attn import _C
from b200_attn._pattern import PLAIN
from tests.support.oracle import Inputs, check, relative_l2, sample_rows

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

from tests.models import pretrained
from tests.support import denoisers

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def strict_mode():
    """Off, since it would override the patch's choice of SDPA. The counters are checked instead."""
    b200_attn.stats(reset=True)


@pytest.fixture
def launch_errors(monkeypatch):
    """Checks each launch against float64, since a small error does not reach the output."""
    unchecked, errors = _C.forward, []

    def checked(query, key, value, mask, causal, scale, with_lse, *others):
        out, *rest = unchecked(query, key, value, mask, causal, scale, with_lse, *others)
        *_, is_probe, _ = others  # the self-check judges its own launches
        if is_probe:
            return out, *rest
        assert others[: len(PLAIN)] == PLAIN

        def outer_heads(tensor):
            return None if tensor is None else tensor[:, :: max(1, tensor.size(1) - 1)]

        inputs = Inputs(*map(outer_heads, (query, key, value, mask)), causal, scale)
        rows = sample_rows(query.size(2), query.device)
        errors.append(check(inputs, outer_heads(out), rows=rows))
        return out, *rest

    monkeypatch.setattr(_C, "forward", checked)
    return errors


def assert_counts(served):
    stats = b200_attn.stats(reset=True)
    assert (stats.served, stats.declined, stats.copies) == (served, 0, 0), stats


def assert_only_short_calls_are_left(calls):
    """Such as those within a prompt or a sound track."""
    stats = b200_attn.stats(reset=True)
    assert (stats.served + stats.declined, stats.copies) == (calls, 0), stats
    for row in (row for row in stats.rows if row.kernel is None):
        assert row.reason == "SDPA is faster at this shape"
        assert min(map(int, re.findall(r"(\d+),\d+]", row.shape))) <= 256, stats


@pytest.mark.huge
@pytest.mark.parametrize("name", denoisers.BUILDERS)
def test_the_calls_are_served_and_the_output_agrees(name, launch_errors, record_property):
    denoiser = denoisers.build(name, "cuda", published=True)
    stock = denoiser.step()
    with b200_attn.patch():
        patched = denoiser.step()
    difference = relative_l2(patched, stock.double())
    record_property(
        "figure",
        f"{name}: {difference:.2e} from stock, worst attention row "
        f"{max(launch_errors, default=0):.2e} from float64\n{b200_attn.stats()}",
    )
    assert_only_short_calls_are_left(denoiser.attention_calls)
    assert difference <= denoisers.TOLERANCE

    with b200_attn.patch(denoiser.model):
        assert torch.equal(denoiser.step(), patched)
    assert_only_short_calls_are_left(denoiser.attention_calls)


@pytest.mark.huge
@pytest.mark.parametrize("name", denoisers.BUILDERS)
def test_the_mean_of_v_in_place_of_attention_does_not_agree(name, monkeypatch, record_property):
    def wrong_attention(query, key, value, *arguments, **options):
        return denoisers.mean_of_v(query, value).contiguous()

    denoiser = denoisers.build(name, "cuda", published=True)
    stock = denoiser.step()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrong_attention)
    difference = relative_l2(denoiser.step(), stock.double())
    record_property("figure", f"{name}: the mean of V is {difference:.2e} from stock")
    assert difference > denoisers.TOLERANCE


def test_the_diffusers_backend_gives_the_bits_of_the_patch():
    from b200_attn.integrations.diffusers import register

    denoiser = denoisers.build("LTX-2", "cuda")
    with b200_attn.strict():  # or the tiny model's calls would be left to SDPA
        with b200_attn.patch():
            patched = denoiser.step()
        denoiser.model.set_attention_backend(register())
        assert torch.equal(denoiser.step(), patched)
    assert_counts(2 * denoiser.attention_calls)


def test_a_patched_model_compiles_to_one_graph():
    denoiser = denoisers.build("Wan", "cuda", blocks=1)
    stock = denoiser.step()
    torch.compiler.reset()
    with b200_attn.patch(denoiser.model), b200_attn.strict():
        denoiser.model.compile(fullgraph=True, backend="aot_eager")
        patched = denoiser.step()
    assert_counts(denoiser.attention_calls)
    assert relative_l2(patched, stock.double()) <= denoisers.TOLERANCE


def test_a_pretrained_model_predicts_the_same(record_property):
    try:
        model = pretrained.load("cuda")
    except OSError as error:
        pytest.skip(f"{pretrained.MODEL} could not be loaded: {error}")
    _, exact_tokens = pretrained.predict(copy.deepcopy(model).float(), size=518)
    stock, stock_tokens = pretrained.predict(model, size=518)
    with b200_attn.patch():
        patched, patched_tokens = pretrained.predict(model, size=518)
    ours, theirs = (relative_l2(each, exact_tokens) for each in (patched_tokens, stock_tokens))
    record_property(
        "figure",
        f"DINOv2: predicts {patched}, stock {stock}; class tokens {ours:.2e} from float32, "
        f"stock {theirs:.2e}",
    )
    assert_counts(model.config.num_hidden_layers)
    assert patched == stock == list(range(len(stock)))
    assert ours <= 2 * theirs
