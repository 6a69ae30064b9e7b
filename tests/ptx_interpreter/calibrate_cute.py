"""Runs the GEMM of CuTe's second Blackwell tutorial in the interpreter. It needs nvcc and no GPU.

pip install --no-deps nvidia-cutlass==4.2.0.0
python -m tests.ptx_interpreter.calibrate_cute [--kind i8]
"""

import argparse
import importlib.util
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.ptx_interpreter import SCHEDULES, Kernel, Memory, encode_tensor_map
from tests.support.oracle import relative_l2

_TILE_ROWS, _TILE_DEPTH_BYTES = 128, 128
# The tutorial's host code gets its instruction descriptor from make_tiled_mma.
_F16_DESCRIPTOR, _I8_DESCRIPTOR = 0x08400010, 0x082004A0
_A_IS_SIGNED = 1 << 7
_WAIVERS = ("mbarrier-init-fence", "tcgen05-fence")
_TO_I8 = (
    (r"SM100_MMA_F16BF16_SS(<[^>]*?)\b256\b", r"SM100_MMA_S8_SS\g<1>128"),
    (r"(using Type[AB] =)[^;]*", r"\1 int8_t"),
    (r"(using (?:Type[CD]|TypeAccumulator|Alpha|Beta) =)[^;]*", r"\1 int32_t"),
)


def compile_tutorial(edits=()):
    """The PTX of its GEMM kernel, without the printing."""
    root = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source"
    tutorials = root / "examples/cute/tutorial/blackwell"
    text = (tutorials / "02_mma_tma_sm100.cu").read_text().replace("if (thread0())", "if (false)")
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, text)
        assert count, f"nothing in the tutorial matches {pattern}"
    includes = [f"-I{path}" for path in (root / "include", root / "tools/util/include", tutorials)]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "gemm.cu").write_text(text)
        flags = ["-ptx", "-arch=sm_100a", "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr"]
        subprocess.run(["nvcc", *flags, *includes, "gemm.cu"], cwd=directory, check=True)
        return Path(directory, "gemm.ptx").read_text().partition(".visible .entry")[0]


def remove_races(ptx):
    """Its first warp can get two phases ahead of the rest, and it never waits for TMEM loads."""
    ptx = re.sub(r"\{[^{}]*mbarrier\.try_wait[^{}]*\}", r"\g<0> bar.sync 0;", ptx)
    return re.sub(r"tcgen05\.ld[^;]*;", r"\g<0> tcgen05.wait::ld.sync.aligned;", ptx)


def _copy_atom(matrix, box_rows):
    tensor_map = encode_tensor_map(
        matrix.data_ptr(),
        element_bytes=matrix.element_size(),
        sizes=matrix.shape[::-1],
        stride_bytes=(matrix.element_size() * matrix.stride(0),),
        box=(_TILE_DEPTH_BYTES // matrix.element_size(), box_rows),
        swizzle_bytes=128,
    )
    return tensor_map.ljust(256, b"\0")


def run(kernel, descriptor, a, b, c, alpha, beta, schedule):
    d = torch.empty_like(c)
    parameters = [
        *(struct.pack("3i", *matrix.shape, 0) for matrix in (a, b)),
        *(struct.pack("3iQ", *each.shape, each.stride(0), each.data_ptr()) for each in (c, d)),
        bytes(1),
        struct.pack("2I", descriptor, 1),
        bytes(1),
        _copy_atom(a, _TILE_ROWS),
        _copy_atom(b, len(b)),
        *(struct.pack("f" if c.is_floating_point() else "i", each) for each in (alpha, beta)),
    ]
    kernel.launch(
        Memory([a, b, c], [d]),
        parameters,
        grid=len(a) // _TILE_ROWS,
        block=128,
        shared_bytes=(_TILE_ROWS + len(b)) * _TILE_DEPTH_BYTES + 128,
        schedule=schedule,
        waive=_WAIVERS,
    )
    return d


def calibrate_f16():
    kernel = Kernel(remove_races(compile_tutorial()))
    rows, columns, depth, alpha, beta = 3 * _TILE_ROWS, 256, 5 * _TILE_DEPTH_BYTES // 2, 1.5, 0.5
    a, b = (torch.randn(count, depth).half() for count in (rows, columns))
    c = torch.randn(rows, columns)
    expected = alpha * a.double() @ b.double().T + beta * c
    for schedule in SCHEDULES:
        error = relative_l2(run(kernel, _F16_DESCRIPTOR, a, b, c, alpha, beta, schedule), expected)
        print(f"{schedule}: relative error {error:.1e}")
        assert error < 1e-6, "more than fp32's rounding"


def calibrate_i8():
    ptx = compile_tutorial(_TO_I8)
    assert set(re.findall(r"kind::(\w+)", ptx)) == {"i8"}
    kernel = Kernel(remove_races(ptx))
    rows, columns, depth, alpha, beta = 3 * _TILE_ROWS, 128, 5 * _TILE_DEPTH_BYTES, 3, -2
    a, b = (torch.randint(-128, 128, (count, depth), dtype=torch.int8) for count in (rows, columns))
    c = torch.randint(-1000, 1000, (rows, columns), dtype=torch.int32)
    expected, expected_unsigned = (
        alpha * each.long() @ b.long().T + beta * c for each in (a, a.view(torch.uint8))
    )
    for schedule in SCHEDULES:
        signed, unsigned = (
            run(kernel, descriptor, a, b, c, alpha, beta, schedule)
            for descriptor in (_I8_DESCRIPTOR, _I8_DESCRIPTOR & ~_A_IS_SIGNED)
        )
        wrong, broken = (int((d != expected).sum()) for d in (signed, unsigned))
        print(f"{schedule}: {wrong} of {c.numel()} outputs are wrong, and {broken} with A unsigned")
        assert not wrong, "integer sums are exact"
        assert broken, "A's type is ignored"
        assert (unsigned == expected_unsigned).all(), "not the product of A's bytes as unsigned"


def main():
    calibrations = {"f16": calibrate_f16, "i8": calibrate_i8}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kind", choices=calibrations, default="f16", help="of tcgen05.mma")
    kind = parser.parse_args().kind
    torch.manual_seed(0)
    calibrations[kind]()


if __name__ == "__main__":
    main()
