"""`patch(libraries=True)`, beside imitations of the libraries and of the code that calls them."""

import functools
import importlib
import inspect
import math
import pickle
import sys
from importlib import import_module

import pytest
import torch

import b200_attn
from b200_attn.integrations import flash_attn as look_alikes
from tests.support import imitations
from tests.support.imitations import CONSTANT
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal

HOST = {"a_host.py": "from flash_attn import flash_attn_func as attend\n"}
OFFSETS = torch.tensor([0, 30, 100], dtype=torch.int32)
WAN_ARGUMENTS = (
    "q, k, v, q_lens=None, k_lens=None, dropout_p=0.0, softmax_scale=None, q_scale=None, "
    "causal=False, window_size=(-1, -1), deterministic=False, dtype=torch.bfloat16, version=None"
)
HUNYUAN_15 = """
def flash_attn_no_pad(
    qkv, key_padding_mask, causal=False, dropout_p=0.0, softmax_scale=None, deterministic=False
):
    return "its own"

def maybe_fallback_attn_mode(attn_mode):
    return "torch" if attn_mode.startswith("flash") else attn_mode
"""


def tokens():
    return normal(3, 2, 100, 2, 64)


def check_result(tensors, out, lse=None, **options):
    inputs = Inputs(*(each.transpose(1, 2) for each in tensors), **options)
    check(inputs, out.transpose(1, 2), lse)


def counts():
    stats = b200_attn.stats()
    return stats.served, stats.declined, len(imitations.calls)


@pytest.mark.parametrize("imported_first", ["nothing", "flash_attn", "a_host"])
def test_a_host_is_reached_and_released_whenever_it_is_imported(
    simulated_gpu, install, imported_first
):
    install("flash 2", HOST, {"nothing.py": ""})
    import_module(imported_first)
    finders, tensors = list(sys.meta_path), tokens()
    with b200_attn.patch(libraries=True):
        host = import_module("a_host")
        kept = host.attend
        check_result(tensors, kept(*tensors, 0.0, 0.3, True), scale=0.3, is_causal=True)
        assert "window_size" in inspect.signature(kept).parameters  # transformers looks
        assert pickle.loads(pickle.dumps(kept)) is kept
    assert counts() == (1, 0, 0)

    library = sys.modules["flash_attn.flash_attn_interface"]
    assert host.attend is library.flash_attn_func is kept.__wrapped__
    assert sys.meta_path == finders
    assert type(library.__loader__) is type(library.__spec__.loader) is type(host.__loader__)
    assert (kept(*tensors) == CONSTANT).all() and counts() == (1, 0, 1)


def test_it_imports_and_fakes_no_library(install):
    install("flash 2")
    with b200_attn.patch(libraries=True):
        assert not any(sys.modules.get(name) for name in ("flash_attn", "sageattention"))
        with pytest.raises(ModuleNotFoundError):
            import_module("sageattention")


def test_patches_nest_and_unpatch_undoes_them_all(install):
    install("flash 2", HOST)
    host = import_module("a_host")
    original = host.attend
    b200_attn.patch()
    assert host.attend is original
    b200_attn.patch(libraries=True)
    b200_attn.patch(libraries=True).remove()
    assert host.attend.__wrapped__ is original
    b200_attn.unpatch()
    assert host.attend is original
    with pytest.raises(ValueError, match="takes no model"):
        b200_attn.patch(torch.nn.Identity(), libraries=True)


@pytest.mark.parametrize(
    ("release", "module", "options", "count"),
    [
        ("flash 2", "flash_attn", {}, None),
        ("flash 2", "flash_attn", {"return_attn_probs": True}, 3),
        ("flash 3", "flash_attn_interface", {}, None),
        ("flash 3", "flash_attn_interface", {"return_attn_probs": True}, 2),
        ("flash 4", "flash_attn.cute", {}, 2),
        ("flash 4", "flash_attn.cute", {"return_lse": True}, 2),
    ],
)
def test_each_release_keeps_its_order_and_its_kind_of_result(
    simulated_gpu, install, release, module, options, count
):
    install(release)
    tensors = tokens()
    ahead_of_scale = {"flash 2": [0.0], "flash 4": [None]}.get(release, [])
    with b200_attn.patch(libraries=True):
        results = import_module(module).flash_attn_func(*tensors, *ahead_of_scale, 0.3, **options)
    assert (len(results) if isinstance(results, tuple) else None) == count
    out, lse = results[:2] if count else (results, None)
    assert (lse is not None) == bool(options)
    check_result(tensors, out, lse, scale=0.3)


def test_a_flash_3_that_does_not_say_what_it_returns_keeps_its_calls(simulated_gpu, install):
    install("old flash 3")
    with b200_attn.patch(libraries=True):
        out, _ = import_module("flash_attn_interface").flash_attn_func(*tokens())
    assert (out == CONSTANT).all() and "too old" in b200_attn.stats().rows[0].reason


