"""Gradients by the parameter-shift rule, which needs nothing of a device but more runs of the circuit.

Each readout `r` becomes `r + Σ weight · shifted · (angle - angle.detach())`. That has the value of `r`, and its
gradient is classical. The shifted circuits run in one loop, in the forward program.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge import BridgeError, ext
from bridge.ext import example
from dialects.quantum.ir import ops
from dialects.quantum.ir.gates import GATES, WORD_GATES
from dialects.quantum.ir.records import FOUR_TERMS, ShiftRule
from dialects.quantum.ir.register import Layout

aten = torch.ops.aten
_LINEAR_READOUTS = (ops.expval, ops.estimate, ops.expval_z, ops.probs)
_STARTS = (ops.alloc, ops.alloc_mixed)
_WITHOUT_RULE = (ops.prepare, torch.ops.quantum.unitary.default, *ops.NOISE.values())


def _refuse(node: fx.Node, what: str) -> BridgeError:
    cause = f"the parameter-shift rule cannot differentiate {what}"
    return BridgeError(cause, fix='use gradient="adjoint", or detach what this depends on').at(node.meta["line"])


class _Unroller(ext.Rewriter):
    """Each trip's gates are shifted apart, so a loop over a register is written out."""

    def __init__(self, activities: Any) -> None:
        super().__init__()
        self.activities, self.has_unrolled = activities, False

    def rewrite(self, node: fx.Node) -> Any:
        call = ext.region_call(node)
        if not call or not call.op.has_carries or not any(r.opaque and r.is_active for r in self.activities[node]):
            return super().rewrite(node)
        call = call.map(self.read)
        body, carry, captured = call.graphs[-1], call.carries, call.captures
        counting = ext.trip_count(call.graphs[0])
        count = None if counting is None else self.inline(counting, [*carry, *captured])[0]
        if count is None or count.target is not aten.scalar_tensor.default or not isinstance(count.args[0], int):
            raise _refuse(node, "a loop whose number of trips is not fixed")
        for _ in range(count.args[0]):
            carry = self.inline(body, [*carry, *captured])
        self.has_unrolled = True
        return list(carry)


def _shift_rule(gate: Any) -> ShiftRule:
    name, has_controls = ops.UNITARY_NAMES[gate.target], ext.bind(gate.target, gate.args, gate.kwargs)["controls"]
    if name in WORD_GATES:
        return FOUR_TERMS if has_controls else WORD_GATES[name].shift_rule
    return GATES[name].controlled_shift_rule if has_controls else GATES[name].shift_rule


def _first_order(result: Any, shifted: Any, weights: Any, owners: Any, angles: Sequence[Any], batch: list[int]) -> Any:
    changes = torch.stack([(angle - angle.detach()).expand(batch).to(result.dtype) for angle in angles])[owners]
    factors = changes.movedim(0, -1) * weights.to(result.dtype)
    return result + (shifted.movedim(0, -1) * factors.view(*batch, *[1] * (result.ndim - len(batch)), -1)).sum(-1)


