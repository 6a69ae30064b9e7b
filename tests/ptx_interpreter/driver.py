"""The interpreter's counterpart of the CUDA driver: modules, buffers, tensor maps, launches."""

import ctypes
import functools
import weakref

import torch

from . import library
from .counts import Counts, Statement

SCHEDULES = ("eager", "latest", "random")

# Rules of the ISA that hardware is known or believed to forgive. Only these can be waived.
CONTRACTS = frozenset(
    {
        "cluster-scope",
        "generic-address",
        "mbarrier-init-fence",
        "mma-order",
        "mma-shape-order",
        "peer-launch",
        "proxy-fence-after-read",
        "same-value-store",
        "setmaxnreg-sync",
        "tcgen05-fence",
        "unobserved-commit",
        "unobserved-phase",
        "wgmma-fence",
        "wgmma-same-instruction",
        "wgmma-shape-fence",
    }
)


class Finding(Exception):
    """A broken rule. `line` is the PTX line, or 0 if no single line is to blame."""

    def __init__(self, rule, line, message):
        super().__init__(rule, line, message)
        self.rule, self.line, self.message = rule, line, message

    def __str__(self):
        return f"[{self.rule}] {self.message}"


def _check(report):
    if report is not None:
        rule, line, message = report.decode().split("\n", 2)
        raise Finding(rule, int(line), message)


def _array(element_type, values):
    return (element_type * len(values))(*values)


def _span_bytes(tensor):
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _poison(dtype):
    if dtype.is_floating_point:
        return float("nan")
    return -128 if dtype == torch.int8 else 0xFF


class Memory:
    """The CPU tensors that a series of launches may touch, each from its first element to its last.

    Inputs are read-only. Outputs are filled with NaN, and count as unwritten until a kernel writes.
    Those that are updated keep their values, and may be both read and written.
    """

    def __init__(self, inputs=(), outputs=(), updated=()):
        self._handle = library.load().ptx_new_memory()
        weakref.finalize(self, library.load().ptx_delete_memory, self._handle)
        as_input, as_output, as_updated = range(3)  # `Use` of src/memory.h
        self._tensors = {as_output: [*outputs], as_updated: [*updated], as_input: [*inputs]}
        for use, tensors in self._tensors.items():
            for tensor in tensors:
                if tensor.device.type != "cpu":
                    raise ValueError(f"the interpreter needs CPU tensors, not {tensor.device}")
                if use == as_output:
                    tensor.fill_(_poison(tensor.dtype))
                span = tensor.data_ptr(), _span_bytes(tensor)
                library.load().ptx_add_buffer(self._handle, *span, use)


def encode_tensor_map(address, *, element_bytes, sizes, stride_bytes, box, swizzle_bytes):
    """The 128 bytes that stand in for cuTensorMapEncodeTiled's. Dimensions go innermost first."""
    if not len(sizes) == len(box) == len(stride_bytes) + 1:
        raise ValueError("a tensor map has a stride for each dimension but the first")
    encoded = ctypes.create_string_buffer(128)
    _check(
        library.load().ptx_encode_tensor_map(
            encoded,
            address,
            element_bytes,
            swizzle_bytes,
            len(sizes),
            _array(ctypes.c_uint64, sizes),
            _array(ctypes.c_uint64, stride_bytes),
            _array(ctypes.c_uint32, box),
        )
    )
    return encoded.raw


class Kernel:
    """The one entry of a PTX text. `registers` is ptxas's count, which setmaxnreg starts from."""

    def __init__(self, ptx, registers=0):
        self._registers = registers
        self._handle = ctypes.c_void_p()
        _check(library.load().ptx_compile(ptx.encode(), ctypes.byref(self._handle)))
        weakref.finalize(self, library.load().ptx_delete_kernel, self._handle)

    @functools.cached_property
    def _listing(self):
        name, *rows = library.load().ptx_list_statements(self._handle).decode().splitlines()
        return name, tuple(Statement(int(line), opcode) for line, opcode in map(str.split, rows))

    def _new_counts(self, grid):
        name, statements = self._listing
        return Counts(name, statements, torch.zeros(grid, len(statements), dtype=torch.int32))

    def launch(
        self,
        memory,
        parameters,
        *,
        grid,
        block,
        cluster=1,
        shared_bytes=0,
        overlaps_previous=False,
        schedule="eager",
        seed=0,
        resident_clusters=8,
        late_clusters=0,
        late_until_atomics=None,
        waive=(),
        counts=None,
    ):
        """Runs the grid on `parameters`, a bytes object each, and raises the first Finding.

        Up to `resident_clusters` run at a time. `late_clusters` more start only when all others
        have ended, as when another kernel holds their SMs: the first ones, or under the random
        schedule a seeded choice. With `late_until_atomics` they start part-way instead, once warps
        have made that many atomics on global memory.

        The list `counts` gets this launch's `Counts` appended.

        Returns the waived contracts that the kernel did break.
        """
        if not CONTRACTS.issuperset(waive):
            raise ValueError(f"not contracts: {sorted(set(waive) - CONTRACTS)}")
        if resident_clusters < 1 or late_clusters < 0:
            raise ValueError(f"{resident_clusters=} and {late_clusters=}")
        if counts is not None:
            counts.append(self._new_counts(grid))
        options = library.LaunchOptions(
            grid=grid,
            block=block,
            cluster=cluster,
            shared_bytes=shared_bytes,
            registers=self._registers,
            overlaps_previous=overlaps_previous,
            schedule=SCHEDULES.index(schedule),
            seed=seed,
            resident_clusters=resident_clusters,
            late_clusters=late_clusters,
            late_until_atomics=2**64 - 1 if late_until_atomics is None else late_until_atomics,
            counts=None if counts is None else counts[-1].table.data_ptr(),
        )
        used_waivers = ctypes.c_char_p()
        _check(
            library.load().ptx_launch(
                self._handle,
                memory._handle,
                options,
                _array(ctypes.c_char_p, parameters),
                _array(ctypes.c_uint32, [len(value) for value in parameters]),
                len(parameters),
                " ".join(waive).encode(),
                ctypes.byref(used_waivers),
            )
        )
        return set(used_waivers.value.decode().split())
