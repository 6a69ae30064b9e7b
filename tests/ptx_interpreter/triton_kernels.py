"""Kernels that Triton compiles without a GPU, so that code we did not write tests the model."""

import functools
import struct

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from . import Kernel, Memory, encode_tensor_map

TILE = 128
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.int8: "i8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
}


@triton.jit
def matmul(a, b, out, depth, TILE: tl.constexpr, B_IS_K_MAJOR: tl.constexpr):
    row = tl.program_id(0) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, TILE):
        b_tile = b.load([0, k]).T if B_IS_K_MAJOR else b.load([k, 0])
        total = tl.dot(a.load([row, k]), b_tile, total)
    out.store([row, 0], total.to(tl.bfloat16))


@triton.jit
def attention(q, k, v, out, keys, log2_scale, TILE: tl.constexpr, SPECIALISED: tl.constexpr):
    row = tl.program_id(0) * TILE
    q_tile = q.load([row, 0])
    top = tl.full((TILE,), float("-inf"), tl.float32)
    row_sum = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for key in tl.range(0, keys, TILE, warp_specialize=SPECIALISED):
        scores = tl.dot(q_tile, k.load([key, 0]).T) * log2_scale
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        factor = tl.exp2(top - new_top)
        row_sum = row_sum * factor + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.bfloat16), v.load([key, 0]), total * factor[:, None])
        top = new_top
    out.store([row, 0], (total / row_sum[:, None]).to(tl.bfloat16))


@triton.jit
def two_products(a, b, c, out, TILE: tl.constexpr, C_IS_K_MAJOR: tl.constexpr):
    """Of 8-bit matrices. The first is the second's A, as attention's scores are."""
    row = tl.program_id(0) * TILE
    first = tl.dot(a.load([row, 0]), b.load([0, 0]).T)
    c_tile = c.load([0, 0]).T if C_IS_K_MAJOR else c.load([0, 0])
    out.store([row, 0], tl.dot(first.to(a.dtype), c_tile).to(tl.float32))


def _descriptor(dtype):
    return f"tensordesc<{_TYPE_NAMES[dtype]}[{TILE}, {TILE}]>"


def _compile(function, arch, types, constants, warps):
    signature = {name: types.get(name, _descriptor(torch.bfloat16)) for name in function.arg_names}
    signature.update(dict.fromkeys(constants, "constexpr"))
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": 2},
    )


@functools.cache
def compile_matmul(arch, b_is_k_major):
    constants = {"TILE": TILE, "B_IS_K_MAJOR": b_is_k_major}
    return _compile(matmul, arch, {"depth": "i32"}, constants, warps=4)


@functools.cache
def compile_attention(arch, specialised=False):
    types = {"keys": "i32", "log2_scale": "fp32"}
    constants = {"TILE": TILE, "SPECIALISED": specialised}
    return _compile(attention, arch, types, constants, warps=8 if arch == 90 else 4)


@functools.cache
def compile_two_products(arch, dtype, other_dtype, c_is_k_major):
    """`other_dtype` is that of `b` and `c`."""
    dtypes = {"a": dtype, "b": other_dtype, "c": other_dtype, "out": torch.float32}
    types = {name: _descriptor(value) for name, value in dtypes.items()}
    constants = {"TILE": TILE, "C_IS_K_MAJOR": c_is_k_major}
    return _compile(two_products, arch, types, constants, warps=8 if arch == 90 else 4)


def _descriptor_parameters(matrix, meta, swizzle_bytes):
    if swizzle_bytes is None:
        swizzle_bytes = (0, 32, 64, 128)[meta["swizzle"]]
    rows, columns = matrix.shape
    tensor_map = encode_tensor_map(
        matrix.data_ptr(),
        element_bytes=meta["elem_size"],
        sizes=(columns, rows),
        stride_bytes=(matrix.stride(0) * meta["elem_size"],),
        box=meta["block_size"][::-1],
        swizzle_bytes=swizzle_bytes,
    )
    sizes = [struct.pack("i", size) for size in matrix.shape]
    return [tensor_map, *sizes, *(struct.pack("q", stride) for stride in matrix.stride())]


def run(
    compiled, inputs, scalars, *, dtype=torch.bfloat16, ptx=None, swizzle_bytes=None, **options
):
    """Returns the output of one of the kernels above, with its own PTX and swizzle by default."""
    out = torch.empty(len(inputs[0]), TILE, dtype=dtype)
    metadata = compiled.metadata
    parameters = []
    for matrix, meta in zip([*inputs, out], metadata.tensordesc_meta, strict=True):
        parameters += _descriptor_parameters(matrix, meta, swizzle_bytes)
    parameters += [struct.pack("f" if isinstance(x, float) else "i", x) for x in scalars]
    parameters += [bytes(8), bytes(8)]  # scratch pointers that these kernels do not use
    threads = 32 * metadata.num_warps
    kernel = Kernel(ptx or compiled.asm["ptx"], registers=min(65536 // threads // 8 * 8, 248))
    kernel.launch(
        Memory(inputs, [out]),
        parameters,
        grid=triton.cdiv(len(out), TILE),
        block=threads,
        shared_bytes=metadata.shared,
        **options,
    )
    return out
