"""Recording the calls that a long circuit repeats, without the cost of PyTorch's tracer for each.

A call of a custom op, or arithmetic on 0-d tensors, is traced by PyTorch once for each signature. If that gave one node
with a new tensor, later calls get a copy of the node. Picking an element or a row by fixed indices needs no example.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodWrapperType
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from bridge.adapters.torch import FakeTensor, OpOverload, is_custom, schema, storage_key
from bridge.adapters.torch_tracer import add_call, plain_tracer, traced_node, without_function_modes

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)


class _UnusualError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Example:
    node: fx.Node
    inputs: Sequence[fx.Node]
    fake: Any


class _Call:
    """Calls with equal keys differ only in their `tensors`."""

    def __init__(self, tracer: Any, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tracer, self._takes_any_rank = tracer, is_custom(func)
        self.tensors: list[torch.Tensor] = []
        self.nodes: list[fx.Node] = []
        self.number = args[0] if func is torch.scalar_tensor and args and type(args[0]) is float else None
        if self.number is not None and kwargs.get("dtype") is torch.float64 and math.isfinite(self.number):
            args = (0.0, *args[1:])
        else:
            self.number = None
        self.key = func, torch.get_default_dtype(), self._facts(args), *kwargs, self._facts(tuple(kwargs.values()))
        if not self.nodes and self.number is None:
            raise _UnusualError

    def _facts(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, repr(value)
        if kind is list or kind is tuple:
            return kind, *map(self._facts, value)
        node = traced_node(self._tracer, value)
        if node is None or node in self.nodes or not (self._takes_any_rank or value.ndim == 0):
            raise _UnusualError
        self.tensors.append(value)
        self.nodes.append(node)
        return value.shape, value.stride(), value.dtype


def _selections(shape: Sequence[int], index: Any) -> list[tuple[int, int]]:
    """The dimensions and positions to select in turn, for an index of ints, `:` and `...` that leaves at most a row."""
    items = list(index) if type(index) is tuple else [index]
    if not all(type(item) is int or item is ... or (type(item) is slice and _is_whole(item)) for item in items):
        return []
    if items.count(...) == 1 and len(items) <= len(shape) + 1:
        place = items.index(...)
        items[place : place + 1] = [slice(None)] * (len(shape) + 1 - len(items))
    chosen = [(dim, item) for dim, item in enumerate(items) if type(item) is int]
    if ... in items or len(items) > len(shape) or len(chosen) < len(shape) - 1:
        return []
    is_inside = all(-shape[dim] <= item < shape[dim] for dim, item in chosen)
    return [(dim - done, item) for done, (dim, item) in enumerate(chosen)] if is_inside else []


def _is_whole(item: slice) -> bool:
    return item.start is None and item.stop is None and item.step is None


def _picked(tracer: Any, tensor: Any, index: Any) -> torch.Tensor | None:
    picked, node = None, traced_node(tracer, tensor)
    for selection in _selections(tensor.shape, index) if node else ():
        pick = functools.partial(tensor.select, *selection)
        picked = tensor = add_call(tracer, torch.ops.aten.select.int, (node, *selection), {}, tensor.fake_mode, pick)
        node = traced_node(tracer, tensor)
    return picked


def _repeated(tracer: Any, example: _Example, call: _Call) -> torch.Tensor:
    node, fake, inputs = example.node, example.fake, dict(zip(example.inputs, call.nodes, strict=True))
    args = fx.map_arg(node.args, inputs.__getitem__) if call.number is None else (call.number,)
    kwargs = fx.map_arg(node.kwargs, inputs.__getitem__) if node.kwargs else {}
    empty = functools.partial(torch.empty_strided, fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
    return add_call(tracer, node.target, args, kwargs, fake.fake_mode, empty)


def _example(tracer: Any, call: _Call, last: fx.Node | None, result: Any) -> _Example | None:
    node = traced_node(tracer, result)
    if node is None or node.prev is not last or not isinstance(node.target, OpOverload):
        return None
    is_new = storage_key(result) not in map(storage_key, call.tensors) and result.is_cpu and not result.storage_offset()
    is_alone = node is _last_node(tracer) and set(node.all_input_nodes) <= set(call.nodes)
    is_usual = is_new and is_alone and not schema(node.target).is_mutable and isinstance(node.meta["val"], FakeTensor)
    return _Example(node, call.nodes, node.meta["val"]) if is_usual else None


def _last_node(tracer: Any) -> fx.Node | None:
    return next(iter(reversed(tracer.graph.nodes)), None)


class NodeCache(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._examples: dict[Hashable, _Example | None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or isinstance(func, MethodWrapperType):
            return func(*args, **kwargs)
        if (tracer := plain_tracer()) is None:
            return func(*args, **kwargs)
        with without_function_modes():
            if func is torch.Tensor.__getitem__ and (picked := _picked(tracer, *args)) is not None:
                return picked
            try:
                call: _Call | None = _Call(tracer, func, args, kwargs)
            except _UnusualError:
                call = None
            if call and (example := self._examples.get(call.key)):
                return _repeated(tracer, example, call)
        last, result = _last_node(tracer), func(*args, **kwargs)
        if call and call.key not in self._examples:
            with without_function_modes():
                self._examples[call.key] = _example(tracer, call, last, result)
        return result
