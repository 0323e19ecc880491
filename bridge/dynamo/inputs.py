"""Dynamo's inputs, which are tensors and numbers, as the arguments of a compiled function."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import Dim

from bridge.adapters.torch import pytree
from bridge.dynamo.nodes import fake_of


def with_attributes_as_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Dynamo keeps some tensors, such as an optimizer's state, in the module. Here they follow its inputs instead."""
    held = {node: operator.attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")}
    held = {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}
    if not held:
        return module, []
    graph, tensors = fx.Graph(), {id(tensor): tensor for tensor in held.values()}
    values = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    inputs = {key: graph.placeholder(f"attribute_{position}") for position, key in enumerate(tensors)}
    for node, tensor in held.items():
        values[node] = inputs[id(tensor)]
        values[node].meta["example_value"] = tensor if fake_of(node) is None else fake_of(node)
    graph.output(graph.graph_copy(module.graph, values))
    return fx.GraphModule(module, graph), list(tensors.values())


class _Passed(enum.Enum):
    AS_IT_IS = enum.auto()
    AS_SIZE = enum.auto()
    """An int that decides a shape: the first size of an empty tensor, so that one capture serves every value."""
    AS_TENSOR = enum.auto()
    """Any other int: data, so that one XLA compile serves every value."""
    AS_FLOAT = enum.auto()
    """A Python float that Dynamo has wrapped in a tensor, unwrapped again."""


class _Wrapped(float):
    def item(self) -> float:
        return float(self)


def _symbols(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def _is_wrapped_float(node: fx.Node) -> bool:
    is_marked = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_marked and fake_of(node).dtype is torch.float64 and all(user.target == "item" for user in node.users)


class Inputs:
    """If `general`, sizes and numbers that Dynamo found to change stay open. Otherwise each value is captured."""

    def __init__(self, graph: fx.Graph, *, general: bool) -> None:
        nodes = list(graph.find_nodes(op="placeholder"))
        fakes = [x for node in graph.nodes for x in pytree.tree_leaves(fake_of(node)) if isinstance(x, torch.Tensor)]
        in_shapes = {symbol for fake in fakes for size in fake.shape for symbol in _symbols(size)}
        used = [node for node in nodes if any(user.op != "output" for user in node.users)]
        dims = {
            size.node.expr: (node, dim)
            for node in used
            for dim, size in enumerate(getattr(fake_of(node), "shape", ()))
            if _symbols(size)
        }
        self._sizes: dict[fx.Node, tuple[fx.Node, int]] = {}
        self._passed: dict[fx.Node, _Passed] = {}
        for node in used:
            fake = fake_of(node)
            if _symbols(fake) and fake.node.expr in dims:
                self._sizes[node] = dims[fake.node.expr]
            elif general and _symbols(fake):
                self._passed[node] = _Passed.AS_SIZE if _symbols(fake) & in_shapes else _Passed.AS_TENSOR
            else:
                self._passed[node] = _Passed.AS_FLOAT if not general and _is_wrapped_float(node) else _Passed.AS_IT_IS
        self.nodes = list(self._passed)
        self._positions = [nodes.index(node) for node in self._passed]
        specs = [self._dynamic_dims(node) for node in self._passed]
        self.dynamic_shapes = specs if general and any(specs) else None
        self.is_open = bool(self.dynamic_shapes) or any(
            how is _Passed.AS_TENSOR or _is_wrapped_float(node) for node, how in self._passed.items()
        )

    def _dynamic_dims(self, node: fx.Node) -> dict[int, Any] | None:
        if self._passed[node] is _Passed.AS_SIZE:
            return {0: Dim.AUTO}
        return {dim: Dim.AUTO for dim, size in enumerate(getattr(fake_of(node), "shape", ())) if _symbols(size)} or None

    def takes(self, inputs: Sequence[Any]) -> bool:
        pairs = zip(self._positions, self._passed.values(), strict=True)
        return all(inputs[position] >= 0 for position, how in pairs if how is _Passed.AS_SIZE)

    def pack(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = []
        for position, how in zip(self._positions, self._passed.values(), strict=True):
            value = inputs[position]
            if how is _Passed.AS_SIZE:
                value = torch.empty((value, 0), device="cpu")
            elif how is _Passed.AS_TENSOR:
                value = torch.tensor(value, device="cpu")
            arguments.append(value.item() if how is _Passed.AS_FLOAT else value)
        return arguments

    def unpack(self, arguments: Sequence[Any]) -> dict[fx.Node, Any]:
        """Inside the capture: the value of each placeholder that is used."""
        values: dict[fx.Node, Any] = {}
        for (node, how), value in zip(self._passed.items(), arguments, strict=True):
            if how is _Passed.AS_SIZE:
                value = value.shape[0]
            elif how is _Passed.AS_TENSOR:
                value = value.item()
            values[node] = _Wrapped(value) if how is _Passed.AS_FLOAT else value
        return values | {node: values[tensor].shape[dim] for node, (tensor, dim) in self._sizes.items()}
