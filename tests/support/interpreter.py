"""Runs an attention call in the PTX interpreter: the real plan, and the PTX of the last build."""

import functools
import re
from pathlib import Path

from tests.ptx_interpreter import SCHEDULES as SCHEDULES
from tests.ptx_interpreter import Kernel, Memory, encode_tensor_map
from tests.support.plan import PRECISIONS, TUNINGS, plan

ARCHITECTURES = (90, 100, 103)
KERNEL_ROOT = Path(__file__).resolve().parents[2] / "build" / "kernels"

# The only contract that our kernels break: on Blackwell, QK overwrites the P that the PV before it
# is still reading. docs/verification.md gives the grounds.
WAIVERS = ("mma-order",)


def kernel_directory(arch):
    return KERNEL_ROOT / f"sm_{arch}a"


def read_ptx(directory, name):
    path = Path(directory) / f"{name}.ptx"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; `make build` leaves it there")
    return path.read_text()


def _entry_registers(directory, name):
    report = (Path(directory) / f"{name}.log").read_text()
    return int(re.search(r"Used (\d+) registers", report)[1])


@functools.lru_cache(maxsize=128)  # more than the build has
def _load(ptx, registers):
    return Kernel(ptx, registers)


def _parameter_bytes(launch):
    parameters = bytearray(launch.params)
    for tensor_map in launch.tensor_maps:
        encoded = encode_tensor_map(
            tensor_map.address,
            element_bytes=tensor_map.element_bytes,
            sizes=tensor_map.sizes,
            stride_bytes=tensor_map.stride_bytes,
            box=tensor_map.box,
            swizzle_bytes=tensor_map.swizzle_bytes,
        )
        parameters[tensor_map.param_offset : tensor_map.param_offset + len(encoded)] = encoded
    return bytes(parameters)


def run_plan(
    call, *, arch, ptx_dir=None, edit=None, waive=WAIVERS, executed=None, counts=None, **options
):
    """Executes the launches in order, and raises the first Finding. Returns the waivers used.

    `ptx_dir` holds <kernel>.ptx and ptxas's <kernel>.log. `edit(kernel, ptx)` returns the text to
    run in place of a kernel's PTX. The dict `executed` receives, for each kernel, the lines it ran,
    and the list `counts` the `Counts` of each launch. The options go to every `Kernel.launch`:
    `schedule`, `seed`, `resident_clusters`, `late_clusters` and `late_until_atomics`.
    """
    if not call.launches:
        return set()
    directory = ptx_dir or kernel_directory(arch)
    memory = Memory(
        inputs=[call.query, call.key, call.value, *call.other_inputs],
        outputs=[x for x in (call.out, call.lse, call.workspace, call.routing) if x is not None],
    )
    if executed is not None and counts is None:
        counts = []
    used_waivers = set()
    for launch in call.launches:
        ptx = read_ptx(directory, launch.kernel)
        if edit is not None:
            ptx = edit(launch.kernel, ptx)
        kernel = _load(ptx, _entry_registers(directory, launch.kernel))
        used_waivers |= kernel.launch(
            memory,
            [_parameter_bytes(launch)],
            grid=launch.grid,
            block=launch.block,
            cluster=launch.cluster,
            shared_bytes=launch.shared_bytes,
            overlaps_previous=True,
            waive=waive,
            counts=counts,
            **options,
        )
        if executed is not None:
            executed.setdefault(launch.kernel, set()).update(counts[-1].per_line())
    return used_waivers


def plan_inputs(
    inputs, *, arch, sm_count=2, tuning="default", precision="exact", least_density=None, sol=None
):
    """The launches for `oracle.Inputs` of 4-D CPU tensors, pinned to its preferences."""
    preferences = TUNINGS[tuning], PRECISIONS[precision], True, least_density, sol
    return plan(*inputs.op_arguments(), *preferences, arch=arch, sm_count=sm_count)


def run_inputs(inputs, *, arch, sm_count=2, tuning="default", precision="exact", **options):
    """Returns (out, lse). The options are those of `run_plan`."""
    call = plan_inputs(inputs, arch=arch, sm_count=sm_count, tuning=tuning, precision=precision)
    run_plan(call, arch=arch, **options)
    return call.out, call.lse
