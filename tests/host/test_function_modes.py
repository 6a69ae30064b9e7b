"""Function modes and tensor subclasses see a patched call as they see SDPA's."""

import subprocess
import sys
import textwrap
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import b200_attn
from b200_attn._scope import stock_sdpa
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal, qkv

SDPA = F.scaled_dot_product_attention
LENGTH = 130

pytestmark = pytest.mark.usefixtures("simulated_gpu")


class Model(torch.nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value=value)


class AddsKeys(TorchFunctionMode):
    """Appends another rank's keys. It knows SDPA by looking up its name, as ParaAttention does."""

    def __init__(self, heads=2):
        super().__init__()
        self.keys = normal(1, heads, 20, 64)

    def is_sdpa(self, func):
        return func is F.scaled_dot_product_attention

    def pass_on(self, func, *tensors):
        return F.scaled_dot_product_attention(*tensors[:2], value=tensors[2])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not self.is_sdpa(func):
            return func(*args, **(kwargs or {}))
        query, key = args  # as they were given
        key, value = torch.cat([key, self.keys], 2), torch.cat([kwargs["value"], self.keys], 2)
        return self.pass_on(func, query, key, value)


class KnowsItFromImport(AddsKeys):
    def is_sdpa(self, func):
        return func is SDPA

    def pass_on(self, func, *tensors):
        return func(*tensors[:2], value=tensors[2])


def inputs_after(modes, tensors):
    """What one process would attend to. The mode that was entered last comes first."""
    query, key, value = tensors
    added = [mode.keys for mode in reversed(modes)]
    return Inputs(query, torch.cat([key, *added], 2), torch.cat([value, *added], 2))


@pytest.fixture(params=["process", "model"])
def model(request):
    model = Model()
    with b200_attn.patch(model if request.param == "model" else None):
        yield model
    assert F.scaled_dot_product_attention is SDPA


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "kinds",
    [(AddsKeys, KnowsItFromImport), (KnowsItFromImport, AddsKeys)],
    ids=["by name, by import", "by import, by name"],
)
def test_each_mode_sees_the_call_once_and_the_rest_is_served(simulated_gpu, model, kinds, compiled):
    torch.compiler.reset()
    modes, tensors = [kind() for kind in kinds], qkv(q_len=LENGTH)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with modes[0], modes[1]:
        out = run(*tensors)
        assert torch.overrides._get_current_function_mode_stack() == modes
    expected = inputs_after(modes, tensors)
    check(expected, out)
    [launch] = simulated_gpu.launches
    assert torch.equal(launch.key, expected.key)
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)


class ImportedItByName(torch.nn.Module):
    def forward(self, query, key, value):
        return SDPA(query, key, value=value)


def _exported(model, tensors):
    with b200_attn.keep_in_export():
        return torch.export.export(model, tuple(tensors)).module()


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("kind", [AddsKeys, KnowsItFromImport])
@pytest.mark.parametrize("whole_process", [False, True], ids=["model", "process"])
def test_sdpa_imported_by_name_is_seen_and_served(whole_process, kind, how):
    torch.compiler.reset()
    run, tensors, mode = ImportedItByName(), qkv(q_len=LENGTH), kind()
    with b200_attn.patch(None if whole_process else run), mode:
        if how == "compiled":
            run = torch.compile(run, fullgraph=True, backend="aot_eager")
        if how == "exported":
            run = _exported(run, tensors)
        out = run(*tensors)
    check(inputs_after([mode], tensors), out)
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)


