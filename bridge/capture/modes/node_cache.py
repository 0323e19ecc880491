"""Recording the calls that a program repeats, without the cost of PyTorch's tracer for each.

A call of an op, or of one of PyTorch's own functions, is traced once for each signature. If that gave one node with a
new tensor or a view, later calls get a copy of the node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from bridge.adapters.torch import FakeTensor, OpOverload, as_overload, schema, storage_key
from bridge.adapters.torch_tracer import (
    FakeMaker,
    add_call,
    last_node,
    meta_view,
    plain_tracer,
    traced_node,
    track,
    without_dispatch_modes,
    without_function_modes,
)

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)


class _UnusualError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Example:
    node: fx.Node
    inputs: Sequence[fx.Node]
    fake: Any
    make: FakeMaker
    viewed: int | None
    """The position of the tensor that the result is a view of."""


class _Call:
    """Calls with equal keys differ only in their `tensors`."""

    def __init__(self, tracer: Any, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tracer = tracer
        self.tensors: list[torch.Tensor] = []
        self.nodes: list[fx.Node] = []
        self.key = func, torch.get_default_dtype(), self._facts(args), *kwargs, self._facts(tuple(kwargs.values()))
        if not self.nodes:
            raise _UnusualError

    def _facts(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, repr(value)
        if kind is list or kind is tuple:
            return kind, *map(self._facts, value)
        node = traced_node(self._tracer, value)
        if node is None or node in self.nodes:
            raise _UnusualError
        self.tensors.append(value)
        self.nodes.append(node)
        return value.shape, value.stride(), value.dtype, value.storage_offset(), value.untyped_storage().nbytes()


def _is_pytorchs(func: Any) -> bool:
    """Whether it runs none of the user's Python, which would have to run each time."""
    if isinstance(func, FunctionType):
        return func.__module__ in ("torch._tensor", "torch.functional", "torch.nn.functional")
    return (
        isinstance(func, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType)
        or as_overload(func) is not None
    )


def _repeated(tracer: Any, example: _Example, call: _Call) -> torch.Tensor:
    node, fake, inputs = example.node, example.fake, dict(zip(example.inputs, call.nodes, strict=True))
    args, kwargs = fx.map_arg((node.args, node.kwargs), inputs.__getitem__)
    with without_dispatch_modes():
        if example.viewed is None:
            meta = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
        else:
            meta = meta_view(fake, call.tensors[example.viewed])
        # The graph keeps its own, since the program may change the result's shape in place.
        result, kept = example.make(meta), example.make(meta)
    track(tracer, result, add_call(tracer, node.target, args, kwargs, kept))
    return result


def _example(tracer: Any, call: _Call, last: fx.Node | None, result: Any) -> _Example | None:
    node = traced_node(tracer, result)
    if node is None or node.prev is not last or not isinstance(node.target, OpOverload):
        return None
    viewed = [k for k, tensor in enumerate(call.tensors) if storage_key(tensor) == storage_key(result)]
    if viewed[1:] or (result is call.tensors[viewed[0]] if viewed else result.storage_offset()):
        return None
    is_alone = node is last_node(tracer.graph) and set(node.all_input_nodes) <= set(call.nodes)
    if not is_alone or schema(node.target).is_mutable or not isinstance(node.meta["val"], FakeTensor):
        return None
    return _Example(node, call.nodes, node.meta["val"], FakeMaker(result.fake_mode), next(iter(viewed), None))


class NodeCache(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._examples: dict[Hashable, _Example | None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not _is_pytorchs(func):
            return func(*args, **kwargs)
        if (tracer := plain_tracer()) is None:
            return func(*args, **kwargs)
        with without_function_modes():
            try:
                call: _Call | None = _Call(tracer, func, args, kwargs)
            except _UnusualError:
                call = None
            if call and (example := self._examples.get(call.key)):
                return _repeated(tracer, example, call)
        last, result = last_node(tracer.graph), func(*args, **kwargs)
        if call and call.key not in self._examples:
            with without_function_modes():
                self._examples[call.key] = _example(tracer, call, last, result)
        return result
