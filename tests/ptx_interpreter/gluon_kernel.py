"""An FP8 product with A in tensor memory, which Triton emits only from its Gluon dialect."""

import functools
import struct

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell

from . import Kernel, Memory
from .triton_kernels import TILE


@gluon.jit
def product(a, b, out, TILE: gl.constexpr):
    row_per_thread: gl.constexpr = gl.BlockedLayout([1, TILE], [32, 1], [4, 1], [0, 1])
    packed: gl.constexpr = blackwell.TensorMemoryLayout((TILE, TILE), col_stride=1)
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, element_bitwidth=8, rank=2)
    rows = gl.arange(0, TILE, gl.SliceLayout(1, row_per_thread))
    columns = gl.arange(0, TILE, gl.SliceLayout(0, row_per_thread))
    places = rows[:, None] * TILE + columns[None, :]

    a_tile = blackwell.allocate_tensor_memory(
        gl.float8e4nv, [TILE, TILE], packed, gl.load(a + places)
    )
    b_tile = gl.allocate_shared_memory(gl.float8e4nv, [TILE, TILE], swizzled, gl.load(b + places))
    total = blackwell.allocate_tensor_memory(gl.float32, [TILE, TILE], packed)
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    gl.thread_barrier()
    blackwell.tcgen05_mma(a_tile, b_tile.permute((1, 0)), total, use_acc=False, mbarriers=[done])
    blackwell.mbarrier.wait(done, 0)
    gl.store(out + places, total.load(row_per_thread))


@functools.cache
def compile_product():
    signature = {"a": "*fp8e4nv", "b": "*fp8e4nv", "out": "*fp32", "TILE": "constexpr"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source = GluonASTSource(product, signature, {"TILE": TILE}, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_warps": 4})


def run(a, b, *, ptx=None, dtype=torch.float32, **options):
    """Returns a @ b.T, by the kernel's own PTX by default."""
    compiled = compile_product()
    out = torch.empty(TILE, TILE, dtype=dtype)
    parameters = [struct.pack("Q", tensor.data_ptr()) for tensor in (a, b, out)]
    Kernel(ptx or compiled.asm["ptx"]).launch(
        Memory([a, b], [out]),
        [*parameters, bytes(8), bytes(8)],  # with two scratch pointers that it does not use
        grid=1,
        block=128,
        shared_bytes=compiled.metadata.shared,
        **options,
    )
    return out
