"""The command line: `python -m b200_attn check`, `tune`, `bench` and `run`."""

import argparse
import dataclasses
import os
import sys

import torch

from b200_attn import _scope, _sol
from b200_attn._cli import bench, check, run, tune
from b200_attn._kernels import devices, table

NO_GPU = 2  # exit status; 1 means that a kernel failed

_DTYPES = {table.dtype_name(dtype): dtype for dtype in table.DTYPES}


def _shape(text: str) -> bench.Shape:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 5 or 0 in sizes or sizes[-1] not in table.HEAD_DIMS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not B,H,Lq,Lk,D: five positive integers, "
            f"of which D is {table.HEAD_DIMS_IN_WORDS}"
        )
    batch, heads, q_len, kv_len, head_dim = sizes
    return bench.Shape("custom", batch, heads, q_len, kv_len, head_dim)


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 86400")
    return float(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def _tau(text: str) -> _sol.Sol:
    try:
        return _sol.Sol(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number") from None


def _suits_sol(shape: bench.Shape) -> bool:
    return shape.q_len == shape.kv_len and shape.head_dim == _sol.HEAD_DIM and not shape.causal


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m b200_attn",
        description="Checks, tunes or times the kernels on the first GPU in CUDA_VISIBLE_DEVICES, "
        "or runs a program with them.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser(
        "run",
        help="run a program under patch(libraries=True), and print stats() at its end",
        usage="%(prog)s [--precision {exact,8bit}] [-m] PROGRAM [ARGUMENT ...]",
    )
    run_parser.add_argument(
        "--precision",
        choices=_scope.PRECISIONS,
        help="of the patch; 8bit is faster and far less accurate (default: as the program says)",
    )
    run_parser.add_argument(
        "-m", dest="is_module", action="store_true", help="PROGRAM is a module, and not a script"
    )
    run_parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="followed by its own arguments"
    )
    check_parser = commands.add_parser(
        "check", help="compare every kernel variant with float64, and with SDPA's speed"
    )
    check_parser.add_argument(
        "--verbose", action="store_true", help="also report on the variants that pass"
    )
    tune_parser = commands.add_parser(
        "tune", help="time the alternative kernels, and store the fastest for later processes"
    )
    tune_parser.add_argument(
        "--dtype",
        choices=list(_DTYPES),
        default="bfloat16",
        help="each has a choice of its own (default: bfloat16)",
    )
    for each in (check_parser, tune_parser):
        each.add_argument(
            "--timeout", type=_seconds, default=120.0, help="seconds for each step (default: 120)"
        )
    bench_parser = commands.add_parser(
        "bench", help="time the kernels beside SDPA, and FA3, FA4 and Sage where installed"
    )
    bench_parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        metavar="B,H,Lq,Lk,D",
        help="time this shape instead of the built-in ones; may be repeated",
    )
    bench_parser.add_argument(
        "--dtype", choices=list(_DTYPES), default="bfloat16", help="(default: bfloat16)"
    )
    bench_parser.add_argument(
        "--precision",
        choices=_scope.PRECISIONS,
        default=_scope.EXACT,
        help="with 8bit, the exact call is timed too (default: exact)",
    )
    masking = bench_parser.add_mutually_exclusive_group()
    masking.add_argument(
        "--mask",
        choices=list(bench.MASKS),
        help="; ".join(f"{kind}: {meaning}" for kind, meaning in bench.MASKS.items()),
    )
    masking.add_argument("--causal", action="store_true", help="make every shape causal")
    masking.add_argument(
        "--block-density",
        type=_share,
        metavar="SHARE",
        help="keep this share of each row's blocks, at random, and race the dense calls",
    )
    masking.add_argument(
        "--sol",
        type=_tau,
        nargs="?",
        const=_sol.Sol(),
        metavar="TAU",
        help="run Sol-Attn (TAU is 1 by default) on self-attention, and race the dense calls",
    )
    bench_parser.add_argument(
        "--block-size", type=int, choices=(64, 128), default=128, help="(default: 128)"
    )
    return parser


def _shapes_to_time(arguments: argparse.Namespace) -> list[bench.Shape]:
    shapes = arguments.shape or bench.SHAPES
    if arguments.causal:
        return [dataclasses.replace(shape, causal=True) for shape in shapes]
    if arguments.sol is not None:
        return [
            dataclasses.replace(shape, sol=arguments.sol) for shape in filter(_suits_sol, shapes)
        ]
    if arguments.block_density is not None:
        blocks = bench.Blocks(arguments.block_density, arguments.block_size)
        return [dataclasses.replace(shape, blocks=blocks) for shape in shapes if not shape.causal]
    return [shape for shape in shapes if not (arguments.mask and shape.causal)]


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        if not arguments.program:
            parser.error("run needs a script, or -m and a module")
        if not arguments.is_module and not os.path.exists(arguments.program[0]):
            parser.error(f"there is no script {arguments.program[0]!r}")
        if sys.flags.ignore_environment or sys.flags.no_site:
            parser.error("run works through PYTHONPATH, so Python must not have -E, -I or -S")
        run.run(["-m"] * arguments.is_module + arguments.program, arguments.precision)
    if getattr(arguments, "sol", None) and not all(map(_suits_sol, arguments.shape or ())):
        parser.error(f"--sol needs Lq = Lk and D = {_sol.HEAD_DIM}")
    device = torch.device("cuda", 0)
    print(check.environment(device), end="\n\n", flush=True)
    if (reason := devices.device_reason(device)) is not None:
        print(f"No kernel can run here: {reason}. Every call goes to PyTorch's SDPA.")
        return NO_GPU
    if arguments.command == "check":
        passed = check.check_all(device, arguments.timeout, arguments.verbose)
    elif arguments.command == "tune":
        passed = tune.tune(device, _DTYPES[arguments.dtype], arguments.timeout)
    else:
        shapes = _shapes_to_time(arguments)
        dtype = _DTYPES[arguments.dtype]
        passed = bench.bench(device, shapes, dtype, arguments.mask, arguments.precision)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
