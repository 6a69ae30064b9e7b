"""Run as a program: its first attention calls, which load the kernels, are under graph capture."""

import torch

import b200_attn
from tests.support.gpu import assert_same_bits, build, normal, run
from tests.support.oracle import check

if __name__ == "__main__":
    inputs = build("mask_split_hole-bf16_d128")
    # Asked for 8 bits, this is a dual call, and too sparse for them.
    diagonal = torch.eye(512, dtype=torch.bool, device="cuda")
    long = normal(1, 2, 65_536, 65_536, block_mask=diagonal).arguments()
    graph = torch.cuda.CUDAGraph()
    with b200_attn.strict(), torch.cuda.graph(graph):
        out, lse = run(inputs)
        either = b200_attn.attention(**long, precision="8bit")
    inputs.value.normal_()
    graph.replay()
    check(inputs, out, lse)
    assert any("8bit" in kernel for kernel in b200_attn.stats().kernels)
    assert_same_bits(either, b200_attn.attention(**long))
    print("replayed")
