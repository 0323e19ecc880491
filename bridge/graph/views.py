"""Results that are views in eager: of an input, of a weight or of another result.

A compiled program returns new tensors. For these, the view ops are made again on the real tensors after it has run.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, is_surely_contiguous, pytree, schema, storage_key
from bridge.graph.nodes import SYMBOLIC, example, outputs, placeholders
from bridge.graph.passes.functionalize import functional_twin

aten = torch.ops.aten
_READS_A_NUMBER = (aten.item.default, aten._local_scalar_dense.default)


@dataclasses.dataclass(frozen=True)
class _Value:
    """Refers to one of `main`'s arguments or, after those, to a step's value. From -1 down, to one of its results."""

    position: int


@dataclasses.dataclass(frozen=True)
class Views:
    """Gives a program's results, with those that are views in eager as views. It is `Convention.views`."""

    steps: Sequence[tuple[Any, Any, Any, bool]]
    """Each has a function, its arguments, its keywords, and whether autograd is off for it."""
    results: dict[int, _Value]

    def __call__(self, tensors: Sequence[torch.Tensor], results: Sequence[Any]) -> list[Any]:
        values = dict(enumerate(tensors)) | {-1 - k: result for k, result in enumerate(results)}
        for position, (function, *arguments, no_grad) in enumerate(self.steps, len(tensors)):
            args, kwargs = pytree.tree_map_only(_Value, lambda x: values[x.position], arguments)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
                values[position] = function(*args, **kwargs)
        return [values[self.results[k].position] if k in self.results else y for k, y in enumerate(results)]


def _storages(node: fx.Node) -> set[int]:
    fakes = (x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return {storage_key(x) for x in fakes if x.layout is torch.strided}


def _parent(node: fx.Node) -> fx.Node | None:
    """The operand that `node` is a view of, or that it changed and returned."""
    if node.target is not operator.getitem and (not isinstance(node.target, OpOverload) or is_custom(node.target)):
        return None
    return next((source for source in node.all_input_nodes if _storages(source) & _storages(node)), None)


def _is_same(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and schema(op).is_mutable and torch.Tag.inplace_view not in op.tags


def _identity(node: fx.Node) -> fx.Node:
    """The first node for the very same tensor. An in-place op returns its operand."""
    while _is_same(node) and (parent := _parent(node)):
        node = parent
    return node


class _Planner:
    def __init__(self, inputs: Sequence[fx.Node], written: Sequence[int]) -> None:
        self.known = {node: _Value(position) for position, node in enumerate(inputs)}
        self.steps: list[Any] = []
        self._count, self._written = len(inputs), set().union(*(_storages(inputs[k]) for k in written))
        self._inputs = set().union(*map(_storages, inputs))

    def value(self, node: fx.Node) -> _Value | None:
        """How to get `node` outside the program. None if that would take more than views and arithmetic on sizes."""
        if (node := _identity(node)) in self.known:
            return self.known[node]
        if node.target in _READS_A_NUMBER:
            is_cheap = _storages(node.all_input_nodes[0]) <= self._inputs - self._written
        else:
            is_cheap = node.op == "call_function" and bool(_parent(node) or isinstance(node.meta.get("val"), SYMBOLIC))
        if not is_cheap or not all(self.value(source) for source in node.all_input_nodes):
            return None
        op: Any = node.target
        op = functional_twin(op) if isinstance(op, OpOverload) and schema(op).is_mutable else op
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)  # type: ignore[arg-type]
        self.steps.append((op, args, dict(kwargs), bool(node.meta.get("no_grad"))))
        return self.known.setdefault(node, _Value(self._count + len(self.steps) - 1))


def returned_views(graph: fx.Graph, written: Sequence[int]) -> Views | None:
    """The views among the results of a graph that may still mutate, and changes the inputs at `written`."""
    planner, found = _Planner(placeholders(graph), written), {}
    results = [(k, _identity(node)) for k, node in enumerate(outputs(graph)) if isinstance(node, fx.Node)]
    for position, node in sorted(results, key=lambda pair: pair[1]):
        if not isinstance(fake := example(node), torch.Tensor):
            continue
        if value := planner.value(node):
            found[position] = value
        elif fake.layout is torch.strided and is_surely_contiguous(fake):  # As the program's own result has.
            planner.known[node] = _Value(-1 - position)
    return Views(planner.steps, found) if found else None
