"""Finds the modules of a model whose `forward` is to be patched."""

import re
from collections.abc import Iterator, Mapping

from torch.nn import Module

from b200_attn import _torch

_ATTENTION_NAME = re.compile("attention|attn", re.IGNORECASE)


def networks(model: object) -> list[Module]:
    """The module itself, or the transformers of a diffusers pipeline."""
    if isinstance(model, Module):
        return [model]
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"model must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}"
        )
    found = [
        component
        for name, component in components.items()
        if "transformer" in name and isinstance(component, Module)
    ]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no transformer among its components "
            f"({', '.join(components)}); pass the one to patch"
        )
    return found


def entry_points(network: Module) -> list[Module]:
    """The network, which covers all that it calls, and also the attention layers inside it.

    Those cover a model that is entered in another way, such as `vae.decode`, and one whose own
    `forward` is replaced, as diffusers does after every run when it offloads models.
    """
    return [*_outermost_callables(network), *_attention_layers(network)]


def count_modules(network: Module) -> int:
    """The same before and after torch.compile, whose wrappers are left out."""
    return sum(_torch.uncompiled(each) is None for each in network.modules())


def _outermost_callables(module: Module) -> Iterator[Module]:
    if (original := _torch.uncompiled(module)) is not None:
        yield from _outermost_callables(original)
    elif type(module).forward is Module.forward:  # such as a ModuleList
        for child in module.children():
            yield from _outermost_callables(child)
    else:
        yield module


def _attention_layers(module: Module) -> Iterator[Module]:
    for child in module.children():
        if _ATTENTION_NAME.search(type(child).__name__):
            yield from _outermost_callables(child)
        else:
            yield from _attention_layers(child)
