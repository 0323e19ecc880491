"""A tensor's hook. One that only computes a new gradient is compiled, and any other is called back as it is."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.hooks import RemovableHandle

from bridge.adapters.torch import FakeTensor
from bridge.capture.context import context
from bridge.capture.control_flow.closure_conversion import capture_region_op
from bridge.capture.guards.bytecode import names_in
from bridge.capture.guards.holders import ARGUMENTS, is_constant, is_within
from bridge.capture.guards.snapshot import Identity
from bridge.capture.modes.recording import stand_in
from bridge.errors import BridgeError
from bridge.graph.nodes import all_nodes
from bridge.graph.transforms import HOOK

Hook = Callable[[Tensor], Tensor | None]
_called_back: list[Hook] = []


@torch.library.custom_op("bridge::call_hook", mutates_args=())
def _call_hook(gradient: Tensor, position: int) -> Tensor:
    given = gradient.clone()  # The hook may keep it.
    result = _called_back[position](given)
    return (given if result is None else result).clone()


_call_hook.register_fake(lambda gradient, position: torch.empty_like(gradient))


def _only_computes(hook: Hook) -> bool:
    """Whether its own code assigns nothing outside, prints nothing, and never returns a plain None."""
    code = getattr(hook, "__code__", None)
    if code is None:
        return False
    names = names_in(code)
    return not (names.writing_lines or names.returns_none or names.globals.keys() & {"print", "setattr"})


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        held = itertools.chain.from_iterable(map(gc.get_referents, value.__closure__ or ()))
        return [*held, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple):
        return list(value)
    kind = (
        "a tensor that the program computes"
        if isinstance(value, FakeTensor)
        else f"a {type(value).__name__} of this call"
    )
    cause = f"a hook that does more than return a gradient runs in Python, where it cannot use {kind}"
    raise BridgeError(cause, fix="have it write to an attribute or a global")


def _pin(value: Any, seen: set[int]) -> None:
    """Guard the very objects that a hook holds: an equal one that takes their place would not get its writes."""
    monitor = context.monitor
    if id(value) in seen or is_constant(value) or isinstance(value, types.ModuleType):
        return
    seen.add(id(value))
    if is_within(monitor.snapshot.paths.get(id(value), ARGUMENTS), ARGUMENTS):
        for part in _parts(value):
            _pin(part, seen)
    else:
        monitor.reads.pinned.add(Identity(value))


class _Handle(RemovableHandle):
    def remove(self) -> None:
        raise BridgeError("a hook that a compiled program registers cannot be removed", fix="leave it out by an `if`")


def register_hook(tensor: Tensor, hook: Hook) -> RemovableHandle:
    """`Tensor.register_hook`."""
    if is_called_back := not _only_computes(hook) or context.notes.calls_hooks_back:
        _pin(hook, set())
        _called_back.append(hook)
    position = len(_called_back) - 1

    def region(gradient: Tensor) -> tuple[Tensor]:
        result = _call_hook(gradient, position) if is_called_back else hook(gradient.clone())
        if result is None or (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
            raise BridgeError("a hook returns no tensor of the gradient's shape and dtype")
        return (result.clone(),)

    context.notes.is_in_hook = not is_called_back
    capture_region_op(HOOK, [stand_in(tensor)], [region], (torch.zeros(tensor.shape, dtype=tensor.dtype),))
    context.notes.is_in_hook = False
    return _Handle(collections.OrderedDict())


def verify_hooks(graph: fx.Graph) -> None:
    """Raise for a hook that would miss a part of its tensor's gradient, or whose change of another would be lost."""
    for node in (node for node in all_nodes(graph) if node.target is HOOK.target):
        call, where = HOOK.parse(node.args), node.meta.get("line")
        if call.operands[0].op != "call_function":
            cause = "a hook is registered on a tensor from outside the program, the branch or the loop"
            raise BridgeError(cause, fix="register it out there, or on a .clone()").at(where)
        if len(call.carries) > 1:
            raise BridgeError("a hook changes a tensor in place and returns a gradient", fix="use two hooks").at(where)