def test_a_mode_is_seen_by_the_first_compilation_of_a_process():
    """Some of the compiler's tables are made then, and our hook into it too."""
    program = f"""
import b200_attn, torch
from {__name__} import SDPA, AddsKeys, Model, inputs_after, qkv
b200_attn.patch()
tensors = qkv()
with AddsKeys() as mode:
    out = torch.compile(Model(), fullgraph=True, backend="aot_eager")(*tensors)
assert torch.equal(out, SDPA(**inputs_after([mode], tensors).arguments()))
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_a_mode_with_a_graph_break(model):
    class Breaks(AddsKeys):
        def is_sdpa(self, func):
            if func is SDPA:
                torch._dynamo.graph_break()
            return super().is_sdpa(func)

    torch.compiler.reset()
    compiled, tensors, mode = torch.compile(model, backend="aot_eager"), qkv(q_len=LENGTH), Breaks()
    for _ in range(2):
        with mode:
            out = compiled(*tensors)
        check(inputs_after([mode], tensors), out)
    assert b200_attn.stats().served == 2


def test_a_declined_call_is_seen_once_too(model, real_speed_rule):
    tensors = qkv(heads=128, q_len=9)
    with AddsKeys(heads=128) as mode:
        out = model(*tensors)
    assert torch.equal(out, stock_sdpa(**inputs_after([mode], tensors).arguments()))
    assert b200_attn.stats().declined == 1


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_public_drop_in_shows_its_call_to_modes(compiled):
    class Adds(AddsKeys):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if self.is_sdpa(func):
                args, kwargs = args[:2], {"value": args[2]}
            return super().__torch_function__(func, types, args, kwargs)

    torch.compiler.reset()
    run, tensors = b200_attn.sdpa, qkv(q_len=LENGTH)
    with Adds() as mode:
        out = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(
            *tensors
        )
    check(inputs_after([mode], tensors), out)
    assert b200_attn.stats().served == 1


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_default_device_changes_nothing(model, compiled):
    torch.compiler.reset()
    tensors, mode = qkv(q_len=LENGTH), AddsKeys()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with torch.device("cpu"):
        alone = run(*tensors)
        with mode:
            with_mode = run(*tensors)
    check(Inputs(*tensors), alone)
    check(inputs_after([mode], tensors), with_mode)
    assert b200_attn.stats().served == 2


def test_an_exception_in_a_mode_leaves_the_stack_and_the_patch(model):
    class Fails(AddsKeys):
        def pass_on(self, func, *tensors):
            raise KeyError

    with Fails() as mode:
        with pytest.raises(KeyError):
            model(*qkv(q_len=LENGTH))
        assert torch.overrides._get_current_function_mode_stack() == [mode]
    model(*qkv(q_len=LENGTH))
    assert b200_attn.stats().served == 1


def test_one_thread_s_mode_does_not_unpatch_another_thread(model):
    tensors = qkv(q_len=LENGTH)

    class Waits(AddsKeys):
        def is_sdpa(self, func):
            if func is SDPA and threading.current_thread() is threading.main_thread():
                pool.submit(model, *tensors).result()
                pool.submit(run_under_a_mode).result()
            return super().is_sdpa(func)

    def run_under_a_mode():
        with Waits() as mode:
            out = model(*tensors)
        check(inputs_after([mode], tensors), out)

    with ThreadPoolExecutor(1) as pool:
        run_under_a_mode()
    assert b200_attn.stats().served == 3


def test_a_subclass_recognises_sdpa(model):
    class Negates(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return -result if func is F.scaled_dot_product_attention and func is SDPA else result

    query, key, value = qkv(q_len=LENGTH)
    assert torch.equal(
        model(query, key.as_subclass(Negates), value), -stock_sdpa(query, key, value)
    )
    assert b200_attn.stats().reasons == {"key is a tensor subclass (Negates)": 1}


def _in_attribute():
    class Mode(AddsKeys):
        def is_sdpa(self, func):
            return func is self.stored

    mode = Mode()
    mode.stored = F.scaled_dot_product_attention
    return mode


def _in_another_object():
    class Mode(AddsKeys):
        def is_sdpa(self, func):
            return func is self.settings.function

    mode = Mode()
    mode.settings = SimpleNamespace(function=F.scaled_dot_product_attention)
    return mode


def _in_closure():
    stored = F.scaled_dot_product_attention

    class Mode(AddsKeys):
        def is_sdpa(self, func):
            return func is stored

        def pass_on(self, func, *tensors):
            return stored(*tensors[:2], value=tensors[2])

    return Mode()


def _imported(source):
    """A mode from a library that is imported now."""
    name = f"library_{uuid.uuid4().hex}"
    library = sys.modules[name] = ModuleType(name)  # where the compiler looks for it
    vars(library).update(AddsKeys=AddsKeys, torch=torch, F=F)
    exec(textwrap.dedent(source), vars(library))
    return library.Mode()


STORES = {
    "in an attribute": _in_attribute,
    "in another object": _in_another_object,
    "in a closure": _in_closure,
    "in a table": lambda: _imported("""
        HANDLED = {"attention": {F.scaled_dot_product_attention: True}}
        def is_handled(func):
            return func in HANDLED["attention"]
        class Mode(AddsKeys):
            def is_sdpa(self, func):
                return is_handled(func)
        """),
    **{
        f"only to call it, and compares with {compared}": lambda compared=compared: _imported(f"""
            from torch.nn.functional import scaled_dot_product_attention as stored
            class Mode(AddsKeys):
                def is_sdpa(self, func):
                    return func is {compared}.scaled_dot_product_attention
                def pass_on(self, func, *tensors):
                    return stored(*tensors[:2], value=tensors[2])
            """)
        for compared in ("F", "torch._C._nn")
    },
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("how", STORES)
def test_a_mode_that_stores_sdpa_during_a_patch_sees_the_call_once(how, compiled):
    torch.compiler.reset()
    tensors = qkv(q_len=LENGTH)
    run = torch.compile(Model(), fullgraph=True, backend="aot_eager") if compiled else Model()
    with b200_attn.patch():
        modes = [AddsKeys(), STORES[how](), KnowsItFromImport()]
        with modes[0], modes[1], modes[2]:
            out = run(*tensors)
            assert torch.overrides._get_current_function_mode_stack() == modes
    check(inputs_after(modes, tensors), out)
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)


def test_a_mode_that_stores_sdpa_during_a_patch_may_break_the_graph():
    torch.compiler.reset()
    compiled, tensors = torch.compile(Model(), backend="aot_eager"), qkv(q_len=LENGTH)
    with b200_attn.patch():
        stored = F.scaled_dot_product_attention

        class Breaks(AddsKeys):
            def is_sdpa(self, func):
                if func is stored:
                    torch._dynamo.graph_break()
                return func is stored

        for _ in range(2):
            with Breaks() as mode:
                out = compiled(*tensors)
            check(inputs_after([mode], tensors), out)
    assert b200_attn.stats().served == 2


def test_a_subclass_that_stores_sdpa_during_a_patch_recognises_it():
    query, key, value = qkv(q_len=LENGTH)
    with b200_attn.patch():
        negated = {F.scaled_dot_product_attention}

        class Negates(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                result = super().__torch_function__(func, types, args, kwargs)
                return -result if func in negated else result

        out = Model()(query, key.as_subclass(Negates), value)
    assert torch.equal(out, -stock_sdpa(query, key, value))


def test_a_patched_model_that_starts_in_another_thread_does_not_hide_a_call_from_a_mode():
    has_started, may_end = threading.Event(), threading.Event()

    class Waits(torch.nn.Module):
        def forward(self):
            has_started.set()
            may_end.wait(60)
            return Model()(*tensors)

    class IsInterrupted(AddsKeys):
        def is_sdpa(self, func):
            if func is SDPA:  # its caller has looked the name up, and it has yet to
                pool.submit(patched)
                has_started.wait(60)
            return super().is_sdpa(func)

    tensors = qkv(q_len=LENGTH)
    b200_attn.patch(patched := Waits())
    with ThreadPoolExecutor(1) as pool, IsInterrupted() as mode:
        try:
            out = Model()(*tensors)
        finally:
            may_end.set()
    assert torch.equal(out, SDPA(**inputs_after([mode], tensors).arguments()))
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (1, 0)
