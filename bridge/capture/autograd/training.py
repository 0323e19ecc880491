"""A training step inside a program: `backward()`, which writes `.grad`, and the optimizer that reads it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bridge.adapters.torch import pytree
from bridge.adapters.torch_optim import COUNT_READER, STACKER, optimizer_modules_with
from bridge.capture.context import Asks, context, is_capturing
from bridge.capture.guards.monitor import AutogradQuestion, Monitor
from bridge.capture.modes.derivatives import autograd_grad
from bridge.capture.modes.numbers import Number
from bridge.errors import BridgeError, GradientWarning, warn
from bridge.graph.nodes import placeholders
from bridge.graph.regions import RegionCall, region_call
from bridge.graph.transforms import VJP
from bridge.support.patching import replacing_attribute

_ELSEWHERE = "use torch.autograd.grad or torch.func.grad, or call backward() on the program's result"


def _leaves_of(results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that autograd would accumulate gradients into."""
    leaves = [y for y in results if y.is_leaf]
    pending, seen = [y.grad_fn for y in results], {None}
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            leaves += [function.variable] if hasattr(function, "variable") else []
            pending += (source for source, _ in function.next_functions)  # type: ignore[union-attr]
    return leaves


def backward(
    tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    """`torch.autograd.backward`. A parameter with no part in the result keeps its `.grad`, as in eager."""
    notes, results = context.notes, pytree.tree_leaves(tensors)
    if context.monitor is None or context.depth:
        raise BridgeError("backward() cannot be captured inside a branch or a loop", fix=_ELSEWHERE)
    if not notes.marks_transforms or context.monitor.reads.asks_autograd < Asks.HISTORY:
        raise AutogradQuestion(Asks.HISTORY, needs_marks=True)
    if not all(y.requires_grad for y in results):
        raise BridgeError("backward() is called on a tensor that requires no gradient", fix="leave gradients on")
    notes.has_backward = True
    context.monitor.follow({"grad"})
    weights: Any = context.fakes
    leaves = {id(leaf): leaf for leaf in _leaves_of(results)}
    if inputs is not None:
        wanted = [weights.fakes.get(id(x), x) for x in pytree.tree_leaves(inputs)]
        leaves = {id(x): x for x in wanted if id(x) in leaves or not x.is_leaf}
    owners = weights.owners(leaves.values())
    if not all(owner is not None and owner.is_leaf for owner in owners):
        raise BridgeError("backward() reaches a tensor that is no parameter, such as an argument", fix=_ELSEWHERE)
    if not leaves:
        return
    gradients = autograd_grad(results, list(leaves.values()), grad_tensors, create_graph=create_graph)
    with torch.set_grad_enabled(create_graph):
        for owner, gradient in zip(owners, gradients, strict=True):
            if owner.grad is None or create_graph:
                owner.grad = gradient if owner.grad is None else owner.grad + gradient
            else:
                weights.get(id(owner.grad), owner.grad).add_(gradient)


def tensor_backward(tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    """`Tensor.backward`."""
    backward(tensor, gradient, **options)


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

    def either(theirs: Callable[[Any], Any], ours: Callable[[Any], Any], value: Any) -> Any:
        return (ours if is_capturing() else theirs)(value)

    with contextlib.ExitStack() as stack:
        for name, ours in {COUNT_READER: _as_number, STACKER: list}.items():
            for module in optimizer_modules_with(name):
                stack.enter_context(
                    replacing_attribute(module, name, functools.partial(either, vars(module)[name], ours))
                )
        yield
