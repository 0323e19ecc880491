"""Results that share memory with an input or with each other.

A compiled program returns fresh tensors, but the code after a graph break may change one of these in place and
expect the other to follow. So the program returns only the owners of memory, and the views are taken again outside it.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.dynamo import has_memory
from bridge.adapters.torch import pytree, storage_key
from bridge.dynamo.nodes import fake_of, higher_order_name


def _memory(node: fx.Node) -> set[int]:
    return {storage_key(x) for x in pytree.tree_leaves(fake_of(node)) if has_memory(x)}


def _parent(node: fx.Node) -> fx.Node | None:
    """The operand that `node` is a view of, or that it changed and returned."""
    if higher_order_name(node):
        return None
    if node.target is operator.getitem and isinstance(fake_of(node.args[0]), list | tuple):
        source: Any = node.args[0]
        is_of_views = any(_memory(operand) & _memory(node) for operand in source.all_input_nodes)
        return source if is_of_views and not higher_order_name(source) else None
    return next((source for source in node.all_input_nodes if _memory(source) & _memory(node)), None)


def _owner(node: fx.Node) -> fx.Node:
    while (parent := _parent(node)) is not None:
        node = parent
    return node


class Aliases:
    """`computed` are the nodes that the program must return for `results` to be rebuilt."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._results = graph.output_node().args[0]
        returned = graph.output_node().all_input_nodes
        self._sharers = collections.Counter(map(_owner, returned))
        self._views: dict[fx.Node, fx.Node] = {}
        self.computed: list[fx.Node] = []
        for node in returned:
            self._plan(node, is_shared=_owner(node).op == "placeholder" or self._sharers[_owner(node)] > 1)

    @functools.cached_property
    def has_hidden_views(self) -> bool:
        """Whether a result shares memory by steps that cannot be taken again outside the program."""
        seen = {key for node in self._inputs for key in _memory(node)}
        for node in self.computed:
            if _memory(node) & seen:
                return True
            seen |= _memory(node)
        return False

    def _plan(self, node: fx.Node, *, is_shared: bool) -> None:
        if node.op == "placeholder" or node in self._views or node in self.computed:
            return
        parent = _parent(node) if is_shared else None
        if parent is None:
            self.computed.append(node)
            return
        for source in [parent] if fake_of(node) is fake_of(parent) else node.all_input_nodes:
            self._plan(source, is_shared=source is parent or _owner(source) is _owner(node))
        self._views[node] = parent

    def results(self, inputs: Sequence[Any], computed: Sequence[Any]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for node, value in zip(self.computed, computed, strict=True):
            values[node] = _laid_out(value, fake_of(node))
        for node, parent in self._views.items():
            if fake_of(node) is fake_of(parent):
                values[node] = values[parent]
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
            with torch.set_grad_enabled(any(x.requires_grad for x in pytree.tree_leaves(fake_of(node)))):
                values[node] = function(*args, **kwargs)
        return fx.map_arg(self._results, values.__getitem__)


def _laid_out(value: Any, fake: Any) -> Any:
    """In eager's order of dimensions, on which it depends whether a later `view` works and a `reshape` copies."""
    if not isinstance(value, torch.Tensor):
        return value
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in fake.stride()]
    if None in strides or 0 in strides:
        return value
    order = sorted(range(value.ndim), key=lambda dim: -strides[dim])
    if value.permute(order).is_contiguous():
        return value
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(value.ndim)])
