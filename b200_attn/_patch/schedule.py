"""What a sparse patch says of each run of a diffusers transformer, by its step and its inputs."""

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from b200_attn import _scope, _sol
from b200_attn._arguments import InvalidArgument
from b200_attn.integrations import _sinks

_TRANSFORMERS = "diffusers.models.transformers."


def is_from_diffusers(network: Module) -> bool:
    return any(each.__module__.startswith(_TRANSFORMERS) for each in type(network).__mro__)


def unseen_steps(why: str) -> InvalidArgument:
    return InvalidArgument(
        f"the first steps cannot be kept dense, since {why}. Patch a diffusers pipeline, or pass "
        "dense_steps=0 to make every step sparse."
    )


def unknown_sinks(what: str) -> InvalidArgument:
    return InvalidArgument(
        f'sparse="sol" does not know which tokens of {what} are text, audio or conditioning. Pass '
        "sparse=b200_attn.Sol(sinks=...), or patch a diffusers pipeline that has one of these: "
        f"{', '.join(_sinks.DIFFUSERS)}."
    )


class Schedule:
    """The step is read from the scheduler in each run, so nothing is counted or has to be reset."""

    def __init__(
        self, sol: _sol.Sol | None, dense_steps: float, model: object, networks: Iterable[Module]
    ) -> None:
        """Without `sol`, every network must be in the table."""
        for network in networks:
            if sol is None and _known(network) is None:
                raise unknown_sinks(type(network).__name__)
            _check_parallelism(network)
        self._sol, self._dense_steps = sol or _sol.Sol(), dense_steps
        if dense_steps:
            if isinstance(model, Module):
                raise unseen_steps("a module alone does not show them")
            self._pipeline = weakref.ref(model)  # or a patched pipeline would never be freed
            self._scheduler()

    def __call__(
        self, network: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _scope.Says:
        _check_parallelism(network)
        sinks, known = _sol.bounds(self._sol.sinks), _known(network)
        if known is not None and self._sol.sinks is None:
            inputs = inspect.signature(type(network).forward).bind(network, *args, **kwargs)
            sinks = known.sinks(network, inputs.arguments)
        if self._dense_steps and self._is_warming_up():  # only now, so that an error comes at once
            return _scope.ONLY_DENSE
        says = _sol.says_of(float(self._sol.tau), *sinks)
        return says if known is None else says | known.says

    def _scheduler(self) -> Any:
        if (pipeline := self._pipeline()) is None:
            raise InvalidArgument(
                "the pipeline whose steps this transformer's patch follows is gone. Call "
                "b200_attn.unpatch on the transformer, and patch its new pipeline."
            )
        scheduler = getattr(pipeline, "scheduler", None)
        if not hasattr(scheduler, "step_index"):
            raise unseen_steps(f"the scheduler ({type(scheduler).__name__}) has no step_index")
        return scheduler

    def _is_warming_up(self) -> bool:
        """Also true outside a generation."""
        scheduler = self._scheduler()
        index = scheduler.step_index
        if index is None or index >= (end := len(scheduler.timesteps)):
            return True
        # Video-to-video skips the first timesteps, and may not tell the scheduler.
        first = getattr(scheduler, "begin_index", None)
        if first is None:
            first = max(end - (getattr(self._pipeline(), "num_timesteps", None) or end), 0)
        order = getattr(scheduler, "order", 1)  # timesteps in a step
        return _sol.is_dense((index - first) // order, -((first - end) // order), self._dense_steps)


def _known(network: Module) -> _sinks.Model | None:
    """By name, since a subclass may join other tokens. FSDP's only wraps."""
    name = type(network).__name__.removeprefix("FSDP")
    return _sinks.DIFFUSERS.get(name) if is_from_diffusers(network) else None


def _check_parallelism(network: Module) -> None:
    layout = getattr(getattr(network, "_parallel_config", None), "context_parallel_config", None)
    if layout is None:
        return
    if layout.ring_degree > 1:
        raise InvalidArgument(_sol.NO_RING)
    if (known := _known(network)) is None or not known.keeps_order:
        raise InvalidArgument(
            f"sparse cannot go with context parallelism in {type(network).__name__}: the ranks may "
            "gather its tokens in another order, which would move the blocks and the sinks"
        )
