"""What a training step needs besides `backward()`: optimizers that count as in eager, and its two caveats."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from bridge.adapters.torch_optim import COUNT_READER, STACKER, optimizer_modules_with
from bridge.capture.context import is_capturing
from bridge.capture.guards.monitor import Monitor
from bridge.capture.modes.numbers import Number
from bridge.errors import BridgeError, GradientWarning, warn
from bridge.graph.nodes import placeholders
from bridge.graph.regions import RegionCall, region_call
from bridge.graph.transforms import VJP
from bridge.support.patching import replacing_attribute


def refuse_scheduler(scheduler: torch.optim.lr_scheduler.LRScheduler, monitor: Monitor) -> None:
    """Raise if the program has stepped it. Python computes each rate from a count, so each step would be compiled."""
    if monitor.has_started(type(scheduler).step.__code__):
        raise BridgeError("the training step calls a scheduler's step()", fix="call that after the compiled step")


def warn_of_branches(graph: fx.Graph) -> None:
    """Warn of a parameter that only some branches use. Eager would at times leave its `.grad` as None."""
    for mark in graph.find_nodes(op="call_function", target=VJP):
        for source in mark.args[1]:
            calls = [region_call(user) for user in source.users if user < mark and user.target is not VJP]
            if calls and all(call and not call.op.has_carries and _may_skip(call, source) for call in calls):
                message = (
                    "a parameter is used only in some branches. When another runs, its gradient is zero and not "
                    "None, so an optimizer still applies momentum and weight decay to it"
                )
                warn(message, GradientWarning, mark.meta.get("line"))


def _may_skip(call: RegionCall, source: fx.Node) -> bool:
    return source in call.inputs and not all(placeholders(g)[call.inputs.index(source)].users for g in call.graphs)


def _as_number(count: Any) -> Any:
    return Number(count.double().reshape(())) if isinstance(count, Tensor) else count


@contextlib.contextmanager
def counting_in_double() -> Iterator[None]:
    """Let optimizers compute their corrections in Python's floats, as in eager. When compiling they take float32."""

    def either(theirs: Callable[[Any], Any], ours: Any, value: Any) -> Any:
        return (ours if is_capturing() else theirs)(value)

    with contextlib.ExitStack() as stack:
        for name, ours in {COUNT_READER: _as_number, STACKER: list}.items():
            for module in optimizer_modules_with(name):
                stack.enter_context(
                    replacing_attribute(module, name, functools.partial(either, vars(module)[name], ours))
                )
        yield
