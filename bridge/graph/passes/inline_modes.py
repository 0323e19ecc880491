"""Making explicit what `torch.vmap`, autocast, `no_grad` and a checkpoint do to the ops that run under them.

torch.export records only where such a mode starts and ends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.adapters.torch_modes import mode_switch
from bridge.graph.nodes import interpret, outputs, placeholders, subgraph
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.tracing import call_traced
from bridge.graph.transforms import CHECKPOINT


def _vmapped_spans(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """The nodes of each outermost `torch.vmap`, under the last of them."""
    spans, current, depth = {}, [], 0
    for node in graph.nodes:
        depth += mode_switch(node.target) == "enter vmap"
        if depth and node.op == "call_function":
            current.append(node)
        if mode_switch(node.target) == "exit vmap" and not (depth := depth - 1):
            spans[node], current = current, []
    return spans


def _call(node: Any, values: dict[fx.Node, Any]) -> Any:
    return node.target(*fx.map_arg(node.args, values.__getitem__), **fx.map_arg(node.kwargs, values.__getitem__))


@dataclasses.dataclass(eq=False)
class InlineModes(PatternRewriter):
    """The pass. `dtype` is that of the autocast which is on where the graph starts."""

    name = "inline-modes"
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.autocast, self.no_grad = [self.dtype], False
        self.checkpoints: list[str] = []
        self.spans: dict[fx.Node, list[fx.Node]] = {}
        self.vmapped: set[fx.Node] = set()

    def matches(self, node: fx.Node) -> bool:
        return bool(self.dtype or mode_switch(node.target) or node.target is CHECKPOINT)

    def run(self, graph: fx.Graph) -> list[Any]:
        self.spans |= _vmapped_spans(graph)
        self.vmapped.update(*self.spans.values())
        return super().run(graph)

    def _casting(self) -> torch.autocast:
        return torch.autocast("cpu", self.autocast[-1], enabled=self.autocast[-1] is not None, cache_enabled=False)

    def _enter_autocast(self, device: str, dtype: torch.dtype | None, enabled: bool = True, *_: Any) -> None:
        chosen = (dtype or torch.bfloat16) if enabled else None
        self.autocast.append(chosen if device == "cpu" else self.autocast[-1])

    def rewrite(self, node: fx.Node) -> Any:
        if self.no_grad:
            self.origin = {**self.origin, "no_grad": True}
        if self.checkpoints:
            self.origin = {**self.origin, "checkpoint": self.checkpoints[0]}
        if node.target is CHECKPOINT:
            self.checkpoints = [*self.checkpoints, node.name] if node.args[0] else self.checkpoints[:-1]
            return None
        if node in self.values:  # An input of a graph that is being inlined.
            return self.values[node]
        if node in self.vmapped:
            return self._retrace(self.spans[node]) if node in self.spans else None
        if (inner := subgraph(node)) is not None:
            if all(mode_switch(user.target) == "with autocast" for user in node.users):
                return None
            return self.copy(node, self.read, attribute=self.apply(inner, dtype=self.autocast[-1]))
        if (switch := mode_switch(node.target)) is not None:
            return self._switch(switch, node)
        op = node.target
        is_cast = self.autocast[-1] and isinstance(op, OpOverload) and not is_custom(op)
        if not (is_cast and all(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(node.meta.get("val")))):
            return self.copy(node, self.read)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        return call_traced(self, self._casting()(lambda args, kwargs: op(*args, **kwargs)), args, kwargs)  # type: ignore[operator]

    def _switch(self, switch: str, node: fx.Node) -> Any:
        arguments: Any = node.args
        if switch == "grad":
            self.no_grad = not arguments[0]
        elif switch == "enter autocast":
            self._enter_autocast(*arguments)
        elif switch == "exit autocast":
            self.autocast.pop()
        elif switch == "with autocast":
            body = arguments[4].meta["attribute"]
            self.values.update(zip(placeholders(body), fx.map_arg(arguments[5:], self.read), strict=True))
            self._enter_autocast(*arguments[:4])
            outer, self.no_grad = self.no_grad, bool(self.origin.get("no_grad"))
            self.run(body)
            self.no_grad = outer
            self.autocast.pop()
            return list(fx.map_arg(outputs(body), self.read))
        return None

    def _retrace(self, span: Sequence[fx.Node]) -> None:
        """Trace a `vmap` again, from its first mark to its last, this time down to the batched ops."""
        inside = set(span)
        inputs = list(dict.fromkeys(x for node in span for x in node.all_input_nodes if x not in inside))
        results = [node for node in span if not inside.issuperset(node.users)]

        def replay(*given: Any) -> list[Any]:
            values = dict(zip(inputs, given, strict=True))
            with self._casting():
                interpret(span, values, lambda node: _call(node, values))
            return [values[node] for node in results]

        self.values.update(zip(results, call_traced(self, replay, *map(self.read, inputs)), strict=True))
