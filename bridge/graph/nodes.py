"""The FX graphs that this compiler works on, and building one from another.

They need no module: a `get_attr` node holds its tensor or its graph in `meta["attribute"]`. A node's fake value is
`meta["val"]`, the user's line is `meta["line"]`, the calls of modules around it are `meta["modules"]`, and the
output is a flat list. A tensor with `meta["is_table"]` becomes an `hlo.table`.

A dialect may add three keys, which the passes keep. `meta["attributes"]` on a region op names attributes for its MLIR
op. `meta["caveat"]` is a warning for whoever asks for a gradient through the node. `meta["opaque_gradient"]` on an op
that makes an opaque value replaces its type's `OpaqueGradient`, for that value and all that descend from it.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import autograd_forwards, pytree
from bridge.adapters.torch_tracer import create_node
from bridge.errors import SourceLine, innermost_user_line
from bridge.ir.dtypes import describe

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_AUTOGRAD_FUNCTION = re.compile(r", in (\w+)\.apply\n")
_INHERITED_META = ("line", "no_grad", "modules", "autograd_function", "checkpoint")
_KEPT_META = (
    "val",
    "attribute",
    "is_unseen_write",
    "is_table",
    "attributes",
    "caveat",
    "opaque_gradient",
    *_INHERITED_META,
)


@dataclasses.dataclass(frozen=True)
class ModuleCall:
    """One call of a module. The module itself is known only if this compiler did the export."""

    key: str
    class_name: str
    module: torch.nn.Module | None = dataclasses.field(compare=False)
    path: str = dataclasses.field(default="", compare=False)
    """Its name within the program, as in the names of its weights."""


Child = tuple[torch.nn.Module, str]
"""A module that was traced, and its `ModuleCall.path`."""


def example(value: Any) -> Any:
    """`value` with each node replaced by its fake value."""
    return fx.map_arg(value, lambda node: node.meta.get("attribute", node.meta.get("val")))


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    """The nodes of a graph's inputs, in order."""
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: fx.Graph) -> list[Any]:
    """What a graph returns: nodes, and perhaps constants."""
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def subgraph(node: Any) -> fx.Graph | None:
    """The region that a `get_attr` node holds; None for any other node or value."""
    held = node.meta.get("attribute") if isinstance(node, fx.Node) else None
    return held if isinstance(held, fx.Graph) else None


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes of a graph and of the graphs inside it."""
    for node in graph.nodes:
        yield node
        if (inner := subgraph(node)) is not None:
            yield from all_nodes(inner)


def interpret(nodes: Iterable[fx.Node], values: dict[fx.Node, Any], visit: Callable[[fx.Node], Any]) -> None:
    """Set `values[node] = visit(node)` for each node in turn. An item of a value that is a list needs no visit.

    This is the loop behind all that run a graph, be it on arrays, on MLIR values or on the nodes of a new graph.
    """
    for node in nodes:
        parts = values.get(node.args[0]) if node.target is operator.getitem else None  # type: ignore[arg-type]
        values[node] = parts[node.args[1]] if isinstance(parts, list) else visit(node)  # type: ignore[index]


def run_graph(graph: fx.Graph, values: dict[fx.Node, Any], visit: Callable[[fx.Node], Any]) -> list[Any]:
    """`interpret` the nodes of `graph` that `values` lacks, and return the values of its outputs."""
    interpret((node for node in graph.nodes if node not in values and node.op != "output"), values, visit)
    return list(fx.map_arg(outputs(graph), values.__getitem__))


def bound_inputs(graph: fx.Graph, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
    """Each of a graph's placeholders, with its value among `inputs`."""
    return dict(zip(placeholders(graph), inputs, strict=True))


