"""Gives the B200 kernel to SentryWard, a static checker of races and barriers (from PyPI).

python -m tests.interpreted.second_opinion [--sentryward PATH] [KERNEL ...]

It prints a verdict for each way through the branches that depend on data. The call has one item,
since a second would need a ticket, and SentryWard has no atomics.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from b200_attn._kernels.table import Masking
from tests.interpreted.kernels import KERNELS, aimed_at
from tests.interpreted.workloads import worker_sms
from tests.support.cases import Draw
from tests.support.interpreter import kernel_directory, plan_inputs, read_ptx
from tests.support.oracle import Inputs

_MAP_BYTES = 128
_FILL_REFERENCE = "0f44800000"  # of common/softmax.cuh


def simplify(ptx):
    """Rewrites three idioms that SentryWard 0.1.1 cannot follow, and keeps the line numbers."""

    def unbounded_wait(match):
        return f"RETRY: {match[1]} @!p bra RETRY;" + "\n" * match[0].count("\n")

    ptx = re.sub(r"(?s)(mbarrier\.try_wait[^;]*;).*?DONE:", unbounded_wait, ptx)
    # It takes selp's predicate for true unless the name starts with %, so every lane is elected.
    ptx = re.sub(r".*elect\.sync.*", lambda match: re.sub(r"\bp\b", "%elected", match[0]), ptx)
    # It loses the TMEM address in the shuffle that only tells ptxas that the value is uniform.
    return re.sub(
        r"(ld\.shared\.u32\s+(%r\d+),[^$]*?)shfl\.sync\.idx\.b32\s+(%r\d+)\S*, \2,[^;]*;",
        r"\1mov.b32 \3, \2;",
        ptx,
    )


def kinds_of_tile(ptx):
    """A vote, on a large reference among other things, decides whether the next tile is careful.

    The first tile always is, and SentryWard cannot pin a branch for the later ones alone.
    """
    vote = re.compile(
        rf"(setp\.gt\.f32[^;]*{_FILL_REFERENCE};[^$]*?)vote\.sync\.any\.pred\s+(%p\d+),[^;]*;"
    )
    if not vote.search(ptx):
        sys.exit("The vote on careful tiles was not found. Has kFillReference changed?")
    return {
        kind: vote.sub(rf"\1setp.ne.u32 \2, {answer}, 0;", ptx)
        for answer, kind in enumerate(("a plain tile", "careful tiles"))
    }


def describe(call):
    """The launch in SentryWard's input format. All but the maps and one pointer go in as words."""
    (launch,) = call.launches
    declarations, descriptors, declared = [], [], set()

    def declare(offset, size, **fields):
        declarations.append({"parameter": 0, "offset": offset, **fields})
        declared.update(range(offset, offset + size))

    for tensor_map in launch.tensor_maps:
        offset, name = tensor_map.param_offset, f"tensor{len(descriptors)}"
        declare(offset, _MAP_BYTES, type="tensor_map", object=name)
        descriptors.append(
            {
                "parameter": 0,
                "offset": offset,
                "object": name,
                "element_type": f"u{8 * tensor_map.element_bytes}",
                "rank": len(tensor_map.sizes),
                "base_byte_offset": 0,
                "global_shape": tensor_map.sizes,
                "global_strides_bytes": tensor_map.stride_bytes,
                "box_shape": tensor_map.box,
                "element_strides": [1] * len(tensor_map.sizes),
                "swizzle": f"{tensor_map.swizzle_bytes}B",
                "interleave": "none",
                "oob_fill": "zero",
            }
        )
    lse_offset = launch.params.index(struct.pack("Q", call.lse.data_ptr()))
    declare(lse_offset, 8, type="pointer", space="global", object="lse")
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": [launch.grid, 1, 1],
            "block_dim": [launch.block, 1, 1],
            "cluster_dim": [launch.cluster, 1, 1],
            "dynamic_shared_bytes": launch.shared_bytes,
        },
        "declarations": declarations,
        "tma_descriptors": descriptors,
        "arguments": [
            {"parameter": 0, "offset": 4 * index, "type": "u32", "value": word}
            for index, (word,) in enumerate(struct.iter_unpack("I", launch.params))
            if 4 * index not in declared
        ],
    }


def verify(program, ptx, description):
    with tempfile.TemporaryDirectory() as directory:
        kernel, launch = Path(directory, "kernel.ptx"), Path(directory, "launch.json")
        kernel.write_text(ptx)
        launch.write_text(json.dumps(description))
        limits = "--memory-limit-mib", "4096", "--timeout", "3600"
        command = [program, kernel, "--input", launch, *limits]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def guards_redo_request(ptx, line):
    """SentryWard has no atomics, so it cannot follow a request for the safe pass."""
    branch, _, rest = ptx.split("\n", line - 1)[-1].partition("\n")
    skipped, found, _ = rest.partition(branch.split()[-1].replace(";", ":"))
    return bool(found) and "atom." in skipped and "mbarrier" not in skipped


def verdicts(program, ptx, description, decisions=()):
    """Yields each set of (line, taken) that SentryWard asks for, and its report."""
    pinned = [{"line": line, "taken": taken} for line, taken in decisions]
    report = verify(program, ptx, {**description, "branch_decisions": pinned})
    match report["diagnostics"]:
        case [{"code": "control_predicate_not_static", "details": {"location": {"line": line}}}]:
            for taken in (True,) if guards_redo_request(ptx, line) else (True, False):
                yield from verdicts(program, ptx, description, (*decisions, (line, taken)))
        case _:
            yield decisions, report


def main():
    kernels = {
        kernel.name.removeprefix("attention_"): kernel
        for kernel in KERNELS
        if kernel.arch == 100 and kernel.masking is Masking.NONE
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="KERNEL", help=f"of {', '.join(kernels)}")
    parser.add_argument("--sentryward", default="sentryward", help="the program")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(kernels):
        parser.error(f"no such kernel: {', '.join(sorted(unknown))}")

    all_clean = True
    for name in arguments.names or kernels:
        kernel = kernels[name]
        inputs = aimed_at(kernel, Inputs(*Draw(kernel.variant, "cpu").qkv(256, 256)))
        call = plan_inputs(inputs, sm_count=worker_sms(kernel), **kernel.options)
        ptx = simplify(read_ptx(kernel_directory(kernel.arch), kernel.name))
        for kind, text in kinds_of_tile(ptx).items():
            for decisions, report in verdicts(arguments.sentryward, text, describe(call)):
                print(f"{name}, {kind}, branches {dict(decisions)}: {report['result']}", flush=True)
                if report["result"] != "race_free":
                    all_clean = False
                    print(json.dumps(report.get("races") or report["diagnostics"], indent=1))
    sys.exit(not all_clean)


if __name__ == "__main__":
    main()
