"""A graph in `torch.ops.prims`, as far as PyTorch's reference decompositions go."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_composite, pytree, reference_decomposition
from bridge.backends.modules import as_module
from bridge.graph.nodes import example, from_module
from bridge.graph.passes.functionalize import has_mutation
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.tracing import Traced, trace


def _types(value: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


@dataclasses.dataclass(eq=False)
class ToPrims(PatternRewriter):
    """The pass. `expanding` has the ops whose decompositions the graph lies in."""

    name = "to-prims"
    expanding: tuple[OpOverload, ...] = ()

    def matches(self, node: fx.Node) -> bool:
        return isinstance(op := node.target, OpOverload) and op.namespace == "aten" and op not in self.expanding

    def replace(self, node: fx.Node) -> Any:
        op: Any = node.target
        for function in filter(None, (reference_decomposition(op), op.decompose if is_composite(op) else None)):
            try:
                traced = trace(function, *example((node.args, node.kwargs)))
            except Exception:  # A decomposition that covers only some calls; the op stays, for all to see.
                continue
            results = example(traced.graph.output_node().args[0])
            if not has_mutation(traced.graph) and _types(results) == _types(example(node)):
                expansion = Traced(self.apply(traced.graph, expanding=(*self.expanding, op)), traced.structure)
                return expansion.inline(self, *fx.map_arg((node.args, node.kwargs), self.read))
        return self.copy(node, self.read)


def to_prims(module: fx.GraphModule) -> fx.GraphModule:
    """A functional ATen graph with each op that PyTorch can write in prims so written. It serves as an FX transform."""
    return as_module(ToPrims().apply(from_module(module)))
