"""This compiler's graphs as `GraphModule`s, for people to read and for their transforms to change."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import pytree
from bridge.backends.interface import Transform
from bridge.errors import BridgeError, raising_line, summary
from bridge.graph.nodes import Rewriter, copy_graph, example, outputs, placeholders, subgraph
from bridge.graph.tracing import call_traced
from bridge.ir.dtypes import describe


def as_module(graph: fx.Graph) -> fx.GraphModule:
    """A copy of `graph` as a `GraphModule`, in which each region is a module of its own."""
    root, copy = torch.nn.Module(), copy_graph(graph)
    for node in copy.nodes:
        if line := node.meta.get("line"):
            code = str(line).partition(f":{line.line}: ")[2]
            node.meta["stack_trace"] = f'  File "{line.file}", line {line.line}, in forward\n    {code}\n'
        if node.op in ("placeholder", "get_attr"):
            node.target = node.name
        if node.op == "get_attr":
            inner = subgraph(node)
            setattr(root, node.name, node.meta["attribute"] if inner is None else as_module(inner))
    return fx.GraphModule(root, copy)


def _call(node: fx.Node) -> tuple[Any, ...]:
    return node.target, node.args, node.kwargs


def _types(value: Any) -> list[str]:
    return [describe(x.shape, x.dtype) if isinstance(x, torch.Tensor) else "number" for x in pytree.tree_leaves(value)]


class _Reader(Rewriter):
    """Reads a module back. What a transform added or changed is traced, so it may be any torch function."""

    def __init__(self, module: fx.GraphModule, before: Mapping[fx.Node, tuple[Any, ...]]) -> None:
        super().__init__()
        self.module, self.before = module, before

    def rewrite(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(self.module)
            return self.copy(node, self.read, attribute=node.meta["attribute"] if subgraph(node) else held)
        if node.op == "placeholder" or any(map(subgraph, node.all_input_nodes)) or self._is_unchanged(node):
            return self.copy(node, self.read)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        function: Any = node.target
        if node.op != "call_function":
            function = (
                getattr(torch.Tensor, function) if node.op == "call_method" else self.module.get_submodule(function)
            )
        return call_traced(self, function, *args, **kwargs)

    def _is_unchanged(self, node: fx.Node) -> bool:
        sources = node.all_input_nodes
        now = example([self.read(source) for source in sources])
        return self.before.get(node) == _call(node) and _types(example(sources)) == _types(now)


def transformed(graph: fx.Graph, transform: Transform) -> fx.Graph:
    """The graph after a user's transform, which sees each region first and by itself."""
    graph = copy_graph(graph)
    for node in graph.nodes:
        if (inner := subgraph(node)) is not None:
            node.meta["attribute"] = transformed(inner, transform)
    name, module = getattr(transform, "__name__", repr(transform)), as_module(graph)
    before = {node: _call(node) for node in module.graph.nodes}
    try:
        returned = transform(module)
        module = module if returned is None else getattr(returned, "graph_module", returned)
        reader = _Reader(module, before)
        result = reader.finish(reader.run(module.graph))
    except BridgeError:
        raise
    except Exception as error:
        fix = "change the GraphModule in place or return a new one, made of torch functions"
        raise BridgeError(
            f"the transform {name} failed: {summary(error)}", fix=fix, where=raising_line(error)
        ) from error
    for role, nodes in (("inputs", placeholders), ("results", outputs)):
        old, new = (", ".join(_types(example(nodes(each)))) for each in (graph, result))
        if old != new:
            cause = f"the transform {name} changed the graph's {role} from {old} to {new}"
            raise BridgeError(cause, fix="keep their number, shapes and dtypes")
    return result