def test_packed_functions_and_sages_variants_are_served(simulated_gpu, install):
    install("flash 2", "sage")
    qkv = normal(100, 3, 2, 64)
    q, k, v = qkv.unbind(1)
    with b200_attn.patch(libraries=True):
        flash, sage = import_module("flash_attn"), import_module("sageattention")
        for out in (
            flash.flash_attn_varlen_qkvpacked_func(qkv, OFFSETS, 70),
            flash.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], OFFSETS, OFFSETS, 70, 70),
            sage.sageattn_varlen(q, k, v, OFFSETS.long(), OFFSETS.long(), 70, 70),
        ):
            packed = {"cu_seq_q": OFFSETS, "cu_seq_k": OFFSETS}
            check_result([q[None], k[None], v[None]], out[None], **packed)
        tensors = tokens()
        for function in (sage.sageattn, sage.sageattn_qk_int8_pv_fp8_cuda):
            check_result(tensors, *function(*tensors, "NHD", return_lse=True))
    assert counts() == (5, 0, 0)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {"window_size": (4, 4)}, "window_size is set"),
        (None, {"softcap": 9.0}, "softcap is set"),
        (None, {"a_later_option": False}, "a_later_option is set"),
        (lambda x: x.requires_grad_(), {}, "a gradient is needed"),
        (lambda x: x[..., :32], {}, "the head size is not 64 or 128"),
        (None, {}, "SDPA is faster at this shape"),
    ],
)
def test_a_declined_call_goes_to_the_library_and_is_counted(
    real_speed_rule, install, change, options, reason
):
    install("flash 4")
    tensors = change(tokens()) if change else tokens()
    with b200_attn.patch(libraries=True):
        attend = import_module("flash_attn.cute").flash_attn_func
        assert (attend(*tensors, **options)[0] == CONSTANT).all()
        assert b200_attn.stats().reasons == {reason: 1}
        assert all(imitations.calls[0][2][name] == value for name, value in options.items())
        if "faster" not in reason:
            with b200_attn.strict(), pytest.raises(b200_attn.UnsupportedAttention, match=reason):
                attend(*tensors, **options)


def test_a_look_alike_does_not_loop_through_the_patched_library(simulated_gpu, install):
    install("flash 2")
    with b200_attn.patch(libraries=True):
        assert (look_alikes.flash_attn_func(*tokens(), softcap=3.0) == CONSTANT).all()
    assert counts() == (0, 1, 1)


def test_a_malformed_call_gets_the_librarys_error(simulated_gpu, install):
    install("flash 2")
    q, k, v = tokens()
    with b200_attn.patch(libraries=True):
        attend = import_module("flash_attn").flash_attn_func
        for args, kwargs in [((q, k), {}), ((q, k, v), {"q": q}), ((q, k, v), {"qv": None})]:
            with pytest.raises(TypeError, match="flash_attn_func"):
                attend(*args, **kwargs)


def test_sage_gets_a_declined_call_once_and_none_with_a_mask(install):
    install("sage")
    tensors, mask = tokens(), torch.rand(100, 100) < 0.5
    with b200_attn.patch(libraries=True):
        sageattn = import_module("sageattention").sageattn
        assert (sageattn(*tensors, "NHD") == CONSTANT).all() and counts() == (0, 1, 1)
        check_result(tensors, sageattn(*tensors, "NHD", attn_mask=mask), attn_mask=mask)


def test_compiled_code_follows_the_patch(simulated_gpu, install):
    install("flash 3", {"a_host.py": "from flash_attn_interface import flash_attn_func as attend"})
    host, tensors = import_module("a_host"), tokens()

    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def attend(q, k, v):
        return host.attend(q, k, v, causal=True), host.attend(q, k, v, softcap=2.0)

    with b200_attn.patch(libraries=True):
        served, declined = attend(*tensors)
    check_result(tensors, served, is_causal=True)
    assert (declined == CONSTANT).all() and (attend(*tensors)[0] == CONSTANT).all()


def test_sglang_gets_its_result_in_out(simulated_gpu, install):
    install("sglang")
    tensors = tokens()
    with b200_attn.patch(libraries=True):
        module = import_module("sglang.kernels.ops.attention.flash_attention")
        attend = functools.partial(module.flash_attn_varlen_func, *tensors, None, None, 100, 100)
        check_result(tensors, *attend(return_softmax_lse=True, sinks=None, ver=4))
        padded = tensors.new_zeros(2, 120, 2, 64)
        out = padded[:, :100]
        assert attend(out=out) is out and not padded[:, 100:].any()
        check_result(tensors, out)
        assert counts() == (2, 0, 0)
        for options in ({"sinks": torch.ones(2)}, {"out": out.float()}, {"out": padded}):
            assert (attend(**options) == CONSTANT).all()


