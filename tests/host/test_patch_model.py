"""`patch(model)`, with the launch simulated."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import b200_attn
from tests.support.oracle import Inputs, assert_rows_close, check
from tests.support.tensors import normal

SDPA = F.scaled_dot_product_attention

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    b200_attn.unpatch()
    torch.compiler.reset()
    assert F.scaled_dot_product_attention is SDPA


class Attention(torch.nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


class Model(torch.nn.Module):
    """It attends twice: in a layer, and by itself."""

    def __init__(self):
        super().__init__()
        self.layer = Attention()

    def forward(self, x, between=None):
        x = self.layer(x)[..., :64]
        if between is not None:
            between()
        return F.scaled_dot_product_attention(x, x, x)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Attention()

    def forward(self, x):
        return self.layer(x)


def served(function, length=130, **options):
    b200_attn.stats(reset=True)
    with torch.no_grad():
        function(normal(2, length, 128), **options)
    return b200_attn.stats().served


def test_only_that_model_is_patched_and_nothing_is_left_behind():
    model, other = Model(), Model()
    with b200_attn.patch(model):
        assert (served(model), served(model.layer), served(other)) == (2, 1, 0)
        assert F.scaled_dot_product_attention is SDPA
        assert served(model.forward) == 2
        assert inspect.signature(model.forward) == inspect.signature(other.forward)
        assert (repr(model), str(type(model))) == (repr(other), str(Model))
    assert served(model) == 0
    assert (type(model), type(model.layer)) == (Model, Attention)
    assert vars(model).keys() == vars(other).keys()
    assert vars(model.layer).keys() == vars(other.layer).keys()


def test_patches_nest_and_overlap():
    model, other = Model(), Model()
    b200_attn.patch(model.layer)
    b200_attn.patch(other)
    with b200_attn.patch(model), b200_attn.patch():
        with b200_attn.patch(model):
            assert served(model) == 2
        assert served(model) == 2
    assert served(model) == 1
    b200_attn.unpatch(model)
    assert (served(model), served(other)) == (0, 2)
    b200_attn.unpatch()
    assert served(other) == 0


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_nothing_in_force(kind):
    def fail():
        raise kind

    b200_attn.patch(model := Model())
    for run in (model, model.forward, torch.compile(model, backend="eager")):
        with pytest.raises(kind):
            served(run, between=torch.compiler.disable(fail))
        assert (served(Model()), served(model)) == (0, 2)


def test_another_thread_keeps_sdpa_while_the_model_runs():
    query, key = normal(1, 2, 130, 64), normal(1, 2, 150, 64)

    def attend():
        out = F.scaled_dot_product_attention(query, key, key, causal_lower_right(130, 150))
        check(Inputs(query, key, key, torch.ones(130, 150, dtype=torch.bool).tril(20)), out)

    b200_attn.patch(model := Model())
    with ThreadPoolExecutor(1) as pool:
        assert served(model, between=lambda: pool.submit(attend).result()) == 2
        assert b200_attn.stats().declined == 0
        # A patched model that ends in one thread leaves the other thread's run patched.
        x = normal(2, 130, 128)
        assert served(model, between=lambda: pool.submit(model, x).result()) == 4


def test_another_library_s_wrappers_survive():
    model = Model()
    model.forward = earlier = functools.partial(model.forward)
    with b200_attn.patch(model):
        assert served(model) == 2
    assert model.forward is earlier
    with b200_attn.patch(model):
        model.forward = later = functools.partial(model.forward)
        assert served(model) == 2
    assert model.forward is later
    assert served(model) == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_on_its_own(clone):
    model = torch.nn.Sequential(Attention(), torch.nn.Linear(128, 1, dtype=torch.bfloat16))
    with b200_attn.patch(model):
        twin = clone(model)
    assert (served(model), served(twin)) == (0, 1)
    torch.nn.init.zeros_(twin[1].weight)
    assert (twin(normal(1, 130, 128)) == twin[1].bias).all()
    b200_attn.unpatch(twin)
    assert served(twin) == 0


def test_containers_and_pytorch_s_own_layer():
    blocks = torch.nn.ModuleList([Model(), Model()])
    b200_attn.patch(blocks)
    assert served(blocks[1]) == 2
    layer = torch.nn.MultiheadAttention(128, 2, dtype=torch.bfloat16)
    b200_attn.patch(layer)
    assert served(lambda x: layer(*[x.transpose(0, 1)] * 3, need_weights=False)) == 1


def test_what_is_not_a_model_is_refused():
    for function in (b200_attn.patch, b200_attn.unpatch):
        with pytest.raises(TypeError, match="Module or a diffusers pipeline, not str"):
            function("model")


@pytest.mark.parametrize("patch_first", [True, False])
def test_it_compiles_to_one_graph_for_every_length(patch_first):
    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    if patch_first:
        b200_attn.patch(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    if not patch_first:
        b200_attn.patch(compiled)
    assert [served(compiled, length) for length in (130, 200, 333)] == [2, 2, 2]
    assert counter.frame_count == 1
    assert F.scaled_dot_product_attention is SDPA


def test_compiled_code_is_not_shared_with_an_unpatched_twin():
    model, twin = Model(), Model()
    for each in (model, twin):
        each.compile(fullgraph=True, backend="eager")
    assert served(model) == 0
    with b200_attn.patch(model):
        assert (served(model), served(twin), served(model)) == (2, 0, 2)
    assert served(model) == 0


def test_compiled_blocks_inside_an_eager_model():
    model, twin = torch.nn.Sequential(Model()), torch.nn.Sequential(Model())
    for each in (model, twin):
        each[0].compile(fullgraph=True, backend="eager")
    b200_attn.patch(model)
    assert (served(twin), served(model), served(twin)) == (0, 2, 0)


def test_a_graph_break_keeps_the_patch_and_its_bounds():
    b200_attn.patch(model := Model())
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        assert served(compiled, between=torch.compiler.disable(lambda: None)) == 2
        assert F.scaled_dot_product_attention is SDPA
    assert served(Model()) == 0


def test_unpatch_finds_a_copy():
    b200_attn.patch(model := Model())
    twin = copy.deepcopy(model)
    b200_attn.unpatch()
    assert served(twin) == 0
    assert vars(twin).keys() == vars(Model()).keys()


@pytest.mark.parametrize("unpatch_inside", [True, False])
def test_a_patch_made_while_another_thread_is_in_a_model_is_not_left_behind(unpatch_inside):
    def patch_process():
        handle = b200_attn.patch()
        if unpatch_inside:
            handle.remove()
        return handle

    b200_attn.patch(model := Model())
    handles = []
    with ThreadPoolExecutor(1) as pool:
        assert (
            served(model, between=lambda: handles.append(pool.submit(patch_process).result())) == 2
        )
    assert served(Model()) == (0 if unpatch_inside else 2)
    handles[0].remove()
    assert served(Model()) == 0


def test_another_thread_s_compiled_models_are_untouched_by_a_run_and_leave_it_patched():
    model, twin, counter = Model(), Model(), CompileCounterWithBackend("eager")
    b200_attn.patch(model)
    b200_attn.patch(twin)
    unpatched = torch.compile(Attention(), fullgraph=True, backend=counter)
    patched = torch.compile(twin, fullgraph=True, backend="eager")
    assert served(unpatched) == 0

    def elsewhere():
        assert (served(unpatched), served(patched)) == (0, 2)
        b200_attn.stats(reset=True)

    with ThreadPoolExecutor(1) as pool:
        assert served(model, between=lambda: pool.submit(elsewhere).result()) == 1
    assert counter.frame_count == 1


def test_many_threads_in_and_out_of_a_model_each_get_their_own_fate():
    b200_attn.patch(model := Model())
    x = normal(1, 66, 128)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: each(x), [model, Model()] * 100))
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (200, 0)


@pytest.mark.parametrize("options", [{}, {"precision": "8bit"}, {"force": True}], ids=str)
def test_blocks_that_are_compiled_one_by_one_share_one_graph(options):
    model, counter = torch.nn.Sequential(*(Block() for _ in range(12))), CompileCounter()
    for block in model:
        block.compile(fullgraph=True, backend=counter)
    with b200_attn.patch(model, **options):
        assert (served(model), counter.frame_count) == (12, 1)
    assert (served(model), counter.frame_count) == (0, 2)


def test_a_patch_around_each_request_compiles_once():
    model, counter = Model(), CompileCounter()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(12):
        with b200_attn.patch(model):
            assert served(compiled) == 2
    assert counter.frame_count == 1


def test_many_kinds_of_patched_model_do_not_use_up_each_other_s_graphs():
    for index in range(12):
        model = type(f"Model{index}", (Model,), {})()
        b200_attn.patch(model)
        assert served(torch.compile(model, fullgraph=True, backend="eager")) == 2


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)


@pytest.mark.parametrize("part", ["", "layer"], ids=["model", "layer"])
@pytest.mark.parametrize("needs_gradient", [False, True], ids=["inference", "training"])
def test_it_compiles_with_a_checkpoint_around_the_attention_layer(needs_gradient, part):
    model, x = Checkpointed(), normal(2, 130, 128, requires_grad=needs_gradient)
    expected = model(x)
    b200_attn.patch(model.get_submodule(part), precision="exact")
    out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert b200_attn.stats().served == 1
    assert_rows_close(out.detach(), expected.detach().double())
    if needs_gradient:
        ours, theirs = (torch.autograd.grad(each.sum(), x)[0] for each in (out, expected))
        assert_rows_close(ours, theirs.double())


@pytest.mark.parametrize("replicate", [torch.nn.Module._replicate_for_data_parallel, copy.copy])
def test_a_replica_runs_with_its_own_attributes(replicate):
    class Scaled(Attention):
        def forward(self, x):
            return super().forward(x) * self.factor

    model = Scaled()
    model.factor = 1
    b200_attn.patch(model)
    replica = replicate(model)
    replica.factor = 0
    assert served(replica) == 1 and not replica(normal(1, 130, 128)).any()


def test_a_model_is_freed_as_soon_as_it_is_dropped():
    model = Model()
    handle, references = b200_attn.patch(model), list(map(weakref.ref, model.modules()))
    assert served(model) == 2
    gc.disable()
    try:
        del model
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()
    handle.remove()


def test_a_class_that_another_library_puts_on_top_survives():
    model = Model()
    with b200_attn.patch(model):
        model.__class__ = theirs = type("Sharded", (type(model),), {})
        assert served(model) == 2
    assert type(model) is theirs and served(model) == 0
    with b200_attn.patch(model):
        assert served(model) == 2
