"""Runs a PTX text on a Hopper GPU."""

import ctypes
import subprocess

import torch
import triton

from tests.gpu.probes import pointer


def assemble(ptx, folder):
    """Uses the ptxas that comes with Triton, and needs no GPU."""
    source, cubin = folder / "probe.ptx", folder / "probe.cubin"
    source.write_text(ptx)
    subprocess.run(
        [triton.knobs.nvidia.ptxas.path, "-arch=sm_90a", source, "-o", cubin], check=True
    )
    return cubin.read_bytes()


def launch(cubin, entry, tensors, *, grid, block, shared_bytes):
    """The kernel's parameters are the addresses of `tensors`, which are on the GPU."""
    driver = ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()  # also makes PyTorch's context the current one
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), cubin) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, entry.encode()) == 0
    values = [pointer(tensor) for tensor in tensors]
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    shape = (grid, 1, 1, block, 1, 1)
    assert driver.cuLaunchKernel(function, *shape, shared_bytes, None, parameters, None) == 0
    torch.cuda.synchronize()
    assert driver.cuModuleUnload(module) == 0