@pytest.mark.parametrize(("version", "no_keys"), [(2, math.inf), (3, -math.inf)])
def test_vllms_own_build_is_served(simulated_gpu, install, version, no_keys):
    install("vllm", {"omni.py": "from vllm.vllm_flash_attn import flash_attn_varlen_func as fa"})
    omni, (q, k, v) = import_module("omni"), normal(3, 100, 2, 64)
    cu_seq_k = torch.tensor([0, 0, 100], dtype=torch.int32)
    with b200_attn.patch(libraries=True):
        # vLLM-Omni passes fa_version only to the function that it finds to be vLLM's.
        assert omni.fa is import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
        attend = functools.partial(omni.fa, q, k, v, 70, OFFSETS, 100, cu_seq_k, fa_version=version)
        out, lse = attend(window_size=[-1, -1], return_softmax_lse=True)
        check_result([q[None], k[None], v[None]], out[None], cu_seq_q=OFFSETS, cu_seq_k=cu_seq_k)
        assert lse.shape == (2, 100) and (lse[:, :30] == no_keys).all()
        assert torch.equal(attend(), out) and (attend(cp_world_size=2) == CONSTANT).all()
    assert counts() == (2, 1, 1)


def test_sage_1_keeps_its_seventh_argument_and_its_single_result(simulated_gpu, install):
    install("sage 1.0.6")
    tensors = tokens()
    with b200_attn.patch(libraries=True):
        sageattn = import_module("sageattention").sageattn
        check_result(tensors, sageattn(*tensors, "NHD", False, None, True))
        check_result(tensors, sageattn(*tensors, "NHD", return_lse=True))
    assert counts() == (2, 0, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda sage, flash, x: sage.sageattn(x, x[:1], x[:1]),
        lambda sage, flash, x: sage.sageattn(x, x, x, attn_mask=torch.ones(7, 7)),
        lambda sage, flash, x: sage.sageattn(x, x, x, sm_scale=1.0, scale=2.0),
        lambda sage, flash, x: sage.sageattn(x, x, x.half()),
        lambda sage, flash, x: flash.flash_attn_func(x, x, x, softmax_scale=True),
        lambda sage, flash, x: flash.flash_attn_func(x, x, x, window_size=torch.tensor([3, 4])),
        lambda sage, flash, x: flash.flash_attn_varlen_func(
            *x[[0] * 3], OFFSETS.long(), OFFSETS.long(), 70, 70
        ),
    ],
)
def test_a_call_that_the_library_took_does_not_fail(simulated_gpu, install, call):
    install("sage 1.0.6", "flash 2")
    arguments = import_module("sageattention"), import_module("flash_attn"), tokens()[0]
    with b200_attn.patch(libraries=True):
        assert (call(*arguments) == CONSTANT).all()
    assert counts() == (0, 1, 1)


@pytest.mark.parametrize("k_lens", [None, [60, 60], [100, 35]])
@pytest.mark.parametrize("causal", [False, True])
def test_wans_function_in_a_copy_of_its_package(either_route, install, k_lens, causal):
    source = f"import torch\ndef flash_attention({WAN_ARGUMENTS}, added=(1, 2)): assert False"
    install({"a_fork/wan/modules/attention.py": source})
    q, k, v = tokens()
    lengths = None if k_lens is None else torch.tensor(k_lens)
    for sample, length in enumerate(k_lens or []):
        v[sample, length:] = torch.nan
    with b200_attn.patch(libraries=True):
        out = import_module("a_fork.wan.modules.attention").flash_attention(
            q.float(), k.float(), v, k_lens=lengths, q_scale=2, causal=causal, version=2
        )
    assert out.dtype == torch.float32
    for i, length in enumerate(k_lens or [100, 100]):
        tensors = 2 * q[i, None], k[i, None, :length], v[i, None, :length]
        check_result(tensors, out[i, None].bfloat16(), is_causal=causal, lower_right=True)


def test_another_function_under_wans_name_is_left_alone(install):
    install({"wan/modules/attention.py": "def flash_attention(q, k, v, heads): return 'its own'"})
    with b200_attn.patch(libraries=True):
        assert import_module("wan.modules.attention").flash_attention(*tokens(), 2) == "its own"
    assert counts() == (0, 0, 0)


def test_a_name_that_a_failed_import_left_empty_is_filled_meanwhile(install):
    install({"hyvideo/modules/attenion.py": "flash_attn_varlen_func = None"})
    with b200_attn.patch(libraries=True):
        module = importlib.reload(import_module("hyvideo.modules.attenion"))
        assert module.flash_attn_varlen_func is look_alikes.flash_attn_varlen_func
    assert module.flash_attn_varlen_func is None


def test_hunyuan_video_15s_padding_and_modes(either_route, install):
    install({"hyvideo/models/transformers/modules/attention.py": HUNYUAN_15})
    qkv, kept = normal(2, 100, 3, 2, 64), (torch.rand(2, 100) < 0.7).long()
    modes = "flash", "flash3", "torch", "sageattn", "flex-block-attn"
    with b200_attn.patch(libraries=True):
        module = import_module("hyvideo.models.transformers.modules.attention")
        out = module.flash_attn_no_pad(qkv, kept, softmax_scale=0.2)
        chosen = [module.maybe_fallback_attn_mode(mode) for mode in modes]
    assert chosen == ["flash2", "flash2", "flash2", "sageattn", "flex-block-attn"]
    mask = (kept[:, None, :, None] * kept[:, None, None, :]).bool()
    check_result(qkv.unbind(2), out, attn_mask=mask, scale=0.2)
