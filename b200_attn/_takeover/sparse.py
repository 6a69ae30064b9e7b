"""Other people's sparse kernels: NVIDIA's Sol-Attn, and those beneath VSA and SLA.

VSA and SLA keep their own routers and other branches. Only attention under their mask is ours.
"""

import math
from typing import Any

import torch
from torch import Tensor

from b200_attn import InvalidArgument, _scope, _sol, masks
from b200_attn._core import fallback, router, rules, sparsity
from b200_attn._core.call import Call
from b200_attn._takeover.adapters import Options, Serve, decline
from b200_attn.integrations import _flash

SOL = (
    *("q", "k", "v", "scale", "tau", "thresh_type", "sink_tokens", "sink_start"),
    *("kv_splits", "compile_bucket_size"),  # which do not change the result
)
VSA = ("q", "k", "v", "block_map", "q2k_idx", "q2k_num", "variable_block_sizes")
SLA = ("q", "k", "v", "k_block_id", "lut", "topk", "BLOCK_M", "BLOCK_N", "qk_scale")


def sol(original: Any) -> Serve:
    return _sol_attn


def vsa(original: Any) -> Serve:
    return _block_sparse_attn


def sla(original: Any) -> Serve:
    return _sla_attention


def _sol_attn(options: Options) -> Tensor | None:
    """Tensors are [B, L, H, D]. Without `sink_start`, the sinks are the last tokens.

    Their own rows are routed like any other: a host that wants them dense computes them again.
    """
    if options.get("thresh_type", "diag") != "diag":
        decline("thresh_type is not diag")
        return None
    query, key, value = (each.transpose(1, 2) for each in _tensors(options))
    count, start = options.get("sink_tokens", 0), options.get("sink_start")
    sinks = range(-count, 0) if start is None else range(start, start + count)
    with _flash.without_autocast(query):
        call = Call(query, key, value, scale=options.get("scale"))
        sparsity.add(call, (*_sol.setting_of(_sol.Sol(options["tau"], sinks))[:3], False))
        results = _attend(call, with_lse=False)
    return None if results is None else results[0].transpose(1, 2).contiguous()


def _block_sparse_attn(options: Options) -> tuple[Tensor, Tensor] | None:
    """Each block has its live keys first. The LSE is in base 2, as from its Triton kernel."""
    query, key, value = _tensors(options)
    sizes = options["variable_block_sizes"]
    if sizes.numel() == 0 or key.size(2) % sizes.numel():
        raise InvalidArgument("the keys are not whole blocks")
    size = key.size(2) // sizes.numel()
    if "block_map" in options:
        block_mask = options["block_map"].bool()
    else:
        block_mask = masks.from_indices(options["q2k_idx"], options["q2k_num"], sizes.numel())
    is_live = torch.arange(size, device=sizes.device) < sizes.reshape(-1, 1)
    with _flash.without_autocast(query):
        call = Call(query, key, value, is_live.view(1, 1, 1, -1))
        call.add_block_mask(block_mask, size)
        results: Any = _attend(call, with_lse=True)
    return None if results is None else (results[0].contiguous(), results[1] / math.log(2))


def _sla_attention(options: Options) -> Tensor | None:
    """`k_block_id` is the mask of the blocks that `lut` lists."""
    query, key, value = _tensors(options)
    with _flash.without_autocast(query):
        call = Call(query, key, value, scale=options.get("qk_scale"))
        call.add_block_mask(options["k_block_id"].bool(), (options["BLOCK_M"], options["BLOCK_N"]))
        results = _attend(call, with_lse=False)
    return None if results is None else results[0]


def _tensors(options: Options) -> list[Tensor]:
    for name in "qkv":
        _flash.check_dimensions(name, options[name], "batch", "heads", "length", "head size")
    return [options[name] for name in "qkv"]


def _attend(call: Call, with_lse: bool) -> fallback.Results | None:
    if sparsity.is_training(call):  # the original may have a backward pass, and stays sparse
        decline("a gradient is needed, or the call lies in a checkpoint")
        return None
    call.precision = rules.precision(_scope.in_force())
    return router.attend_if_served(call, with_lse)
