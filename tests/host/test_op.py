"""The op's allocations and copies, and its fake."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from tests.support.oracle import Inputs
from tests.support.plan import plan
from tests.support.tensors import as_transposed, misaligned, normal, qkv

_IN_PLACE = {
    "packed": lambda: normal(2, 3, 10, 64),
    "transposed": lambda: as_transposed(normal(2, 3, 10, 64)),
    "length_first": lambda: normal(10, 2, 3, 64).permute(1, 2, 0, 3),
    "fused": lambda: normal(2, 10, 3, 3, 64)[:, :, 1].transpose(1, 2),
    "expanded_batch": lambda: normal(1, 3, 10, 64).expand(2, -1, -1, -1),
    "expanded_heads": lambda: normal(2, 1, 10, 64).expand(-1, 3, -1, -1),
    "odd_stride_of_size_1": lambda: normal(640).as_strided((1, 1, 10, 64), (3, 5, 64, 1)),
}
_COPIED = {
    "misaligned": lambda: misaligned(normal(2, 3, 10, 64)),
    "odd_pitch": lambda: normal(2, 3, 10, 68)[..., :64],
    "spaced_features": lambda: normal(2, 3, 10, 128)[..., ::2],
    "features_outermost": lambda: normal(2, 3, 64, 10).mT,
    "expanded_features": lambda: normal(2, 3, 10, 1).expand(-1, -1, -1, 64),
}


def dry_run(*tensors, **options):
    return plan(*tensors, arch=90, sm_count=132, **options)


@pytest.mark.parametrize("layout", _IN_PLACE | _COPIED)
def test_copies_only_what_tma_cannot_address(layout):
    tensor = (_IN_PLACE | _COPIED)[layout]()
    planned = dry_run(tensor, tensor, tensor)
    assert planned.copies == (3 if layout in _COPIED else 0)
    for used in (planned.query, planned.key, planned.value):
        assert torch.equal(used, tensor)
        assert (used.data_ptr() == tensor.data_ptr()) == (layout in _IN_PLACE)


@pytest.mark.parametrize("sizes", [(2, 3, 5), (1, 3, 5), (2, 1, 5), (2, 3, 1), (1, 1, 5)])
def test_a_dense_query_lends_the_output_its_strides(sizes):
    batch, heads, length = sizes
    for query in (normal(*sizes, 64), normal(batch, length, heads, 64).transpose(1, 2)):
        assert dry_run(query, query, query).out.stride() == query.stride()


def test_the_lse_is_made_only_on_request():
    assert dry_run(*qkv(), with_lse=False).lse is None
    lse = dry_run(*qkv()).lse
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((1, 2, 9), torch.float32, True)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(*[st.integers(0, 3)] * 3),
    st.tuples(*[st.sampled_from([0, 1, 8, 64, 68, 128, 192, 576])] * 3),
    st.integers(0, 2),
    st.booleans(),
)
def test_the_fake_has_the_real_strides_for_any_query(sizes, strides, feature_stride, with_lse):
    layout = (*sizes, 64), (*strides, feature_stride)
    query = normal(4096).as_strided(*layout)
    real = dry_run(query, query, query, with_lse=with_lse)
    with FakeTensorMode():
        query = torch.empty_strided(*layout, dtype=torch.bfloat16, device="cuda")
        out, lse = torch.ops.b200_attn.attention(query, query, query, with_lse=with_lse)
    assert (out.device, out.dtype, lse.dtype) == (query.device, query.dtype, torch.float32)
    assert (out.shape, out.stride()) == (real.out.shape, real.out.stride())
    if with_lse:
        assert (lse.shape, lse.stride()) == (real.lse.shape, real.lse.stride())


@pytest.mark.parametrize("layout", ["transposed", "fused", "odd_pitch"])
def test_opcheck(simulated_gpu, layout):
    tensor = (_IN_PLACE | _COPIED)[layout]()
    arguments = tensor, tensor, tensor, torch.rand(10, 10) > 0.2, True, 0.3, layout == "fused"
    results = torch.library.opcheck(torch.ops.b200_attn.attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "pattern",
    [
        {"block_mask": torch.tensor([[True, False], [True, True]]), "block_size": (64, 64)},
        dict.fromkeys(("cu_seq_q", "cu_seq_k"), torch.tensor([0, 30, 100], dtype=torch.int32)),
    ],
    ids=["blocks", "packed"],
)
def test_opcheck_with_a_pattern(simulated_gpu, pattern):
    inputs = Inputs(*map(as_transposed, qkv(1, 2, 100)), None, True, lower_right=True, **pattern)
    results = torch.library.opcheck(torch.ops.b200_attn.attention.default, inputs.op_arguments())
    assert set(results.values()) == {"SUCCESS"}
