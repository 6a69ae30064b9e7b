"""The private names of torch that eager code uses, looked up once.

If a release of torch lacks one, `missing_reason` says so, and every call goes to SDPA.
"""

import contextlib
import pkgutil
from typing import Any

import torch
from torch.autograd import forward_ad

missing_reason: str | None = None


def _answer_no(*args: object, **kwargs: object) -> bool:
    return False


def _find(path: str, stand_in: object = _answer_no) -> Any:
    global missing_reason
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing_reason = f"torch {torch.__version__} has no {path.replace(':', '.')}"
        return stand_in


# PyTorch's own function, whatever has been put under its public name. A patch lies beneath it.
sdpa = _find(
    "torch._C:_nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
)
choose_sdpa_backend = _find("torch:_fused_sdp_choice")
is_cudnn_sdpa_enabled = _find("torch._C:_get_cudnn_sdp_enabled")
is_flash_sdpa_enabled = _find("torch._C:_get_flash_sdp_enabled")
is_efficient_sdpa_enabled = _find("torch._C:_get_mem_efficient_sdp_enabled")

is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled")
is_jit_tracing = _find("torch._C:_is_tracing")
is_func_transform_active = _find("torch._C:_are_functorch_transforms_active")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
count_function_modes = _find("torch._C:_len_torch_function_stack")
is_forward_ad_enabled = _find("torch._C:_is_fwd_grad_enabled")
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
current_backward_pass = _find("torch._C:_current_graph_task_id")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext)
assert_async = _find("torch:_assert_async")

# Its `_current_level` is a variable, and so is read anew in each call.
_has_level = _find("torch.autograd.forward_ad:_current_level", None) is not None
dual_levels: Any = forward_ad if _has_level else None


def uncompiled(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that was given to torch.compile, if this is its result."""
    return getattr(module, "_orig_mod", None)
