"""What an earlier release stored still loads and runs, and what it accepted is still accepted."""

import inspect
import json
import pickle
import pickletools
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import b200_attn
from b200_attn.integrations import comfyui
from tests.host import released
from tests.support.oracle import Inputs, check
from tests.support.sparse import check_varlen, pack
from tests.support.tensors import normal, qkv

FIRST, SECOND = (Path(released.__file__).parent / name for name in ("0.1.0", "4886771"))
PRECISIONS = {None: "exact", "exact": "exact", "8bit": "8bit"}  # by an integration's setting
SIGNATURES = dict(
    line.removesuffix(")").split("(", 1)
    for line in (FIRST / "signatures.txt").read_text().splitlines()
)


def unpickle(name, folder=FIRST):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def program(name, folder=FIRST):
    return torch.export.load(folder / f"{name}.pt2").module()


def is_served(model):
    x = normal(1, 2, 130, 64)
    b200_attn.stats(reset=True)
    check(Inputs(x, x, x), model(x))
    return b200_attn.stats().served == 1


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        *((name, FIRST) for name in ("patched", "wrapped", "forced")),
        *((name, SECOND) for name in ("wrapped", "wrapped_before", "forced")),
    ],
)
@pytest.mark.parametrize("by_name", [True, False], ids=["unpatch(model)", "unpatch()"])
def test_a_patched_model_is_served_until_it_is_unpatched(simulated_gpu, name, folder, by_name):
    model = unpickle(name, folder)
    b200_attn.patch(model).remove()
    assert is_served(model)
    b200_attn.unpatch(model if by_name else None)
    assert not is_served(model)


def test_a_patch_that_was_switched_off_stays_off(simulated_gpu):
    model = unpickle("unpatched")
    assert not is_served(model)
    with b200_attn.patch(model):
        assert is_served(model)


def test_a_pickle_keeps_its_precisions(pinned_gpu):
    x = normal(1, 1, 66, 128)
    assert pinned_gpu.precisions_of(unpickle("eight_bit"), x) == ["exact", "8bit"]
    assert pinned_gpu.precisions_of(unpickle("ltx"), x[0], x[0], x[0], 1) == ["8bit"]


def test_each_part_of_a_model_keeps_the_precision_that_it_had(pinned_gpu):
    x = normal(1, 1, 66, 128)
    for patches, (model, precisions) in unpickle("precisions", SECOND).items():
        assert pinned_gpu.precisions_of(model, x) == precisions, patches
        assert pinned_gpu.precisions_of(pickle.loads(pickle.dumps(model)), x) == precisions, patches


def test_a_new_pickle_holds_a_plain_record_and_names_one_function():
    b200_attn.patch(model := released.Model(), precision="8bit")
    assert model.__reduce_ex__(4)[1][0] == {"version": 3, "precision": "8bit", "force": False}
    strings = [str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(model))]
    assert [each for each in strings if "b200_attn" in each] == ["b200_attn._compat"]


def test_an_old_pickle_loses_its_wrappers():
    model = unpickle("forced", SECOND)
    b200_attn.unpatch(model)
    assert type(model) is released.Model and vars(model).keys() == vars(released.Model()).keys()


def test_a_forced_patch_still_sets_another_function_aside(pinned_gpu, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *x: x[0])
    assert pinned_gpu.precisions_of(unpickle("forced", SECOND), normal(1, 1, 66, 128)) == ["8bit"]


def test_a_model_that_holds_our_functions(simulated_gpu):
    model, x = unpickle("functions", SECOND), normal(1, 2, 130, 64)
    for function in model.functions:
        check(Inputs(x, x, x), function(x, x, x))
    assert b200_attn.stats(reset=True).served == 2  # the first follows the patches
    with b200_attn.patch():
        model(x)
    assert b200_attn.stats().served == 3


