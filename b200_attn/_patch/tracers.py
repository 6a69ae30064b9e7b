"""The private places in Dynamo and torch.export where a patch meets SDPA. Dynamo must be loaded.

`serve` takes SDPA's arguments, and gives None for a call that is to be recorded as it stands.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import FrameAction, FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.variables import TorchInGraphFunctionVariable, VariableTracker

from b200_attn import _torch

Serve = Callable[..., Tensor | None]


def never_compile(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, for all closures of one code, and at no cost to a call."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def compile_only_callees(function: Callable[..., Any]) -> None:
    """Unlike `torch.compiler.disable(recursive=False)`, it suits `fullgraph=True`."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
    set_code_exec_strategy(function.__code__, strategy)


def hook_dynamo(serve: Serve) -> None:
    """Dynamo traces `serve` after the function modes, and guards on what it reads."""

    def handler(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        result = VariableTracker.build(frame, serve).call_function(frame, list(args), kwargs)
        return None if result.is_python_constant() else result

    # The table is made on first use, and torch may clear it and have it made again.
    make_table = TorchInGraphFunctionVariable._get_handlers.__wrapped__  # type: ignore[attr-defined]
    with_ours = functools.cache(lambda: {**make_table(), _torch.sdpa: handler})
    TorchInGraphFunctionVariable._get_handlers = staticmethod(with_ours)  # type: ignore[assignment]


def hook_export(op: Any, serve: Serve) -> None:
    """Without Dynamo, torch.export records an operator ahead of the dispatcher's kernels."""
    find_handler = op._get_dispatch

    def with_ours(key: Any) -> Any:
        record = find_handler(key)
        is_recorded = key == torch.DispatchKey.PreDispatch and callable(record)
        if not (is_recorded and torch.compiler.is_exporting()):
            return record

        def handler(*args: Any, **kwargs: Any) -> Tensor:
            out = serve(*args, **kwargs)
            return record(*args, **kwargs) if out is None else out

        return handler

    op._get_dispatch = with_ours
