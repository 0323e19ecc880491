"""Building graphs whose regions use outer values freely, and removing what nothing needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import cachetools
import torch
from torch import fx

from bridge.autodiff.randomness import needed_for_draws
from bridge.autodiff.rules import is_creating_graph
from bridge.errors import BridgeError
from bridge.graph.nodes import GraphBuilder, example, extract, outputs, placeholders
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.regions import RegionCall, RegionOp, region_ops
from bridge.graph.tracing import Traced, signature_key, trace

higher_order = torch.ops.higher_order
_cache: cachetools.LRUCache[Hashable, Traced] = cachetools.LRUCache(4096)


def _functional(function: Callable[..., Any], fakes: Sequence[Any]) -> Traced:
    """Trace `function` and remove its mutation: gradient formulas work in place on tensors of their own."""
    found = trace(function, fakes, {})
    graph, changed = functionalize(found.graph)
    if changed:
        raise BridgeError("a gradient formula changes its input in place", fix="change a .clone() of it")
    for node in graph.nodes if is_creating_graph() else ():
        if node.target is torch.ops.aten.detach.default:  # Autograd detaches what it saves, but keeps its history.
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return Traced(graph, found.structure)


def traced(function: Callable[..., Any], *args: Any) -> Traced:
    """`trace`, cached. `function` must depend on nothing but its arguments, which may hold nodes."""
    fakes = example(args)
    signature = signature_key(fakes, {})
    key = (getattr(function, "__code__", function), signature, is_creating_graph())
    if signature is None:
        return _functional(function, fakes)
    if key not in _cache:
        _cache[key] = _functional(function, fakes)
    return _cache[key]


def live_nodes(graph: fx.Graph, results: Iterable[Any]) -> list[fx.Node]:
    """The nodes that `results` need, in order."""
    live = {value for value in results if isinstance(value, fx.Node)}
    is_needed = needed_for_draws()
    for node in reversed(graph.nodes):
        if is_needed(node, node in live):
            live.update((node, *node.all_input_nodes))
    return [node for node in graph.nodes if node in live]


def pruned(graph: fx.Graph, results: Sequence[Any], inputs: Sequence[fx.Node | None]) -> fx.Graph:
    """A graph that computes `results` from `inputs` and does nothing else."""
    return extract(live_nodes(graph, results), inputs, results)


def used_inputs(graph: fx.Graph, positions: Iterable[int] | None = None) -> set[int]:
    """The inputs that the outputs at `positions`, or all outputs, depend on."""
    results = outputs(graph)
    live = set(live_nodes(graph, results if positions is None else [results[position] for position in positions]))
    return {position for position, node in enumerate(placeholders(graph)) if node in live}


class Scope(GraphBuilder):
    """A `GraphBuilder` that can also build regions. They may use any node of an enclosing scope, as closures do."""

    def __init__(self, origin: Mapping[str, Any] | None = None) -> None:
        super().__init__(origin)
        self._captured: dict[fx.Node, fx.Node] = {}

    def local(self, node: fx.Node) -> fx.Node:
        """`node` if it belongs to this scope; otherwise the input that stands for it."""
        if node.graph is self.graph:
            return node
        if node not in self._captured:
            with self.graph.inserting_before(None):
                (self._captured[node],) = self.inputs([example(node)])
        return self._captured[node]

    def add(self, kind: str, target: Any, args: Any = (), kwargs: Any = None, **meta: Any) -> fx.Node:
        args, kwargs = fx.map_arg((tuple(args), dict(kwargs or {})), self.local)
        return super().add(kind, target, args, kwargs, **meta)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Append the torch ops of `function(*args)`, and return its results as nodes.

        The trace is cached, so `function` must depend on nothing but its arguments.
        """
        return traced(function, *args).inline(self, args, {})

    def region_op(
        self, op: RegionOp, operands: Sequence[Any], regions: Sequence[Callable[..., Any]], carries: Sequence[Any] = ()
    ) -> list[Any]:
        """Append a call of `op`, and return its results.

        Each of `regions` takes a new scope and then the carries, builds in that scope, and returns a list of nodes.
        """
        parts, captures = [], dict[fx.Node, None]()
        for build in regions:
            scope = Scope(self.origin)
            inputs = scope.inputs(example(list(carries)))
            results = fx.map_arg(list(build(scope, *inputs)), scope.local)
            live = set(live_nodes(scope.graph, results))
            captures.update((node, None) for node, local in scope._captured.items() if local in live)
            parts.append((scope, inputs, results))
        graphs = [pruned(scope.graph, results, [*own, *map(scope.local, captures)]) for scope, own, results in parts]
        fakes = example(list(carries if op.has_carries else parts[0][2]))
        return RegionCall(op, operands, graphs, carries, list(captures)).add_to(self, fakes)

    def cond(self, predicate: Any, *branches: Callable[[Scope], Sequence[Any]]) -> list[Any]:
        """Append a choice between two branches. Each takes a scope, and returns a list of nodes."""
        return self.region_op(region_ops[higher_order.cond], [predicate], branches)

    def while_loop(
        self, test: Callable[..., Any], body: Callable[..., Sequence[Any]], carry: Sequence[Any]
    ) -> list[Any]:
        """Append a loop, and return its last carry. `test` and `body` take a scope and then the carry."""
        return self.region_op(region_ops[higher_order.while_loop], [], [lambda *given: [test(*given)], body], carry)

    def for_loop(self, count: fx.Node, body: Callable[..., Sequence[Any]], carry: Sequence[Any]) -> list[Any]:
        """Append `count` trips, and return the last carry. `body` takes a scope, the counter and the carry."""
        return self.while_loop(
            lambda scope, i, *_: scope.call(torch.ops.bridge.counting.default, i, count),
            lambda scope, i, *values: [scope.call(lambda k: k + 1, i), *body(scope, i, *values)],
            [self.call(lambda: torch.zeros((), dtype=torch.int64)), *carry],
        )[1:]
