"""Splitting a graph and its gradient into a forward program and a backward one."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.autodiff.activity import Activity
from bridge.autodiff.caveats import Caveats, find_caveats
from bridge.autodiff.checkpoints import extract_with_late_checkpoints, is_checkpointed
from bridge.autodiff.randomness import DETERMINISTIC
from bridge.autodiff.scopes import Scope, live_nodes
from bridge.autodiff.tape import Tape
from bridge.errors import BridgeError
from bridge.graph.nodes import example, extract, outputs, placeholders
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.manager import current_observer, observed

_SMALL = 1024


def _is_cheaper_to_repeat(node: fx.Node) -> bool:
    """Whether to compute a value again rather than save it. Saving costs more than a view or a tiny op does."""
    if node.target is operator.getitem:
        return _is_cheaper_to_repeat(node.all_input_nodes[0])
    if node.op != "call_function":
        return node.op == "get_attr"
    if not isinstance(node.target, OpOverload):
        return not isinstance(example(node), torch.Tensor | list | tuple)  # Arithmetic on numbers.
    if is_custom(node.target) or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    tensors = [
        fake for fake in pytree.tree_leaves(example([node, node.all_input_nodes])) if isinstance(fake, torch.Tensor)
    ]
    return (
        node.target.is_view
        or not node.all_input_nodes
        or all(statically_known_true(x.numel() <= _SMALL) for x in tensors)
    )


def _as_size(node: fx.Node) -> Any:
    """A dynamic size as its expression, which needs nothing saved; any other node as it is."""
    fake = example(node)
    return fake if isinstance(fake, torch.SymInt) and not free_unbacked_symbols(fake) else node


def _dynamic_sizes(nodes: Sequence[fx.Node]) -> set[Any]:
    sizes = (size for fake in example(list(nodes)) for size in getattr(fake, "shape", ()))
    return {size.node.expr for size in sizes if isinstance(size, torch.SymInt) and size.node.expr.free_symbols}


@dataclasses.dataclass(frozen=True)
class Backward:
    """`graph` goes from the saved tensors at `reads`, and the cotangents, to the gradients of the inputs at `gives`."""

    graph: fx.Graph
    reads: list[int]
    gives: list[int]
    caveats: Caveats


class JointGraph:
    """A graph and its gradient in one joint graph, partitioned into a forward program and backward ones.

    `forward` returns the graph's outputs and then more tensors. Those are to be saved, after the `saved_inputs`.
    """

    def __init__(self, graph: fx.Graph, wanted: Sequence[bool], written: Sequence[int]) -> None:
        graph = decompose(graph, DETERMINISTIC)
        self._observe = current_observer()  # Backward programs come later, but are for the same observer.
        self._scope = Scope()
        self._inputs = self._scope.inputs(example(placeholders(graph)))
        self._is_dynamic = bool(_dynamic_sizes(self._inputs))
        self._tape = Tape(self._scope, graph, self._inputs, [Activity(flag) for flag in wanted])
        self._results = self._tape.forward()
        self._forward = set(self._scope.graph.nodes)
        self.is_active = [self._tape.activity(value).is_active for value in outputs(graph)]
        self.refusals: dict[int, BridgeError] = {}
        """Why a result that depends on a wanted input has no gradient."""
        self._reversed: dict[tuple[bool, ...], Any] = {}
        self.complete = self._largest_differentiable_set()
        """The results that have a gradient."""
        needed = self._reverse(self.complete)[2]
        # An input that the program overwrites is saved as a copy.
        self.saved_inputs = [k for k, node in enumerate(self._inputs) if node in needed and k not in written]
        inputs = [self._inputs[position] for position in self.saved_inputs]
        extras = [node for node in needed if node not in inputs]
        self._saved = [*inputs, *extras]
        self.forward = self._forward_graph([*self._results, *extras])

    def _largest_differentiable_set(self) -> tuple[bool, ...]:
        try:
            self._reverse(tuple(self.is_active))
        except BridgeError:
            for position in (position for position, flag in enumerate(self.is_active) if flag):
                try:
                    self._reverse(tuple(k == position for k in range(len(self.is_active))))
                except BridgeError as error:
                    self.refusals[position] = error
        return tuple(flag and position not in self.refusals for position, flag in enumerate(self.is_active))

    def _reverse(self, given: tuple[bool, ...]) -> tuple[list[Any], list[Any], list[fx.Node], list[fx.Node]]:
        """Build the gradients for cotangents of these results. Returns cotangents, gradients and `_slice`."""
        if given not in self._reversed:
            scope = self._scope
            cotangents = [
                scope.inputs([example(y)])[0] if flag else None for y, flag in zip(self._results, given, strict=True)
            ]
            gradients = self._tape.backward(cotangents)
            self._forward.update(self._tape.saves.values())
            for node in scope.graph.nodes if self._is_dynamic else ():
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _as_size)
            self._reversed[given] = cotangents, gradients, *self._slice(gradients)
        return self._reversed[given]

    def _slice(self, gradients: Sequence[Any]) -> tuple[list[fx.Node], list[fx.Node]]:
        """The forward values to save for these gradients, and the nodes that compute the gradients from those."""
        needed, saved = set(filter(None, gradients)), []
        for node in reversed(self._scope.graph.nodes):
            if node in needed:
                if node in self._forward and not (_is_cheaper_to_repeat(node) or is_checkpointed(node, self._forward)):
                    saved.append(node)
                else:
                    needed.update(node.all_input_nodes)
        for node in self._inputs:  # A dynamic size is measured on a tensor that has it as a dimension.
            if _dynamic_sizes([node]) - _dynamic_sizes(saved) if self._is_dynamic else ():
                saved.append(node)
                needed.add(node)
        return saved[::-1], [node for node in self._scope.graph.nodes if node in needed]

    def _forward_graph(self, results: list[Any]) -> fx.Graph:
        """The forward program: all of the original, effects included, but only those saves that are used."""
        unused = set(self._tape.saves.values()) - set(live_nodes(self._scope.graph, results))
        nodes = [node for node in self._scope.graph.nodes if node in self._forward and node not in unused]
        return observed("forward", extract(nodes, [], results))

    def backward(self, given: tuple[bool, ...]) -> Backward | None:
        """The program for cotangents of these results alone; None if it needs something that was not saved."""
        cotangents, gradients, frontier, nodes = self._reverse(given)
        if not set(frontier) <= set(self._saved):
            return None
        gives = [position for position, gradient in enumerate(gradients) if gradient is not None]
        cotangents, gradients = list(filter(None, cotangents)), list(filter(None, gradients))
        if any(node.meta.get("checkpoint") for node in nodes):
            graph = extract_with_late_checkpoints(nodes, frontier, cotangents, gradients, self._forward)
        else:
            graph = extract(nodes, [*frontier, *cotangents], gradients)
        self._observe("backward", graph)
        results = itertools.compress(outputs(self._tape.graph), given)
        caveats = dict(find_caveats(self._tape.graph, self._tape.activities, results))
        return Backward(graph, [self._saved.index(node) for node in frontier], gives, caveats)
