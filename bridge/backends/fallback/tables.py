"""Splitting an FX graph between a table of primitives and `cpu`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.backends.executables import run_table
from bridge.backends.fallback.parts import OFFLOAD, Part, Partition, groups
from bridge.backends.interface import Backend
from bridge.backends.reduction import DRAWS, ON_HOST, reduce_for_table, spec_of
from bridge.graph.nodes import all_nodes, copy_graph, example, extract, subgraph
from bridge.graph.passes.functionalize import mutating_op
from bridge.graph.passes.manager import observed
from bridge.lowering.stages import Stages
from bridge.ops.registry import declaration_of
from bridge.runtime.executable import Executable


def _all_tensors(nodes: Sequence[fx.Node]) -> bool:
    return all(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(example(list(nodes))))


class _GraphPartition(Partition):
    def _is_supported(self, node: fx.Node) -> bool:
        op: Any = node.target
        if op is operator.getitem:
            return self._is_supported(node.all_input_nodes[0])
        if not isinstance(op, OpOverload) or op in DRAWS or op in ON_HOST or op not in (self.backend.primitives or ()):
            return False
        is_opaque = is_custom(op) and (declaration_of(op).operands or declaration_of(op).results)
        return not is_opaque and _all_tensors(node.all_input_nodes) and (example(node) is None or _all_tensors([node]))

    def _must_wait(self, node: fx.Node, pending: list[fx.Node]) -> bool:
        has_effect = node.op == "output" or is_custom(node.target) or any(map(subgraph, node.all_input_nodes))
        return has_effect or not set(pending).isdisjoint(node.all_input_nodes)

    def split(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if (inner := subgraph(node)) is not None:
                self.split(inner)
            elif isinstance(op := mutating_op(node.target), OpOverload) and op.namespace != "bridge":
                self.places[self._is_supported(node)].update([] if op in ON_HOST else [str(op)])
        for group, following in list(groups(graph.nodes, self._is_supported, self._must_wait)):
            with graph.inserting_before(following):
                self._offload(group, graph)

    def _offload(self, group: list[fx.Node], graph: fx.Graph) -> None:
        inside = set(group)
        inputs = list(dict.fromkeys(x for node in group for x in node.all_input_nodes if x not in inside))
        results = [node for node in group if not inside.issuperset(node.users)]
        part, backend = extract(group, inputs, results), self.backend
        key = self.key(Part(lambda xs: run_table(backend, part, xs), spec_of(example(results))))
        call = graph.call_function(OFFLOAD, (key, inputs))
        call.meta.update(val=example(results), line=group[0].meta.get("line"))
        for position, old in enumerate(results):
            new = graph.call_function(operator.getitem, (call, position))
            new.meta.update(val=example(old), line=old.meta.get("line"))
            old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in inside)
        for node in reversed(group):
            graph.erase_node(node)


def table_with_fallback(program: Stages, backend: Backend) -> Executable:
    """Compile a prepared graph for a table of primitives that may lack some."""
    captured, partition = program.captured, _GraphPartition(backend)
    assert captured is not None
    has_opaque = any(
        is_custom(node.target) and declaration_of(node.target).results for node in all_nodes(captured.graph)
    )
    implemented = {*(backend.primitives or ()), *[torch.ops.aten.clone.default] * has_opaque}
    graph = copy_graph(reduce_for_table(captured.graph, implemented, backend)[0])
    partition.split(graph)
    outer = Stages(dataclasses.replace(captured, graph=observed("offload", graph)), program.pipeline)
    return partition.executable(outer, outer.module("runtime"))