class _Shifter(ext.Scope):
    def __init__(self, graph: fx.Graph, activities: Any) -> None:
        super().__init__()
        self.activities, self.values = activities, dict[fx.Node, Any]()
        for node in graph.nodes:
            if node.op != "output":
                self.origin = node.meta
                self.values[node] = self._rewrite(node)
        self.finish(fx.map_arg(ext.outputs(graph), self.values.__getitem__))

    def _is_active(self, node: fx.Node) -> bool:
        return any(activity.is_active for activity in self.activities[node])

    def _rewrite(self, node: fx.Node) -> Any:
        if not any(
            activity.opaque and activity.is_active
            for source in (node, *node.all_input_nodes)
            for activity in self.activities[source]
        ):
            return self._without_register(node)
        result = self.copy(node, self.values.__getitem__, no_grad=True)
        if not any(activity.is_active and not activity.opaque for activity in self.activities[node]):
            return result
        if node.target not in _LINEAR_READOUTS or any(map(self._is_active, node.all_input_nodes[1:])):
            raise _refuse(node, "anything but expval, expval_z and probs in the angles of their gates")
        return self._with_gradient(node, result)

    def _without_register(self, node: fx.Node) -> fx.Node:
        """Copy a node that no active register enters or leaves. Its regions may hold whole circuits."""
        if call := ext.region_call(node):
            inputs = ext.region_activities(call, self.activities)[0]
            for holder, graph in zip(call.regions, call.graphs, strict=True):
                self.values[holder].meta["attribute"] = _shifted_graph(graph, inputs)
        return self.copy(node, self.values.__getitem__)

    def _circuit(self, readout: fx.Node) -> list[fx.Node]:
        """The ops from the register's start to the readout."""
        chain = [readout]
        while chain[-1].target not in _STARTS:
            link: Any = chain[-1].args[0]
            source = link.args[0] if link.target is operator.getitem else link
            if source.target in ops.NOISE.values() and not Layout.of(example(source.args[0])).is_mixed:
                raise _refuse(source, "through a channel on a pure register")
            if source.target not in (*ops.UNITARY_NAMES, *_STARTS, *_WITHOUT_RULE, aten.clone.default):
                raise _refuse(source, "through a measurement or a branch")
            if link.target in _WITHOUT_RULE and self._is_active(link.args[1]):
                raise _refuse(link, "a matrix or amplitudes, or the probability of a channel")
            chain.append(link)
        return chain[::-1]

    def _with_gradient(self, readout: fx.Node, result: fx.Node) -> fx.Node:
        circuit = self._circuit(readout)
        slots = [
            (gate, position)
            for gate in circuit[1:-1]
            for position, angle in enumerate(gate.args)
            if position and isinstance(angle, fx.Node) and self._is_active(angle)
        ]
        rows = [(owner, *term) for owner, (gate, _) in enumerate(slots) for term in _shift_rule(gate)]
        owners, shifts, weights = (
            self.add("get_attr", "column", attribute=torch.tensor(column, dtype=dtype))
            for column, dtype in zip(zip(*rows, strict=True), (torch.int64, torch.float64, torch.float64), strict=True)
        )
        angles = [self.values[gate.args[position]] for gate, position in slots]  # type: ignore[index]

        def run(scope: ext.Scope, row: fx.Node, stack: fx.Node) -> list[fx.Node]:
            offsets = scope.call(_offsets, owners, shifts, row, len(slots))
            shifted = {
                slot: scope.call(_shifted, angle, offsets, k)
                for k, (slot, angle) in enumerate(zip(slots, angles, strict=True))
            }
            values = dict(self.values)
            for link in circuit:
                values[link] = scope.copy(link, values.__getitem__)
                values[link].args = tuple(shifted.get((link, k), given) for k, given in enumerate(values[link].args))
            return [scope.call(lambda s, k, x: s.index_put((k.view(1),), x[None]), stack, row, values[readout])]

        self.origin = {**readout.meta, "no_grad": True}
        count = self.call(lambda n: torch.scalar_tensor(n, dtype=torch.int64), len(rows))
        (stack,) = self.for_loop(count, run, [self.call(lambda x, n: x.new_zeros(n, *x.shape), result, len(rows))])
        self.origin = readout.meta
        return self.call(_first_order, result, stack, weights, owners, angles, list(example(circuit[0]).shape[:-2]))


def _offsets(owners: Any, shifts: Any, row: Any, count: int) -> Any:
    return (torch.arange(count) == owners[row.view(1)]) * shifts[row.view(1)]


def _shifted(angle: Any, offsets: Any, position: int) -> Any:
    return angle.double() + offsets[position]


def apply_shift_rule(graph: fx.Graph, wanted: Sequence[bool]) -> fx.Graph:
    """The graph whose classical gradient in the `wanted` inputs is the parameter-shift gradient of `graph`."""
    return _shifted_graph(graph, [ext.Activity(flag) for flag in wanted])


def _shifted_graph(graph: fx.Graph, inputs: Sequence[ext.Activity]) -> fx.Graph:
    while True:
        unroller = _Unroller(activities := ext.analyze_activity(graph, inputs))
        unrolled = unroller.finish(unroller.run(graph))
        if not unroller.has_unrolled:
            return _Shifter(graph, activities).graph
        graph = unrolled
