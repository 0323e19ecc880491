"""A graph in `torch.ops.prims`, as far as PyTorch's reference decompositions go."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_composite, pytree, reference_decomposition
from bridge.backends.modules import as_module
from bridge.graph.nodes import Rewriter, example, from_module, subgraph
from bridge.graph.passes.functionalize import has_mutation
from bridge.graph.tracing import Traced, trace


def _types(value: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


class _ToPrims(Rewriter):
    def __init__(self, expanding: tuple[OpOverload, ...] = ()) -> None:
        super().__init__()
        self.expanding = expanding

    def rewrite(self, node: fx.Node) -> Any:
        if (inner := subgraph(node)) is not None:
            return self.copy(node, self.read, attribute=in_prims(inner))
        op = node.target
        if not isinstance(op, OpOverload) or op.namespace != "aten" or op in self.expanding:
            return super().rewrite(node)
        for function in filter(None, (reference_decomposition(op), op.decompose if is_composite(op) else None)):
            try:
                traced = trace(function, *example((node.args, node.kwargs)))
            except Exception:  # A decomposition that covers only some calls; the op stays, for all to see.
                continue
            results = example(traced.graph.output_node().args[0])
            if not has_mutation(traced.graph) and _types(results) == _types(example(node)):
                nested = _ToPrims((*self.expanding, op))
                expansion = Traced(nested.finish(nested.run(traced.graph)), traced.structure)
                return expansion.inline(self, *fx.map_arg((node.args, node.kwargs), self.read))
        return super().rewrite(node)


def in_prims(graph: fx.Graph) -> fx.Graph:
    rewriter = _ToPrims()
    return rewriter.finish(rewriter.run(graph))


def to_prims(module: fx.GraphModule) -> fx.GraphModule:
    """A functional ATen graph with each op that PyTorch can write in prims so written. It serves as an FX transform."""
    return as_module(in_prims(from_module(module)))
