"""Which inputs a captured graph holds for only in the memory layout that they were captured with."""

from __future__ import annotations

import functools
import re

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from bridge.adapters.torch import OpOverload, storage_key
from bridge.graph.nodes import all_nodes, example, placeholders, subgraph
from bridge.graph.passes.functionalize import written_storages

_READS_MEMORY = re.compile(r"\.(as_strided|resize)")
_COPIES_FOR_SOME_STRIDES = re.compile(r"aten\.(reshape|reshape_as|flatten|ravel|contiguous)\.")


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    sizes, strides = ([optimization_hint(n) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    return order if torch.empty_strided(sizes, strides, device="meta").permute(order).is_contiguous() else None


def required_layouts(graph: fx.Graph) -> dict[int, list[int]]:
    """For the position of each such input, its dimensions from outermost to innermost. `graph` may still mutate."""
    written = written_storages(all_nodes(graph))

    @functools.cache
    def depends_on_strides(node: fx.Node) -> bool:
        if (inner := subgraph(node)) is not None:
            return any(map(depends_on_strides, inner.nodes))
        if not isinstance(node.target, OpOverload):
            return any(depends_on_strides(source) for source in node.all_input_nodes if subgraph(source))
        if written and _COPIES_FOR_SOME_STRIDES.match(str(node.target)):  # A change reaches a view, but not a copy.
            return any(storage_key(fake) in written for fake in example([node, node.args[0]]))
        return node.target.namespace in ("aten", "prims") and bool(_READS_MEMORY.search(str(node.target)))

    # A result takes its strides from its operands', so every input upstream counts.
    upstream: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in upstream or depends_on_strides(node):
            upstream.update(node.all_input_nodes)
    fakes = {k: example(node) for k, node in enumerate(placeholders(graph)) if node in upstream}
    orders = {k: _memory_order(fake) for k, fake in fakes.items() if isinstance(fake, torch.Tensor)}
    return {position: order for position, order in orders.items() if order}
