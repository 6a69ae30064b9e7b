"""Takes SDPA's calls beneath its Python name: in the dispatcher, in Dynamo and in torch.export.

Function modes, tensor subclasses, wrappers and early imports all lie above these hooks, so they
meet PyTorch's own function. The hooks are never removed, since another thread may be inside one.
They pass a call on unless a patch covers it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from b200_attn import _imports, _scope, _stats, _warnings
from b200_attn._core import router
from b200_attn._core.call import TRACING_TYPES, Call

_OP = torch.ops.aten.scaled_dot_product_attention.default
_BACKEND_SELECT = torch.DispatchKey.BackendSelect

_lock = threading.RLock()


def install() -> None:
    with _lock:
        _install_once()


@functools.cache
def recompile_once() -> None:
    """A graph that was compiled before the hooks came has no guard on the patches."""
    if (compiler := sys.modules.get("torch._dynamo")) is not None:
        compiler.reset_code_caches()


@functools.cache
def _install_once() -> torch.library.Library:
    """The registrations last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    # With a kernel at a backend's own key, torch.export would stop decomposing SDPA.
    for device in ("CPU", "CUDA"):
        pass_on = torch.library.get_kernel(_OP, device).call_boxed
        library.impl(_OP, _kernel_for(pass_on), f"Autograd{device}", with_keyset=True)
    # Inference mode skips autograd's keys.
    library.impl(_OP, _kernel_for(_OP.redispatch), "BackendSelect", with_keyset=True)
    _imports.after_import("torch._dynamo", _hook_tracers)  # importing it would take a second
    return library


def _kernel_for(pass_on: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        says = _scope.process.says | _scope.thread.says
        # A tracer must not be served here. The compiler's cache on disk is keyed by Dynamo's graph,
        # and would hand this one's result to a process that has no patch.
        is_covered = says and type(args[0]).__name__ not in TRACING_TYPES
        if is_covered and (out := _serve(says, args, kwargs)) is not None:
            return out
        return pass_on(keys.remove(_BACKEND_SELECT), *args, **kwargs)

    return kernel


def _serve(says: _scope.Says, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if _scope.SERVE not in says or _scope.STOCK in says:
        return None
    results = router.attend_if_faster(Call(*args, **kwargs), says, as_sdpa=True)
    return None if results is None else results[0]


def _serve_traced(*args: Any, **kwargs: Any) -> Tensor | None:
    return _serve(_scope.in_force(), args, kwargs)


def _hook_tracers() -> None:
    try:
        from b200_attn._patch import tracers

        tracers.never_compile(_kernel_for(_OP))
        tracers.hook_dynamo(_serve_traced)
        tracers.hook_export(_OP, _serve_traced)
    except (ImportError, AttributeError) as error:
        reason = f"the compiler of torch {torch.__version__} cannot be patched: {error}"
        _stats.count(None, reason)
        _warnings.warn(f"b200_attn leaves compiled and exported calls to SDPA, since {reason}")
