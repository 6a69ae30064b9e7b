"""Each integration's `precision`, and how it goes with patches. The launch is simulated."""

import copy
import pickle
import sys
from enum import Enum
from types import SimpleNamespace

import pytest
import torch
import transformers
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import Attention as DiffusersAttention
from torch.utils.checkpoint import checkpoint

import b200_attn
from b200_attn import patch
from b200_attn.integrations import comfyui, diffusers, diffusers_hunyuan_video15, ltx, xdit
from b200_attn.integrations import transformers as transformers_integration
from tests.host.test_released import PRECISIONS, SECOND, unpickle
from tests.support import denoisers
from tests.support.tensors import normal

EXACT, EIGHT = "exact", "8bit"


@pytest.fixture
def ran(pinned_gpu, monkeypatch):
    """Calls a function of [B, L, H * D], and gives the precision of each kernel that it launched.

    xfuser takes seconds to import, so its registry is imitated.
    """
    registry = {Enum("Backend", "SDPA").SDPA: lambda *args, **kwargs: pytest.fail("not served")}
    module = SimpleNamespace(
        ATTENTION_FUNCTION_REGISTRY=registry,
        register_attention_function=lambda backend: lambda new: registry.update({backend: new}),
    )
    monkeypatch.setitem(sys.modules, "xfuser.core.distributed.attention_backend", module)
    with torch.no_grad():
        yield lambda function: pinned_gpu.precisions_of(function, normal(1, 66, 128))
    b200_attn.unpatch()
    torch.compiler.reset()


def with_diffusers(return_lse=False, **options):
    backend = diffusers.register(**options)
    more = {"attention_kwargs": {"return_lse": return_lse}, "backend": backend}
    return lambda x: dispatch_attention_fn(*[x[:, :, None]] * 3, **more)


def with_hunyuan_processor(processor=None, **options):
    layer = DiffusersAttention(
        128,
        heads=1,
        dim_head=128,
        added_kv_proj_dim=128,
        context_pre_only=False,
        processor=processor or diffusers_hunyuan_video15.Processor(**options),
    ).bfloat16()
    return lambda x: layer(x, x, torch.ones(1, 66))


def with_transformers(**options):
    function = transformers.AttentionInterface()[transformers_integration.register(**options)]
    layer = SimpleNamespace(is_causal=False)
    return lambda x: function(layer, *[x[:, None]] * 3, None)


def with_comfyui(**options):
    model = SimpleNamespace(model_options={})
    model.clone = lambda: model
    comfyui.B200Attention().apply(model, **options)
    copied = copy.deepcopy(model.model_options)  # as each later node does
    override = copied["transformer_options"]["optimized_attention_override"]
    return lambda x: override(None, x, x, x, 1)


def with_ltx(**options):
    # It cannot be installed beside every torch that test_install.py runs this file under.
    ltx_attention = pytest.importorskip("ltx_core.model.transformer.attention")
    layer = ltx_attention.Attention(128, heads=1, dim_head=128).bfloat16()
    ltx.install(layer, precision=EIGHT)  # a later call replaces it
    ltx.install(layer, **options)
    return layer


def with_xdit(**options):
    xdit.register(precision=EIGHT)  # a later call replaces it
    xdit.register(**options)
    module = sys.modules["xfuser.core.distributed.attention_backend"]
    [function] = module.ATTENTION_FUNCTION_REGISTRY.values()
    return lambda x: function(*[x[:, None]] * 3, 0, False)


HOSTS = {
    "diffusers": with_diffusers,
    "diffusers with lse": lambda **options: with_diffusers(return_lse=True, **options),
    "HunyuanVideo 1.5": with_hunyuan_processor,
    "transformers": with_transformers,
    "ComfyUI": with_comfyui,
    "LTX": with_ltx,
    "xDiT": with_xdit,
}
each_host = pytest.mark.parametrize("set_up", HOSTS.values(), ids=HOSTS)


class Holder(torch.nn.Module):
    def forward(self, function, x):
        return function(x)


@each_host
def test_by_default_it_is_exact_and_follows_a_patch(ran, set_up):
    function = set_up()
    assert ran(function) == [EXACT]
    with patch(precision=EIGHT):
        assert ran(function) == [EIGHT]
    with patch(holder := Holder(), precision=EIGHT):
        assert ran(lambda x: holder(function, x)) == [EIGHT]


@each_host
def test_exact_holds_under_any_patch(ran, set_up):
    function = set_up(precision=EXACT)
    with patch(precision=EIGHT), patch(holder := Holder(), precision=EIGHT):
        assert ran(function) == ran(lambda x: holder(function, x)) == [EXACT]


@each_host
def test_eight_bits_give_way_to_an_exact_patch_and_to_no_other(ran, set_up):
    earlier = patch(precision=EXACT)
    function = set_up(precision=EIGHT)
    assert ran(function) == [EXACT]
    earlier.remove()
    with patch(), patch(holder := Holder()):
        assert ran(lambda x: holder(function, x)) == [EIGHT]
    with patch(holder, precision=EXACT):
        assert ran(lambda x: holder(function, x)) == [EXACT]


@each_host
def test_it_compiles_inside_a_checkpoint(ran, set_up):
    function = set_up(precision=EIGHT)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        return checkpoint(function, x, use_reentrant=False)

    assert ran(step) == [EIGHT]


@each_host
def test_another_value_is_refused(ran, set_up):
    with pytest.raises(b200_attn.InvalidArgument, match="precision must be"):
        set_up(precision="int8")


@each_host
def test_one_graph_for_each_precision(ran, set_up):
    compiled = torch.compile(set_up(precision=EIGHT), fullgraph=True, backend="eager")
    assert ran(compiled) == [EIGHT]
    with patch(precision=EXACT):
        assert ran(compiled) == [EXACT]


def test_two_models_can_differ(ran):
    for set_up in (with_diffusers, with_transformers):
        functions = set_up(precision=EIGHT), set_up()
        assert [ran(each) for each in functions] == [[EIGHT], [EXACT]]


def test_ltx_s_callable_takes_it_and_a_pickled_layer_keeps_it(ran):
    assert ran(lambda x: ltx.attention(x, x, x, 1, precision=EIGHT)) == [EIGHT]
    assert ran(pickle.loads(pickle.dumps(with_ltx(precision=EIGHT)))) == [EIGHT]


@pytest.mark.parametrize("setting", PRECISIONS)
def test_a_release_s_pickle_of_hunyuan_video_15_s_processor(ran, setting):
    function = with_hunyuan_processor(unpickle("hunyuan_video15", SECOND)[setting])
    assert ran(function) == [PRECISIONS[setting]]
    with patch(precision=EIGHT):
        assert ran(function) == [setting or EIGHT]


def test_hunyuan_video_15_s_install_hands_it_to_the_blocks(ran, pinned_gpu):
    denoiser = denoisers.build("HunyuanVideo 1.5")
    diffusers_hunyuan_video15.install(denoiser.model, precision=EIGHT)
    precisions = pinned_gpu.precisions_of(denoiser.step)
    assert precisions.count(EIGHT) == len(denoiser.model.transformer_blocks)


def test_the_node_offers_both_and_is_exact_at_first():
    names, settings = comfyui.B200Attention.INPUT_TYPES()["optional"]["precision"]
    assert (names, settings["default"]) == ([EXACT, EIGHT], EXACT)
