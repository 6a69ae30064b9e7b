"""Runs the benchmarks, saves figures.json, and writes the docs' tables and chart from it."""

import argparse
import gc
import json
import pkgutil
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import b200_attn
from b200_attn._kernels import devices
from b200_attn._selfcheck import errors
from benchmarks import kernels, report
from benchmarks.harness import Row, Run

# Each section is the function of its name in this module. Others' sparse kernels come last, since
# a fault in one would end all work on the GPU.
QUOTED = {
    "dense": "kernels",
    "eight_bit": "kernels",
    "eight_bit_error": "kernels",
    "sol": "sparse",
    "blocks": "sparse",
    "other_inputs": "kernels",
    "host_time": "kernels",
    "schedule": "models",
    "generation": "models",
    "steps": "models",
    "training": "training",
    "short_sweep": "sweeps",
    "sparse_peers": "sparse",
}
ON_REQUEST = {
    "sweep": "sweeps",
    "eight_bit_sweep": "sweeps",
    "training_sweep": "training",
    "compiled_schedule": "models",
}
SECTIONS = QUOTED | ON_REQUEST


def measure(names: Sequence[str], path: Path, least_tflops: float, **settings: Any) -> None:
    """Replaces these sections in the file, row by row. `settings` are those of a `Run`."""
    figures = json.loads(path.read_text()) if path.exists() else {}
    section: dict[str, Any] = {}

    def save() -> None:
        path.write_text(json.dumps(figures, indent=1) + "\n")

    def on_row(label: str, row: Row) -> None:
        section["rows"][label] = asdict(row)
        save()
        times = ", ".join(f"{name} {ms:.4g} ms" for name, ms in row.ms.items())
        print(f"  {label}: {times}", *row.faults, sep="\n    FAULT: ", flush=True)

    run = Run(on_row=on_row, **settings)
    tflops = kernels.sdpa_tflops(run)
    print(f"SDPA runs at {tflops:.0f} TFLOP/s.", flush=True)
    if not tflops >= least_tflops:
        sys.exit(f"That is below --least-tflops {least_tflops:g}: is the GPU throttled or shared?")
    machine = (
        f"one {devices.supported_gpu(run.device).name}, with b200_attn {b200_attn.__version__}, "
        f"torch {torch.__version__} and cuDNN {torch.backends.cudnn.version()}"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(name, flush=True)
        section = figures[name] = {"machine": machine, "sdpa_tflops": tflops, "rows": {}}
        start = time.perf_counter()
        try:
            pkgutil.resolve_name(f"benchmarks.{SECTIONS[name]}:{name}")(run)
        except Exception as error:
            traceback.print_exc()
            on_row("The section", Row(faults=[errors.in_one_line(error)]))
        section["seconds"] = round(time.perf_counter() - start, 1)
        save()
        if errors.is_context_lost():
            print("The GPU's context is lost. Run the other sections in a new process.")
            return
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        help=f"by default {', '.join(QUOTED)}. Only on request: {', '.join(ON_REQUEST)}",
    )
    add("--output", type=Path, default=Path("build/benchmarks"), help="the file's folder")
    add("--from", dest="saved", type=Path, metavar="FILE", help="write the docs, with no GPU")
    add("--no-docs", action="store_true", help="only measure")
    add("--seed", type=int, default=Run.seed, help="the speed rules were set on 0 and 1")
    add("--least-tflops", type=float, default=400, help="stop if SDPA is slower on this GPU")
    add(
        "--sparse-peers",
        metavar="MODULE",
        help="race its contenders(q, k, v, block_mask), a dict of calls that return the output",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}: {', '.join(SECTIONS)}")
    if options.saved and not options.saved.is_file():
        parser.error(f"there is no file {options.saved}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    path = options.saved or options.output / "figures.json"
    if not options.saved:
        device = torch.device("cuda", 0)
        if (reason := devices.device_reason(device)) is not None:
            sys.exit(f"The benchmarks need a supported GPU: {reason}.")
        settings = {"device": device, "seed": options.seed, "sparse_peers": options.sparse_peers}
        measure(options.sections or list(QUOTED), path, options.least_tflops, **settings)
    figures = json.loads(path.read_text())
    print(f"\n{report.summary(figures)}\nThe figures are in {path}.")
    # A sweep alone must not empty the docs.
    if not options.no_docs and (options.saved or QUOTED.keys() <= figures.keys()):
        report.publish(figures, Path(__file__).parents[1])
    if any(row["faults"] for section in figures.values() for row in section["rows"].values()):
        sys.exit("Some rows have faults, and are not published.")


if __name__ == "__main__":
    main()
