"""Outlining the ops and modules that the user wants kept whole: each becomes a call of a graph of its own."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.errors import BridgeError
from bridge.graph.nodes import (
    GraphBuilder,
    ModuleCall,
    all_nodes,
    example,
    extract,
    outputs,
    placeholders,
    subgraph,
)
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.transforms import MODULE_OPERANDS
from bridge.ops.definition import bind

_PACKET = type(torch.ops.aten.add)


@dataclasses.dataclass(frozen=True)
class Whole:
    """The name and the constants under which a backend finds something that was kept whole."""

    name: str
    attributes: Mapping[str, Any]


def composite(whole: Whole, body: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """A node's target: run `body` on `inputs`."""
    return list(fx.Interpreter(torch.nn.Module(), graph=body).run(*inputs))


def require_keepable(entries: object) -> None:
    """Raise `BridgeError` unless `entries` is a valid value of the option `keep_whole`."""
    fix = 'list ATen ops, module classes, modules or names, as in [torch.ops.aten.gelu, nn.LayerNorm, "aten.softmax"]'
    if not isinstance(entries, list | tuple):
        raise BridgeError("keep_whole must be a list", fix=fix)
    for entry in entries:
        is_module = isinstance(entry, torch.nn.Module) or (
            isinstance(entry, type) and issubclass(entry, torch.nn.Module)
        )
        if is_custom(entry) or not (is_module or isinstance(entry, str | OpOverload | _PACKET)):
            raise BridgeError(f"{entry!r} cannot be kept whole", fix=fix)


def _names_op(entry: Any, op: Any) -> bool:
    if not isinstance(op, OpOverload) or is_custom(op):
        return False
    if isinstance(entry, str):
        return entry.removeprefix("torch.ops.").replace("::", ".") in (str(op), str(op.overloadpacket))
    return entry is op or entry is op.overloadpacket


def _names_module(entry: Any, call: ModuleCall) -> bool:
    if isinstance(entry, str):
        return f".{call.class_name}".endswith(f".{entry}")
    if isinstance(entry, type):
        return isinstance(call.module, entry) or call.class_name == f"{entry.__module__}.{entry.__qualname__}"
    return entry is call.module


def keeps_module(entries: Sequence[Any], module: torch.nn.Module) -> bool:
    """Whether one of the entries names this module."""
    call = ModuleCall("", f"{type(module).__module__}.{type(module).__qualname__}", module)
    return any(_names_module(entry, call) for entry in entries)


def unmatched(graph: fx.Graph, entries: Sequence[Any]) -> list[Any]:
    """The entries that name nothing in the graph."""
    nodes = list(all_nodes(graph)) if entries else []
    ops, calls = {node.target for node in nodes}, {call for node in nodes for call in node.meta.get("modules") or ()}
    return [
        entry
        for entry in entries
        if not any(_names_op(entry, op) for op in ops) and not any(_names_module(entry, call) for call in calls)
    ]


def _is_constant(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    return isinstance(value, bool | int | float | str | torch.dtype)


def _describe(owner: fx.Node | ModuleCall) -> Whole:
    if isinstance(owner, ModuleCall):
        name, given = (
            f"module.{owner.class_name.rpartition('.')[2]}",
            vars(owner.module) if owner.module is not None else {},
        )
    else:
        op: Any = owner.target
        name, given = str(op).removesuffix(".default"), bind(op, owner.args, owner.kwargs)
    return Whole(name, {key: value for key, value in given.items() if key[0] != "_" and _is_constant(value)})


@dataclasses.dataclass(eq=False)
class Outline(PatternRewriter):
    """The pass. Each op and each call of a module that `entries` name becomes a call of `composite`."""

    name = "outline"
    entries: Sequence[Any]
    groups: dict[fx.Node, tuple[Any, list[fx.Node]]] = dataclasses.field(default_factory=dict, init=False)
    """For each node to outline, the op or the module call that it belongs to, and all the nodes of that."""

    def matches(self, node: fx.Node) -> bool:
        return bool(self.entries) and node.op == "call_function" and self._owner(node) is not None

    def _owner(self, node: fx.Node) -> fx.Node | ModuleCall | None:
        if node.target is operator.getitem:
            return self._owner(node.all_input_nodes[0])
        for call in node.meta.get("modules") or ():
            if any(_names_module(entry, call) for entry in self.entries):
                return call
        return node if any(_names_op(entry, node.target) for entry in self.entries) else None

    def run(self, graph: fx.Graph) -> list[Any]:
        calls = (node for node in graph.nodes if node.op == "call_function")
        for owner, members in itertools.groupby(calls, self._owner):
            if owner is not None:
                group = list(members)
                self.groups.update(dict.fromkeys(group, (owner, group)))
        return super().run(graph)

    def replace(self, node: fx.Node) -> Any:
        owner, group = self.groups[node]
        if node is group[-1]:
            self._outline(owner, group)
        return self.values.get(node)

    def _outline(self, owner: fx.Node | ModuleCall, group: list[fx.Node]) -> None:
        inside = set(group)
        used = [x for node in group for x in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]
        inputs = [x for x in used if x not in inside and subgraph(x) is None]
        if isinstance(owner, ModuleCall):
            # What the module was called with comes before its weights.
            weights = set(placeholders(group[0].graph)) - {inputs[0]} if inputs else set()
            inputs = sorted(dict.fromkeys(inputs), key=weights.__contains__)
            if group[0].target is MODULE_OPERANDS and group[0].meta["modules"][-1] == owner:
                listed: Any = group[0].args[0]
                inputs = [*listed, *(x for x in inputs if x not in listed)]
            results = returned = [node for node in group if not inside.issuperset(node.users)]
            graph = extract([*filter(subgraph, used), *group], inputs, results)
        else:
            # An op has an operand for each tensor in its schema, even if it is given one twice, and all its results.
            body = GraphBuilder(owner.meta)
            remaining = iter(body.inputs(example(inputs)))
            returned = pytree.tree_leaves(body.unpack(body.copy(owner, lambda _: next(remaining))))
            graph = body.finish(list(filter(None, returned)))
        holder = self.add("get_attr", "whole", attribute=graph)
        arguments = (_describe(owner), holder, [self.read(x) for x in inputs])
        parts = iter(self.unpack(self.add("call_function", composite, arguments, val=example(outputs(graph)))))
        made = [None if value is None else next(parts) for value in returned]
        if isinstance(owner, ModuleCall):
            self.values.update(zip(results, made, strict=True))
        else:
            self.values[owner] = made if isinstance(example(owner), list | tuple) else made[0]
            self.values.update((node, made[node.args[1]]) for node in group[1:])  # type: ignore[index]
