"""What an earlier release stored still loads and runs, and what it accepted is still accepted."""

import inspect
import pickle
import pickletools
import pkgutil
from pathlib import Path

import pytest
import torch

import b200_attn
from tests.host import released
from tests.support.oracle import Inputs, check
from tests.support.sparse import check_varlen, pack
from tests.support.tensors import normal, qkv

FOLDER = Path(released.__file__).parent / "0.1.0"
SIGNATURES = dict(
    line.removesuffix(")").split("(", 1)
    for line in (FOLDER / "signatures.txt").read_text().splitlines()
)


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def program(name):
    return torch.export.load(FOLDER / f"{name}.pt2").module()


def is_served(model):
    x = normal(1, 2, 130, 64)
    b200_attn.stats(reset=True)
    check(Inputs(x, x, x), model(x))
    return b200_attn.stats().served == 1


@pytest.mark.parametrize("name", ["patched", "wrapped", "forced"])
@pytest.mark.parametrize("by_name", [True, False], ids=["unpatch(model)", "unpatch()"])
def test_a_patched_model_is_served_until_it_is_unpatched(simulated_gpu, name, by_name):
    model = unpickle(name)
    b200_attn.patch(model).remove()
    assert is_served(model)
    b200_attn.unpatch(model if by_name else None)
    assert not is_served(model)


def test_a_patch_that_was_switched_off_stays_off(simulated_gpu):
    model = unpickle("unpatched")
    assert not is_served(model)
    with b200_attn.patch(model):
        assert is_served(model)


def test_today_s_pickles_name_no_other_place():
    def places(data):
        strings = (argument for _, argument, _ in pickletools.genops(data))
        return {each for each in strings if str(each).startswith("b200_attn")}

    b200_attn.patch(model := released.Model())
    old = (FOLDER / "patched.pickle").read_bytes()
    assert places(pickle.dumps(model)) == places(old) == {"b200_attn._patch"}


def test_a_pickle_keeps_its_precisions(pinned_gpu):
    x = normal(1, 1, 66, 128)
    assert pinned_gpu.precisions_of(unpickle("eight_bit"), x) == ["exact", "8bit"]
    assert pinned_gpu.precisions_of(unpickle("ltx"), x[0], x[0], x[0], 1) == ["8bit"]


def test_the_values_that_the_api_returned():
    stats, explanation, error, handle = unpickle("values")
    assert isinstance(stats, b200_attn.Stats) and isinstance(stats.rows[0], b200_attn.Row)
    assert isinstance(explanation, b200_attn.Explanation)
    assert stats.reasons == {explanation.reason: 1}
    assert isinstance(error, b200_attn.UnsupportedAttention) and error.reason == "why"
    assert isinstance(handle, b200_attn.Patch)
    handle.remove()


@pytest.mark.parametrize(("name", "served"), [("attention", 1), ("blockwise", 0)])
def test_an_exported_program_runs(simulated_gpu, name, served):
    tensors = qkv(2, 2, 77)
    check(Inputs(*tensors, is_causal=True), *program(name)(*tensors))
    assert b200_attn.stats().served == served


@pytest.mark.parametrize(
    ("name", "suffix"), [("patterned", "masked"), ("eight_bit", "8bit_masked")]
)
def test_an_exported_program_with_a_block_mask_runs(pinned_gpu, name, suffix):
    tensors, blocks = qkv(2, 2, 200, head_dim=128), torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]]) > 0
    inputs = Inputs(*tensors, block_mask=blocks, block_size=(128, 64))
    check(inputs, *program(name)(*tensors, blocks))
    assert pinned_gpu.kernels == [f"attention_bf16_d128_{suffix}"]


@pytest.mark.parametrize(("name", "served"), [("varlen", 1), ("packed", 0)])
def test_an_exported_program_with_packed_sequences_runs(simulated_gpu, name, served):
    arguments = pack([70, 3], [60, 9])
    check_varlen(arguments, *program(name)(*arguments[:5]), is_causal=True)
    assert b200_attn.stats().served == served


def test_an_exported_refusal_raises():
    with pytest.raises(b200_attn.UnsupportedAttention, match="cpu"):
        program("refuse")(*qkv(2, 2, 77))


def parameters_of(function):
    return [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]


def positional(parameters):
    return [each for each in parameters if each.kind < each.KEYWORD_ONLY]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_only_gained_optional_parameters(name):
    old = parameters_of(eval(f"lambda {SIGNATURES[name]}: None"))
    new = parameters_of(pkgutil.resolve_name(name))
    assert positional(new)[: len(positional(old))] == positional(old)
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and each.default is each.empty] == []


def test_a_patch_of_nothing_can_be_made_by_hand():
    before = torch.nn.functional.scaled_dot_product_attention
    with b200_attn.Patch([]):
        assert torch.nn.functional.scaled_dot_product_attention is before
