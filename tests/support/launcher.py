"""Runs a script on several ranks, which talk over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def run_module(*arguments, on_gpu=False):
    paths = [str(ROOT), str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # OpenMP hangs in a fork
        "PYTHONPATH": os.pathsep.join(paths),
    }
    if not on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def torchrun(ranks, *arguments, on_gpu=False):
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return run_module("torch.distributed.run", *options, *arguments, on_gpu=on_gpu)


def fork_ranks(work, ranks, folder):
    """For a script under `run_module`: each rank saves what `work` returns, as <rank>.pt.

    Unlike torchrun's ranks, these share one import of torch and of the hosts.
    """

    def run(rank):
        os.environ["WORLD_SIZE"] = str(ranks)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        torch.save(work(), f"{folder}/{rank}.pt")
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(run, nprocs=ranks, start_method="fork")
