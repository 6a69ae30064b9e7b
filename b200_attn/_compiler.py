"""What traced code needs of the compiler. Importing that takes seconds, so it is put off."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

__all__ = ["call_for_real", "first_arguments_of", "guard_or_false", "statically_known_true"]


@torch.compiler.assume_constant_result
def call_for_real(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)


@torch.compiler.assume_constant_result
def first_arguments_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """The words that were given to the calls of this function that the compiler is inside of."""
    code, words = function.__code__, set()
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        if frame.f_code is code:
            words |= frame.symbolic_locals[code.co_varnames[0]].as_python_constant()
        frame = frame.parent
    return tuple(sorted(words))
