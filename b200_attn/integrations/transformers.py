"""An attention implementation for transformers: `model.set_attn_implementation(register())`."""

from typing import Any

import transformers

from b200_attn import _scope
from b200_attn._patch import hook

__all__ = ["register"]

# With "sdpa" in the name, transformers refuses a model whose attention SDPA cannot express.
_NAME = "b200_attn_sdpa"


def register(*, precision: str | None = None) -> str:
    """Makes the implementation known to transformers, and returns its name. It selects nothing.

    Each `precision` has an implementation of its own. By default it is that of the patches that
    cover a call, and exact if they name none.
    """
    says = _scope.serving(precision)
    for name in ("AttentionInterface", "AttentionMaskInterface"):
        if not hasattr(transformers, name):
            raise ImportError(
                f"b200_attn's attention implementation does not support transformers "
                f"{transformers.__version__}, which has no {name}. Install version 5, or use "
                "b200_attn.patch(model)."
            )
    # transformers' own adapter knows each release's rules for causality, grouped heads and biases.
    adapter = transformers.AttentionInterface()["sdpa"]

    def attention(*args: Any, **kwargs: Any) -> Any:
        return _scope.call_under(says, adapter, *args, **kwargs)

    hook.install()
    own_name = _NAME if precision is None else f"{_NAME}_{_scope.check(precision)}"
    transformers.AttentionInterface.register(own_name, attention)
    # Without a mask builder under the same name, every mask would silently be None.
    masks = transformers.AttentionMaskInterface
    masks.register(own_name, masks()["sdpa"])
    return own_name
