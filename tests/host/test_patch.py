"""`patch()` for the whole process, with the launch simulated."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import b200_attn
from b200_attn import _torch
from tests.support.oracle import Inputs, check
from tests.support.tensors import normal, qkv

SDPA = F.scaled_dot_product_attention
LENGTH = 130

pytestmark = pytest.mark.usefixtures("simulated_gpu")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    b200_attn.unpatch()
    torch.compiler.reset()


class Model(torch.nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


def is_served(function=None):
    b200_attn.stats(reset=True)
    (Model() if function is None else function)(*qkv(q_len=LENGTH))
    return b200_attn.stats().served == 1


def test_it_acts_at_once_and_one_unpatch_undoes_any_number():
    b200_attn.patch()
    assert is_served()
    b200_attn.patch()
    assert is_served()
    assert F.scaled_dot_product_attention is SDPA
    b200_attn.unpatch()
    assert not is_served()
    b200_attn.unpatch()
    assert not is_served()


def test_blocks_nest_and_restore_after_an_exception():
    with b200_attn.patch():
        with pytest.raises(KeyError), b200_attn.patch():
            raise KeyError
        assert is_served()
    assert not is_served()


def test_a_handle_removes_only_its_own_patch():
    first, second = b200_attn.patch(), b200_attn.patch()
    first.remove()
    first.remove()
    assert is_served()
    b200_attn.unpatch()
    with b200_attn.patch():
        second.remove()
        assert is_served()
    assert not is_served()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_call_is_counted_once_however_sdpa_is_reached(mode):
    ways = SDPA, torch.ops.aten.scaled_dot_product_attention, Model()
    with b200_attn.patch(), mode():
        for attend in ways:
            tensors = qkv(q_len=LENGTH)
            check(Inputs(*tensors), attend(*tensors))
            attend(*qkv(head_dim=72))
    assert (b200_attn.stats().served, b200_attn.stats().declined) == (len(ways), len(ways))


def test_transforms_and_forward_mode_are_left_to_sdpa(simulated_gpu):
    query, key, value = qkv(3)

    def results():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(query, torch.ones_like(query))
            tangent = forward_ad.unpack_dual(SDPA(dual, key, value)).tangent
        gradient = torch.func.grad(lambda query: SDPA(query, key, value).sum())(query)
        _, slope = torch.func.jvp(lambda query: SDPA(query, key, value), (query,), (query,))
        return tangent, gradient, slope, torch.vmap(SDPA)(query, key, value)

    with sdpa_kernel(SDPBackend.MATH):  # the backend that every transform supports
        stock = results()
        with b200_attn.patch(), mock.patch.object(_torch, "is_flash_sdpa_enabled", lambda: True):
            assert all(map(torch.equal, results(), stock))
    assert simulated_gpu.launches == []


def test_every_argument_arrives_by_keyword():
    query, (_, key, value) = normal(1, 4, LENGTH, 64), qkv(q_len=LENGTH)
    inputs = Inputs(query, key, value, torch.rand(1, LENGTH) > 0.2, True, 0.3, True)
    with b200_attn.patch():
        check(inputs, F.scaled_dot_product_attention(**inputs.arguments(), dropout_p=0.0))
    assert b200_attn.stats().served == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1, 1, 256, 512), torch.bfloat16, "head size"),
        ((2, 1, 390, 384), torch.float32, "dtype"),
        ((1, 4, 256, 72), torch.bfloat16, "head size"),
        ((64, 2, 16, 64), torch.bfloat16, "SDPA is faster"),
    ],
)
def test_other_calls_get_sdpa_s_bits_and_are_counted(real_speed_rule, shape, dtype, reason):
    query, key, value = (normal(*shape, dtype=dtype) for _ in range(3))
    with b200_attn.patch():
        out = F.scaled_dot_product_attention(query=query, key=key, value=value)
    assert torch.equal(out, SDPA(query, key, value))
    [row] = b200_attn.stats().rows
    assert reason in row.reason


def test_speed_is_no_reason_for_a_direct_call_or_in_strict_mode(real_speed_rule):
    tensors = qkv(64, 2, 16)
    b200_attn.attention(*tensors)
    with b200_attn.patch():
        F.scaled_dot_product_attention(*tensors)
        with b200_attn.strict():
            F.scaled_dot_product_attention(*tensors)
            with pytest.raises(b200_attn.UnsupportedAttention, match="dropout"):
                F.scaled_dot_product_attention(*tensors, dropout_p=0.5)
    assert [row.calls for row in b200_attn.stats().rows] == [2, 1, 1]


def test_training_with_dropout_is_unchanged():
    tensors = qkv(q_len=LENGTH, requires_grad=True)

    def gradients():
        torch.manual_seed(0)
        out = F.scaled_dot_product_attention(*tensors, dropout_p=0.3)
        return torch.autograd.grad(out.square().sum(), tensors)

    stock = gradients()
    with b200_attn.patch():
        assert all(map(torch.equal, gradients(), stock))
    assert b200_attn.stats().reasons == {"dropout is on": 1}


@pytest.mark.parametrize(
    ("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 20)]
)
def test_causal_bias_objects_keep_their_meaning(make_bias, diagonal):
    tensors, sizes = qkv(1, 2, LENGTH, LENGTH + 20), (LENGTH, LENGTH + 20)
    with b200_attn.patch():
        out = F.scaled_dot_product_attention(*tensors, make_bias(*sizes))
    check(Inputs(*tensors, torch.ones(sizes, dtype=torch.bool).tril(diagonal)), out)


def test_autocast_takes_mixed_inputs():
    query, key, value = qkv(q_len=LENGTH)
    with b200_attn.patch(), torch.autocast("cpu", dtype=torch.bfloat16):
        out = F.scaled_dot_product_attention(query.float(), key.float(), value)
    check(Inputs(query, key, value), out)
    assert b200_attn.stats().served == 1


def test_only_a_lone_math_backend_opts_out():
    with b200_attn.patch():
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            assert is_served()
        with sdpa_kernel(SDPBackend.MATH):
            assert not is_served()


def test_one_compiled_graph_serves_every_length():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=counter)
    with b200_attn.patch():
        for length in (LENGTH, 200, 333):
            tensors = qkv(2, 3, length)
            check(Inputs(*tensors), compiled(*tensors))
    assert (counter.frame_count, b200_attn.stats().served) == (1, 3)


def test_compiled_code_follows_patch_and_unpatch():
    compiled = torch.compile(Model(), fullgraph=True, backend="eager")
    assert not is_served(compiled)
    with b200_attn.patch():
        assert is_served(compiled)
    assert not is_served(compiled)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "record",
    [
        lambda tensors: torch.export.export(Model(), tensors).module(),
        lambda tensors: torch.export.export(Model(), tensors, strict=True).module(),
        lambda tensors: torch.fx.symbolic_trace(Model()),
        pytest.param(lambda tensors: torch.jit.script(Model()), marks=needs_torchscript),
        pytest.param(lambda tensors: torch.jit.trace(Model(), tensors), marks=needs_torchscript),
    ],
    ids=["export", "strict export", "fx", "script", "trace"],
)
def test_recorded_programs_hold_pytorch_s_operator(record):
    tensors = tuple(qkv(q_len=LENGTH))
    with b200_attn.patch():
        program = record(tensors)
    assert "scaled_dot_product_attention" in program.code
    assert "b200_attn" not in program.code
    assert torch.equal(program(*tensors), SDPA(*tensors))


@pytest.mark.parametrize("by_token", [False, True], ids=["packed", "transposed"])
@pytest.mark.parametrize("picked", ["query", "all", "all and a mask"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_length_that_depends_on_values_compiles(picked, by_token):
    def select(query, key, value, keep):
        rows = keep.nonzero()[:, 0]
        torch._check(rows.size(0) > 0)

        def pick(tensor):
            return (
                tensor.transpose(1, 2)[:, rows].transpose(1, 2) if by_token else tensor[:, :, rows]
            )

        if picked == "query":
            return pick(query), key, value, None
        return pick(query), pick(key), pick(value), None if picked == "all" else rows[None] > 5

    def attend(*arguments):
        return F.scaled_dot_product_attention(*select(*arguments))

    arguments = *qkv(2, 3, LENGTH), torch.rand(LENGTH) > 0.3
    with b200_attn.patch():
        out = torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments)
    check(Inputs(*select(*arguments)), out)
    assert b200_attn.stats().served == 1


@pytest.mark.parametrize("shape", [(2, 3, LENGTH, 64), (6, LENGTH, 64)])
def test_flops_are_counted(shape):
    query, key = normal(*shape), normal(*shape[:-2], 200, 64)
    with b200_attn.patch(), FlopCounterMode(display=False) as counter:
        out = F.scaled_dot_product_attention(query, key, key)
    # By operator, since the simulated launch's own products would give the same total.
    flops = {torch.ops.b200_attn.attention: 4 * 6 * LENGTH * 200 * 64}
    assert counter.get_flop_counts()["Global"] == flops
    assert b200_attn.stats().served == 1
    assert torch.equal(out, b200_attn.attention(query, key, key))


@pytest.mark.parametrize("are_fake", [True, False])
def test_a_fake_mode_launches_nothing(simulated_gpu, are_fake):
    tensors = qkv(q_len=LENGTH)
    with b200_attn.patch(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        out = Model()(*(map(mode.from_tensor, tensors) if are_fake else tensors))
    assert isinstance(out, FakeTensor) and out.shape == tensors[0].shape
    assert simulated_gpu.launches == []


def test_explain_says_what_a_patch_would_do(real_speed_rule):
    short, long = qkv(64, 2, 9), [normal(64).expand(1, 16, 8192, 64)] * 3
    assert b200_attn.explain(*short)
    assert b200_attn.explain(*short, patched=True).reason == "SDPA is faster at this shape"
    assert b200_attn.explain(*long, patched=True) == b200_attn.explain(*long)
    with sdpa_kernel(SDPBackend.MATH):
        assert "math" in b200_attn.explain(*long, patched=True).reason
    assert b200_attn.stats().rows == ()


def test_an_invalid_call_raises_whether_or_not_it_is_declined(simulated_gpu):
    with b200_attn.patch():
        for head_dim in (64, 72):
            query, key, value = qkv(q_len=LENGTH, head_dim=head_dim)
            with pytest.raises(RuntimeError, match="dtype"):
                F.scaled_dot_product_attention(query, key.half(), value)
        with pytest.raises(RuntimeError, match="at least 2 dimensions"):
            F.scaled_dot_product_attention(query[0, 0, 0], key, value)
        with pytest.raises(TypeError, match="key"):
            F.scaled_dot_product_attention(query, None, value)
    assert simulated_gpu.launches == []
