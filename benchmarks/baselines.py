"""The contenders. Each takes the inputs, and returns a call that gives a [B, H, L, D] output."""

import math
import sys
from collections.abc import Callable, Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import b200_attn
from b200_attn._cli import peers as libraries
from tests.support.oracle import Inputs

Call = Callable[[], torch.Tensor]

OURS = "b200_attn"
PEERS = ("SDPA", "cuDNN", "FA3", "FA4")

EXACT, EIGHT_BIT = "exact", "8bit"
SAGE, FA3_FP8 = "Sage", "FA3 FP8"
EIGHT_BIT_PEERS = (SAGE, FA3_FP8)

_FP8 = torch.float8_e4m3fn


def ours(inputs: Inputs) -> Call:
    return partial(b200_attn.attention, **inputs.arguments())


def our_precisions(inputs: Inputs) -> dict[str, Call]:
    return {name: partial(ours(inputs), precision=name) for name in (EXACT, EIGHT_BIT)}


def with_kernel_name(call: partial) -> tuple[torch.Tensor, str]:
    """The output of one call of ours, and the kernel that made it.

    Under a mask the GPU may choose the exact kernel over 8 bits, which shows only in the bits.
    """
    out, exact_call = call(), partial(call, precision=EXACT)
    ran = exact_call if torch.equal(out, exact_call()) else call
    return out, b200_attn.explain(**ran.keywords).kernel


def sdpa(inputs: Inputs) -> Call:
    return partial(F.scaled_dot_product_attention, **inputs.arguments())


def sdpa_backend(inputs: Inputs) -> str:
    """The back end that SDPA picks by default."""
    return SDPBackend(torch._fused_sdp_choice(**inputs.arguments())).name


def peers(inputs: Inputs, wanted: Collection[str]) -> dict[str, Call]:
    """SDPA, and those wanted that are installed and run. Inputs must have no mask."""
    calls = {"SDPA": sdpa(inputs)}
    # Where SDPA picks cuDNN by itself, a turn for cuDNN would time the same kernel twice.
    if "cuDNN" in wanted and sdpa_backend(inputs) != SDPBackend.CUDNN_ATTENTION.name:
        calls["cuDNN"] = _cudnn(inputs)
    tensors = inputs.query, inputs.key, inputs.value
    for name in (name for name in libraries.NAMES if name in wanted):
        try:
            calls[name] = libraries.contender(name, *tensors, inputs.is_causal, inputs.scale)
        except libraries.LeftOut as reason:
            print(f"{name} is left out of this row: {reason}", file=sys.stderr)
    return {name: call for name, call in calls.items() if name == "SDPA" or _runs(name, call)}


def eight_bit_peers(inputs: Inputs, wanted: Collection[str]) -> dict[str, Call]:
    """Those wanted that are installed and run. Inputs must have no mask and no grouped heads."""
    makers, calls = {SAGE: _sage, FA3_FP8: _fa3_fp8}, {}
    for name in wanted:
        try:
            call = makers[name](inputs)
            call()
            torch.cuda.synchronize()
        except Exception as error:  # a broken install or launch raises anything
            print(f"{name} is left out of this row: {error}", file=sys.stderr)
        else:
            calls[name] = call
    return calls


def quantise_for_fa3(inputs: Inputs) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of q, k and v as [B, L, H, D] in e4m3, with its [B, H] descale.

    FA3 leaves this to its caller. It is done in eager PyTorch, which a fused kernel would beat.
    """
    pairs = []
    for tensor in (inputs.query, inputs.key, inputs.value):
        largest = torch.linalg.vector_norm(tensor, math.inf, dim=(2, 3), keepdim=True)
        descale = largest / torch.finfo(_FP8).max
        pairs.append(((tensor / descale).to(_FP8).transpose(1, 2), descale.flatten(1).float()))
    return pairs


def _sage(inputs: Inputs) -> Call:
    tensors = inputs.query, inputs.key, inputs.value
    return libraries.contender(SAGE, *tensors, inputs.is_causal, inputs.scale)


def _fa3_fp8(inputs: Inputs) -> Call:
    """FlashAttention-3's forward kernels, from the PyPI package fa3-fwd."""
    if torch.cuda.get_device_capability() != (9, 0):
        raise libraries.LeftOut("it is for Hopper only")  # its first launch would end the process
    from fa3_fwd_interface import flash_attn_func

    def call() -> torch.Tensor:
        (query, q_descale), (key, k_descale), (value, v_descale) = quantise_for_fa3(inputs)
        descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
        out = flash_attn_func(query, key, value, inputs.scale, inputs.is_causal, **descales)
        return out.transpose(1, 2)

    return call


def _cudnn(inputs: Inputs) -> Call:
    default = sdpa(inputs)

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return default()

    return call


def _runs(name: str, call: Call) -> bool:
    try:
        call()
    except Exception as error:
        print(f"{name} is left out of this row: {error}", file=sys.stderr)
        return False
    return True