@pytest.mark.parametrize("setting", PRECISIONS)
def test_ltx_s_callable_and_comfyui_s_options(pinned_gpu, setting):
    x = normal(1, 66, 128)
    options = unpickle("comfyui", SECOND)[setting]["transformer_options"]
    for function, *arguments in (
        (unpickle("ltx", SECOND)[setting], x, x, x, 1),
        (options["optimized_attention_override"], None, x, x, x, 1),
    ):
        assert pinned_gpu.precisions_of(function, *arguments) == [PRECISIONS[setting]]
        with b200_attn.patch(precision="8bit"):
            assert pinned_gpu.precisions_of(function, *arguments) == [setting or "8bit"]


def test_a_comfyui_workflow_runs(pinned_gpu):
    x = normal(1, 66, 128)
    for step in json.loads((SECOND / "workflow.json").read_text()).values():
        node = comfyui.NODE_CLASS_MAPPINGS[step["class_type"]]
        declared = node.INPUT_TYPES()
        required, inputs = declared["required"].keys(), step["inputs"]
        assert required <= inputs.keys() <= required | declared["optional"].keys()
        model = SimpleNamespace(clone=lambda: SimpleNamespace(model_options={}))
        [model] = getattr(node(), node.FUNCTION)(**inputs | {"model": model})
        override = model.model_options["transformer_options"]["optimized_attention_override"]
        expected = PRECISIONS[inputs.get("precision")]
        assert pinned_gpu.precisions_of(override, None, x, x, x, 1) == [expected]


@pytest.mark.parametrize("name", ["patched", "patched_strict"])
def test_a_program_that_was_exported_from_a_patched_model_runs(pinned_gpu, name):
    expected = normal(2, 2, 77, 128)
    out = program(name, SECOND)(expected)
    assert ["8bit" in kernel for kernel in pinned_gpu.kernels] == [False, True, True]
    for _ in range(3):
        expected = b200_attn.attention(expected, expected, expected)
    assert torch.equal(out, expected)


def test_a_program_with_each_pattern_served_and_declined_runs(simulated_gpu):
    tensors, blocks = qkv(2, 2, 200, head_dim=128), torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]]) > 0
    packed = pack([70, 3], [60, 9])
    results = iter(program("patterns", SECOND)(*tensors, blocks, *packed[:5]))
    for size in (128, 32):
        narrowed = (each[..., :size] for each in tensors)
        check(Inputs(*narrowed, block_mask=blocks, block_size=(128, 64)), *next(results))
    for size in (64, 32):
        narrowed = {name: getattr(packed, name)[..., :size] for name in ("query", "key", "value")}
        check_varlen(packed._replace(**narrowed), *next(results), is_causal=True)
    assert b200_attn.stats().served == 2


def test_an_exported_refusal_raises():
    with pytest.raises(b200_attn.UnsupportedAttention, match="head size"):
        program("refuse", SECOND)(*qkv(2, 2, 77, head_dim=32))


@pytest.mark.parametrize(("name", "served"), [("attention", 1), ("blockwise", 0)])
def test_an_exported_program_runs(simulated_gpu, name, served):
    tensors = qkv(2, 2, 77)
    check(Inputs(*tensors, is_causal=True), *program(name)(*tensors))
    assert b200_attn.stats().served == served


@pytest.mark.parametrize(
    ("name", "suffix"), [("patterned", "sparse"), ("eight_bit", "8bit_sparse")]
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


def parameters_of(function):
    return [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]


def positional(parameters):
    return [each for each in parameters if each.kind < each.KEYWORD_ONLY]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_only_gained_optional_parameters(name):
    parameters = SIGNATURES[name]
    if name == "b200_attn.patch":  # it still takes "exact", but by default has no say
        parameters = parameters.replace("'exact'", "None")
    old = parameters_of(eval(f"lambda {parameters}: None"))
    new = parameters_of(pkgutil.resolve_name(name))
    assert positional(new)[: len(positional(old))] == positional(old)
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and each.default is each.empty] == []
