"""`patch(libraries=True)` on imitations of the packages of Sol-Attn, VSA and SLA."""

import importlib
import math

import pytest
import torch

import b200_attn
from tests.support import imitations
from tests.support.oracle import Inputs, assert_rows_close, check
from tests.support.simulated_gpu import expected_sol
from tests.support.tensors import qkv

_HEAD = "import torch\nfrom tests.support.imitations import record\n"
_BODY = "    return record(__name__, 'original', locals())"
SOL = {
    "sol_attn/__init__.py": "from .interface import sol_attn\n",
    "sol_attn/interface.py": f"{_HEAD}def sol_attn(q, k, v, *, scale=None, tau=1.0, "
    f"thresh_type='diag', kv_splits=1, sink_tokens=0, sink_start=None, int8_qk=False):\n{_BODY}[0]",
}
VSA = {
    "fastvideo_kernel/__init__.py": "from .block_sparse_attn import *\n",
    "fastvideo_kernel/block_sparse_attn.py": f"{_HEAD}"
    f"def block_sparse_attn(q, k, v, block_map, variable_block_sizes):\n{_BODY}\n"
    "def block_sparse_attn_from_indices(q, k, v, q2k_idx, q2k_num, variable_block_sizes):\n"
    + _BODY,
}
SLA = {
    "sparse_linear_attention/__init__.py": "from .kernel import _attention\n",
    "sparse_linear_attention/kernel.py": f"{_HEAD}class _attention(torch.autograd.Function):\n"
    "  @staticmethod\n"
    "  def forward(ctx, q, k, v, k_block_id, lut, topk, BLOCK_M, BLOCK_N, qk_scale=None):\n"
    f"{_BODY}[0]",
}


@pytest.fixture
def load(install, simulated_gpu):
    def load(release):
        install(release)
        return importlib.import_module(next(iter(release)).partition("/")[0])

    return load


def top_blocks(rows, columns, count):
    indices = torch.rand(1, 2, rows, columns).topk(count).indices
    return torch.zeros(1, 2, rows, columns, dtype=torch.bool).scatter(-1, indices, True), indices


@pytest.mark.parametrize(
    ("options", "sinks"),
    [
        ({"sink_start": 0}, None),
        ({"sink_tokens": 70}, range(430, 500)),
        ({"sink_tokens": 70, "sink_start": 64}, range(64, 134)),
    ],
)
def test_nvidia_s_sol_attn(load, options, sinks):
    library, tensors = load(SOL), qkv(1, 2, 500, head_dim=128)
    with b200_attn.patch(libraries=True):
        given = (each.transpose(1, 2).contiguous() for each in tensors)
        out = library.sol_attn(*given, scale=0.2, tau=0.5, kv_splits=4, **options)
    assert out.is_contiguous() and not imitations.calls
    assert_rows_close(out.transpose(1, 2), expected_sol(*tensors, None, 0.2, 0.5, sinks, False)[0])


@pytest.mark.parametrize(
    ("options", "made", "reason"),
    [
        ({"thresh_type": "exact"}, {}, "thresh_type"),
        ({"int8_qk": True}, {}, "int8_qk"),
        ({"sink_tokens": 99}, {}, "not valid"),
        ({}, {"requires_grad": True}, "gradient"),
        ({}, {"dtype": torch.float32}, "dtype"),
    ],
)
def test_what_is_not_served_goes_to_the_original(load, options, made, reason):
    library = load(SOL)
    with b200_attn.patch(libraries=True):
        out = library.sol_attn(*qkv(1, 9, 2, head_dim=128, **made), **options)
    assert (out == imitations.CONSTANT).all()
    [found] = b200_attn.stats().reasons
    assert reason in found


@pytest.mark.parametrize("by_indices", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_vsa_s_kernel_with_ragged_blocks(load, by_indices, size):
    library, tensors = load(VSA), qkv(1, 2, 4 * size, head_dim=128)
    sizes = torch.tensor([size, 16, 48, 1], dtype=torch.int32)
    blocks, indices = top_blocks(4, 4, 2)
    with b200_attn.patch(libraries=True):
        if by_indices:
            listed = torch.cat([indices, torch.zeros_like(indices)], -1).int()
            counts = torch.full((1, 2, 4), 2, dtype=torch.int32)
            out, lse = library.block_sparse_attn_from_indices(*tensors, listed, counts, sizes)
        else:
            out, lse = library.block_sparse_attn(*tensors, blocks, sizes)
    live = torch.cat([torch.arange(size) < each for each in sizes])[None]
    check(
        Inputs(*tensors, live, block_mask=blocks, block_size=(size, size)), out, lse * math.log(2)
    )
    assert b200_attn.stats().served == 1


@pytest.mark.parametrize("rows", [64, 128])
def test_sla_s_kernel_is_ours_only_without_gradients_and_for_the_patch_s_time(load, rows):
    library, tensors = load(SLA), qkv(1, 2, 300, head_dim=128)
    original = library._attention
    blocks, indices = top_blocks(math.ceil(300 / rows), 5, 2)
    rest = blocks.to(torch.int8), indices, 2, rows, 64, 0.2
    with b200_attn.patch(libraries=True):
        out = library._attention.apply(*tensors, *rest)
        trained = library._attention.apply(tensors[0].clone().requires_grad_(), *tensors[1:], *rest)
    check(Inputs(*tensors, scale=0.2, block_mask=blocks, block_size=(rows, 64)), out)
    assert trained.grad_fn is not None and (trained == imitations.CONSTANT).all()
    assert library._attention is library.kernel._attention is original