def extract(nodes: Iterable[fx.Node], inputs: Sequence[Any], results: Sequence[Any]) -> fx.Graph:
    """A new graph that takes `inputs`, runs copies of those `nodes` that are not among them, and returns `results`."""
    builder = GraphBuilder()
    values: dict[Any, Any] = dict(zip(inputs, builder.inputs(example(list(inputs))), strict=True))
    interpret((node for node in nodes if node not in values), values, lambda x: builder.copy(x, values.__getitem__))
    return builder.finish(fx.map_arg(list(results), values.__getitem__))


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A copy of a graph and of its regions, which may be edited in place."""
    copy = extract((node for node in graph.nodes if node.op != "output"), [], outputs(graph))
    for node in copy.nodes:
        if (inner := subgraph(node)) is not None:
            node.meta["attribute"] = copy_graph(inner)
    return copy


class GraphBuilder:
    """Appends nodes to a new graph, `graph`. A node with no source line of its own gets that of `origin`, a `meta`."""

    def __init__(self, origin: Mapping[str, Any] | None = None) -> None:
        self.graph = fx.Graph()
        self.origin: Mapping[str, Any] = origin or {}

    def add(self, kind: str, target: Any, args: Any = (), kwargs: Any = None, **meta: Any) -> fx.Node:
        """Append a node of this `kind`, such as `"call_function"`. Give its fake value as `val=`."""
        node = create_node(self.graph, kind, target, tuple(args), dict(kwargs or {}))
        node.meta.update(meta)
        for key in _INHERITED_META:
            if node.meta.get(key) is None:
                node.meta[key] = self.origin.get(key)
        return node

    def inputs(self, fakes: Sequence[Any]) -> list[fx.Node]:
        """Append a placeholder for each fake value."""
        return [self.add("placeholder", f"input_{position}", val=fake) for position, fake in enumerate(fakes)]

    def unpack(self, node: fx.Node) -> Any:
        """A node for each of a node's results, nested as they are."""
        value = node.meta["val"]
        if not isinstance(value, list | tuple):
            return None if value is None else node
        parts = [self.add("call_function", operator.getitem, (node, k), val=part) for k, part in enumerate(value)]
        return [self.unpack(part) for part in parts]

    def copy(self, node: fx.Node, read: Callable[[fx.Node], Any], **meta: Any) -> fx.Node:
        """Append a copy of another graph's node, with `read(x)` for each node `x` in its arguments."""
        kept = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        return self.add(node.op, node.target, fx.map_arg(node.args, read), fx.map_arg(node.kwargs, read), **kept | meta)

    def inline(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        """Append a graph's nodes, and return its outputs."""
        values = bound_inputs(graph, inputs)
        return run_graph(graph, values, lambda node: self.copy(node, values.__getitem__))

    def finish(self, results: Sequence[Any]) -> fx.Graph:
        """Make `results` the outputs, and return the graph."""
        self.graph.output(list(results))
        return self.graph


class Rewriter(GraphBuilder):
    """Builds a graph from another, node by node: override `rewrite`, and call `finish(run(graph))`.

    `values` has what each node became. For a node with several results that may be a plain list.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[fx.Node, Any] = {}

    def read(self, node: fx.Node) -> Any:
        """What a node of the old graph has become."""
        return self.values[node]

    def rewrite(self, node: fx.Node) -> Any:
        """Append what stands for `node`, and return its value. This one appends a copy."""
        return self.copy(node, self.read)

    def run(self, graph: fx.Graph) -> list[Any]:
        """Rewrite every node, and return the outputs."""

        def visit(node: fx.Node) -> Any:
            self.origin = node.meta
            return self.rewrite(node)

        interpret((node for node in graph.nodes if node.op != "output"), self.values, visit)
        return pytree.tree_leaves(fx.map_arg(graph.output_node().args[0], self.read))


def print_graph(graph: fx.Graph, indent: str = "") -> str:
    """A graph as text: each node with its type and its source line, and each region indented below its node."""
    text = ""
    for node in graph.nodes:
        types = [describe(x.shape, x.dtype) for x in pytree.tree_leaves(example(node)) if isinstance(x, torch.Tensor)]
        line = node.meta.get("line")
        remark = " ".join([*types, *([f"at {line.file}:{line.line}"] if line else [])])
        text += f"{indent}{node.format_node()}{remark and '  # '}{remark}\n"
        text += print_graph(inner, indent + "    ") if (inner := subgraph(node)) else ""
    return text


def stack_trace(line: SourceLine, function: str = "forward") -> str:
    """The `meta["stack_trace"]` from which `line_of` reads this line."""
    return f'  File "{line.file}", line {line.line}, in {function}\n    \n'


def line_of(node: fx.Node) -> SourceLine | None:
    """The user's line for a node of one of PyTorch's graphs."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return innermost_user_line(SourceLine(file, int(line)) for file, line in frames)


class _Adopter(Rewriter):
    """Moves what PyTorch keeps in a module and in stack traces into each node's `meta`."""

    def __init__(self, module: fx.GraphModule, children: Mapping[str, Child]) -> None:
        super().__init__()
        self.module = module
        self.children = children
        self.line: SourceLine | None = None

    @functools.cached_property
    def _forward_lines(self) -> dict[tuple[str, str], str]:
        forwards = autograd_forwards().items()
        return {(code.co_filename, str(line)): name for code, name in forwards for *_, line in code.co_lines()}

    def _autograd_function(self, stack: str) -> str | None:
        """The name of the `autograd.Function` that a node ran in. In a region only its source lines tell."""
        if marked := _AUTOGRAD_FUNCTION.search(stack):
            return marked[1]
        return next(filter(None, map(self._forward_lines.get, _FRAME.findall(stack))), None) if stack else None

    def rewrite(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(self.module)
            held = from_module(held, self.children) if isinstance(held, fx.GraphModule) else held
            return self.copy(node, self.read, attribute=held)
        # Arithmetic on sizes has no line; it belongs with the node before.
        self.line = line_of(node) or self.line
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            arguments: Any = fx.map_arg(node.args, self.read)
            enabled, body, *inputs = arguments
            self.origin = {"line": self.line, "no_grad": not enabled}
            results = self.inline(body.meta["attribute"], inputs)
            self.graph.erase_node(body)
            return results
        stack = node.meta.get("nn_module_stack") or {}
        calls = tuple(
            ModuleCall(key, str(kind), *self.children.get(path, (None, path * (not path.startswith("_")))))
            for key, (path, kind) in stack.items()
        )
        function = self._autograd_function(node.meta.get("stack_trace") or "")
        return self.copy(node, self.read, line=self.line, modules=calls or None, autograd_function=function)


def from_module(module: fx.GraphModule, children: Mapping[str, Child] | None = None) -> fx.Graph:
    """One of PyTorch's graphs in this form. `children` has the modules that were traced, by their paths."""
    adopter = _Adopter(module, children or {})
    return adopter.finish(adopter.run(module.graph))
