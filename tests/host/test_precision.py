"""Which calls get 8 bits: `precision` on functions and on patches. The launch is simulated."""

import copy
import io
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn import patch
from tests.host.test_released import unpickle
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal, qkv

EXACT, EIGHT = "exact", "8bit"
QKV = ("query", "key", "value")
LONG = 65536  # where 8 bits pay on any GPU


@pytest.fixture
def ran(pinned_gpu):
    """Calls a function of one tensor, and gives the precision of each kernel that it launched."""
    yield lambda function: pinned_gpu.precisions_of(function, normal(1, 1, 66, 128))
    torch.compiler.reset()


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


class Attention(torch.nn.Module):
    def forward(self, x):
        return attend(x)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Attention()

    def forward(self, x):
        return self.layer(x)


class Model(torch.nn.Module):
    """It attends three times: in each block, and then by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x, between=lambda: None):
        x = self.first(x)
        between()
        return attend(self.second(x))


@pytest.mark.parametrize("function", [b200_attn.attention, b200_attn.attention_with_lse])
@pytest.mark.parametrize("blocks", [None, torch.tensor(True)], ids=["dense", "block mask"])
def test_a_direct_call_obeys_its_argument_alone(ran, function, blocks):
    def each_way(x):
        function(x, x, x, block_mask=blocks)
        function(x, x, x, block_mask=blocks, precision=EIGHT)

    assert ran(each_way) == [EXACT, EIGHT]
    for precision in (EXACT, EIGHT):
        with patch(precision=precision):
            assert ran(each_way) == [EXACT, EIGHT]


@pytest.mark.parametrize("wrong", ["8-bit", "EXACT", "", 8, True, torch.int8, ["8bit"]])
def test_any_other_value_raises_before_anything_happens(simulated_gpu, wrong):
    model, tensors = Model(), qkv()
    for function, arguments in [
        *((each, tensors) for each in (b200_attn.attention, b200_attn.attention_with_lse)),
        (b200_attn.explain, tensors),
        (patch, [model]),
        (patch, []),
    ]:
        with pytest.raises(b200_attn.InvalidArgument, match='must be "exact" or "8bit", not '):
            function(*arguments, precision=wrong)
    model(tensors[0])
    assert simulated_gpu.launches == []


def long_call(q_len=LONG, kv_len=LONG, heads=2, kv_heads=2, head_dim=128, **options):
    sizes = {"query": (heads, q_len), "key": (kv_heads, kv_len), "value": (kv_heads, kv_len)}
    tensors = {
        name: torch.empty(1, *size, head_dim, dtype=torch.bfloat16) for name, size in sizes.items()
    }
    return {**tensors, "enable_gqa": True, **options}


def keep(*shape):
    return torch.ones(shape, dtype=torch.bool)


# Each call, and whether it gets 8 bits.
CALLS = {
    "plain": (long_call, True),
    "grouped": (lambda: long_call(kv_heads=1), True),
    "key mask": (lambda: long_call(attn_mask=keep(LONG)), True),
    "expanded key mask": (lambda: long_call(attn_mask=keep(LONG).expand(2, LONG, LONG)), True),
    "key mask by head": (lambda: long_call(attn_mask=keep(2, 1, LONG)), True),
    "grouped, key mask": (lambda: long_call(kv_heads=1, attn_mask=keep(1, 1, LONG)), True),
    "grouped, by head": (lambda: long_call(kv_heads=1, attn_mask=keep(2, 1, LONG)), False),
    "low blocks": (lambda: long_call(block_mask=keep(1), block_size=64), True),
    "high blocks": (lambda: long_call(block_mask=keep(1), block_size=256), True),
    "row mask": (lambda: long_call(attn_mask=keep(LONG, 1)), False),
    "additive mask": (lambda: long_call(attn_mask=torch.zeros(LONG)), False),
    "causal": (lambda: long_call(is_causal=True), False),
    "lower right": (lambda: long_call(300, attn_mask=causal_lower_right(300, LONG)), False),
    "three dimensions": (lambda: {name: long_call()[name][0] for name in QKV}, True),
    "two dimensions": (lambda: {name: long_call()[name][0, 0] for name in QKV}, True),
    "few queries": (lambda: long_call(1000, 32768, heads=32, kv_heads=32), False),
    "few queries in large groups": (lambda: long_call(1000, 32768, heads=32, kv_heads=1), True),
    "few keys": (lambda: long_call(kv_len=77), False),
    "head size 64": (lambda: long_call(head_dim=64), False),
    "negative scale": (lambda: long_call(scale=-0.1), False),
    "zero scale": (lambda: long_call(scale=0.0), False),
}


@pytest.mark.parametrize("arch", [90, 100, 103])
@pytest.mark.parametrize("name", CALLS)
def test_explain_names_the_kernel_that_runs_also_in_strict_mode(
    simulated_gpu, monkeypatch, arch, name
):
    monkeypatch.setenv("B200_ATTN_SELF_CHECK", "0")
    simulated_gpu.arch, simulated_gpu.computes = arch, False
    make, has_eight_bits = CALLS[name]
    arguments = make()
    with b200_attn.strict():
        kernel = b200_attn.explain(**arguments, precision=EIGHT).kernel
        b200_attn.attention(**arguments, precision=EIGHT)
    assert b200_attn.stats().kernels == {kernel: 1}
    assert (EIGHT in kernel) == (has_eight_bits and arch != 103)
    assert EIGHT not in b200_attn.explain(**arguments).kernel


def test_compiled_explain_names_the_kernel_of_a_long_call_of_that_kind(simulated_gpu):
    def names_eight_bits(x, mask, scale):
        return EIGHT in b200_attn.explain(x, x, x, mask, scale=scale, precision=EIGHT).kernel

    torch.compiler.reset()
    compiled = torch.compile(names_eight_bits, fullgraph=True, dynamic=True, backend="eager")
    x = normal(1, 2, 300, 128)
    assert compiled(x, keep(300).expand(300, 300), 0.1)
    assert not compiled(x, keep(300, 300), 0.1)
    assert not compiled(x, keep(300).expand(300, 300), -0.1)


def test_a_compiled_drop_in_takes_a_scale_that_is_a_symbol(pinned_gpu):
    """It asks, outside the graph, which kernel the call would get."""

    def attend(x, scale):
        return b200_attn.sdpa(x, x, x, scale=scale)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    with patch(precision=EIGHT):
        assert pinned_gpu.precisions_of(compiled, normal(1, 2, 300, 128), 0.1) == [EIGHT]


def test_explain_answers_for_the_patch_that_covers_it(simulated_gpu):
    def names_eight_bits(**options):
        return EIGHT in b200_attn.explain(**long_call(), **options).kernel

    assert not names_eight_bits(patched=True)
    assert names_eight_bits(patched=True, precision=EIGHT)
    with patch(precision=EIGHT):
        assert names_eight_bits(patched=True)
        assert not names_eight_bits()


def test_a_fallback_is_sdpa_s_own_result(pinned_gpu):
    tensors = qkv(head_dim=128, dtype=torch.float32)
    expected = F.scaled_dot_product_attention(*tensors)
    assert torch.equal(b200_attn.attention(*tensors, precision=EIGHT), expected)
    with patch(precision=EIGHT):
        assert torch.equal(F.scaled_dot_product_attention(*tensors), expected)
    assert b200_attn.stats().declined == 2


def test_an_exact_patch_of_the_process_holds_until_it_ends(ran):
    def thrice(x):
        for function in (attend, attend, lambda x: b200_attn.sdpa(x, x, x)):
            function(x)

    with patch(precision=EIGHT):
        assert ran(thrice) == [EIGHT] * 3
        with patch():
            assert ran(thrice) == [EIGHT] * 3
        with patch(precision=EXACT):
            assert ran(thrice) == [EXACT] * 3
            with patch(precision=EIGHT):
                assert ran(thrice) == [EXACT] * 3
            assert ran(thrice) == [EXACT] * 3
        assert ran(thrice) == [EIGHT] * 3
    assert ran(thrice) == [EXACT]  # only `sdpa` is left


# The patches, each as its place and its precision or a dash, and what the model's three calls get.
NESTINGS = [
    ("model:8", "888"),
    ("process:8", "888"),
    ("process:- model:-", "xxx"),
    # A patch that names no precision has no say.
    ("process:- model:8", "888"),
    ("process:8 process:- model:- first:-", "888"),
    ("model:- first:8", "8xx"),
    # Chosen layers.
    ("model:8 first:x", "x88"),
    ("process:8 first:x", "x88"),
    ("model:8 second.layer:x", "8x8"),
    # "exact" holds, whatever is newer or narrower.
    ("model:8 model:x", "xxx"),
    ("model:x first:8", "xxx"),
    ("model:x process:8", "xxx"),
    ("model:8 process:x process:8", "xxx"),
]


def apply(model, word):
    place, precision = word.split(":")
    target = None if place == "process" else model.get_submodule(place.removeprefix("model"))
    return patch(target, precision={"8": EIGHT, "x": EXACT, "-": None}[precision])


def in_letters(precisions):
    return "".join("8" if each == EIGHT else "x" for each in precisions)


@pytest.mark.parametrize(("patches", "expected"), NESTINGS)
def test_8_bits_need_one_patch_that_asks_and_none_that_says_exact(ran, patches, expected):
    for words in itertools.permutations(patches.split()):
        model, undoing = Model(), []
        for word in words:
            undoing.append((ran(model), apply(model, word)))
        assert in_letters(ran(model)) == expected, words
        for before, handle in reversed(undoing):
            handle.remove()
            assert ran(model) == before


def test_an_exact_patch_reaches_a_part_that_attends_by_itself(ran):
    outer = torch.nn.Sequential(Model())
    patch(outer[0], precision=EIGHT)
    with patch(outer, precision=EXACT):
        assert ran(outer) == [EXACT] * 3
    assert ran(outer) == [EIGHT] * 3


def test_a_patch_made_while_the_model_runs_holds_at_once(ran):
    patch(model := Model(), precision=EIGHT)
    assert ran(lambda x: model(x, between=lambda: patch(precision=EXACT))) == [EIGHT, EXACT, EXACT]


def test_a_model_s_precision_stays_in_its_thread_and_ends_with_its_run(ran):
    def interrupt():
        raise KeyboardInterrupt

    patch()
    patch(model := Model(), precision=EIGHT)
    with ThreadPoolExecutor(1) as pool:
        precisions = ran(lambda x: model(x, between=lambda: pool.submit(attend, x).result()))
    assert precisions == [EIGHT, EXACT, EIGHT, EIGHT]
    with pytest.raises(KeyboardInterrupt):
        ran(lambda x: model(x, between=interrupt))
    assert ran(attend) == [EXACT]


def test_the_process_s_precision_holds_in_every_thread(ran):
    def elsewhere(x):
        thread = threading.Thread(target=attend, args=[x])
        thread.start()
        thread.join()

    with patch(precision=EIGHT):
        assert ran(elsewhere) == [EIGHT]


def test_a_wrapper_that_cannot_be_removed_has_no_say(ran):
    model = Model()
    with patch(model.first, precision=EXACT):
        wrapped = model.first.forward
        model.first.forward = lambda x: wrapped(x)
    with patch(precision=EIGHT):
        assert ran(model) == [EIGHT] * 3


def test_what_a_function_mode_passes_on_keeps_the_precision(ran):
    class PassOn(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    patch(model := Model(), precision=EIGHT)
    with PassOn():
        assert ran(model) == [EIGHT] * 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_precision_of_each_part(ran, clone):
    model = torch.nn.Sequential(Block(), Block())
    with patch(model[0], precision=EXACT), patch(model), patch(model, precision=EIGHT):
        twin = clone(model)
    assert ran(twin) == [EXACT, EIGHT]
    with patch(precision=EXACT):
        assert ran(twin) == [EXACT, EXACT]
    b200_attn.unpatch(twin)
    with patch(precision=EIGHT):
        assert ran(twin) == [EIGHT, EIGHT]


@pytest.mark.parametrize("name", ["patched", "forced"])
def test_a_release_s_pickle_is_exact_until_it_is_unpatched(ran, name):
    model = unpickle(name)
    with patch(precision=EIGHT):
        assert ran(model) == [EXACT]
        b200_attn.unpatch(model)
        assert ran(model) == [EIGHT]


@pytest.mark.parametrize("place", ["process", "model"])
def test_a_graph_follows_each_change_and_is_compiled_once_for_each_precision(ran, place):
    model, counter = Model(), CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    apply(model, f"{place}:8")
    for _ in range(2):
        assert ran(compiled) == [EIGHT] * 3
        with patch(precision=EXACT):
            assert ran(compiled) == [EXACT] * 3
    assert counter.frame_count == 2
    patch(model.second, precision=EXACT)
    assert ran(compiled) == [EIGHT, EXACT, EIGHT]


def test_compiled_blocks_that_share_their_code_each_get_their_own_precision(ran):
    model, counter = (
        torch.nn.Sequential(*(Block() for _ in range(4))),
        CompileCounterWithBackend("eager"),
    )
    for block in model:
        block.compile(fullgraph=True, backend=counter)
    patch(precision=EIGHT)
    patch(model[1].layer, precision=EXACT)
    assert in_letters(ran(model)) == "8x88"
    assert counter.frame_count == 2


def test_a_graph_break_keeps_the_precision_and_its_bounds(ran):
    patch()
    patch(model := Model(), precision=EIGHT)
    patch(model.second, precision=EXACT)
    compiled, pause = torch.compile(model, backend="eager"), torch.compiler.disable(lambda: None)
    for _ in range(2):
        assert ran(lambda x: attend(compiled(x, between=pause))) == [EIGHT, EXACT, EIGHT, EXACT]


def test_a_compiled_direct_call_follows_its_argument(pinned_gpu):
    torch.compiler.reset()
    compiled = torch.compile(b200_attn.attention_with_lse, fullgraph=True, backend="aot_eager")
    blocks = {"block_mask": torch.tensor([[True, False], [True, True]])}
    inputs = Inputs(*qkv(1, 2, 200, head_dim=128), **blocks)
    for precision in (EIGHT, EXACT):
        check(inputs, *compiled(**inputs.arguments(), precision=precision))
    assert pinned_gpu.kernels == ["attention_bf16_d128_8bit_masked", "attention_bf16_d128_masked"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_precision_that_it_was_exported_with(ran, strict):
    model, file = torch.nn.Sequential(Block(), Block()), io.BytesIO()
    with (
        patch(model, precision=EIGHT),
        patch(model[0], precision=EXACT),
        b200_attn.keep_in_export(),
    ):
        program = torch.export.export(model, (normal(1, 1, 66, 128),), strict=strict)
    torch.export.save(program, file)
    module = torch.export.load(file).module()
    for precision in (EXACT, EIGHT):
        with patch(precision=precision):
            assert ran(module) == [EXACT, EIGHT]


def test_the_op_is_counted_and_agrees_with_its_fake(pinned_gpu):
    tensors = qkv(1, 2, 70, 90, 128)
    with FlopCounterMode(display=False) as counter:
        b200_attn.attention(*tensors, precision=EIGHT)
    assert counter.get_total_flops() == 4 * 2 * 70 * 90 * 128
    assert pinned_gpu.kernels == ["attention_bf16_d128_8bit"]
    arguments = *tensors, None, False, None, True, False, None, 128, 128, None, None, EIGHT
    torch.library.opcheck(torch.ops.b200_attn.attention, arguments, test_utils="test_faketensor")
