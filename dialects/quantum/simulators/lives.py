"""A register of the IR whose life is a `Circuit`: finding that circuit, and putting a method's plan in its place."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir import circuits
from dialects.quantum.ir.circuits import MAX_OUTCOME_WIRES, Circuit, Output, Places
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators import lowering
from dialects.quantum.simulators.angles import Angles
from dialects.quantum.simulators.plans import Obstacle, Plan
from dialects.quantum.simulators.unrolling import tracer
from dialects.quantum.simulators.unrolling.elements import Elements

Tensor = hlo.Tensor
READOUTS = ("expval", "expval_z", "probs", "sample", "counts")
_OTHER_READOUTS = ("state", "entries", "var", "estimate", "paulis", "pauli_sum")
_EVENTS = {
    tracer.Measurement: "it is measured",
    tracer.PauliError: "it has a channel",
    tracer.Check: "a loop checks a value",
}
MIDWAY = "it is read or copied before its last gate"


def outputs_of(name: str, given: Mapping[str, Any], layout: Layout, weights: Any) -> list[Output]:
    """`circuits.outputs_of`, where `weights` are the coefficients of an `expval` as far as they are known."""
    is_per_outcome = name != "expval" and (name != "expval_z" or given["shots"])
    if is_per_outcome and len(given["wires"] or range(layout.qubits)) > MAX_OUTCOME_WIRES:
        raise Obstacle(f"{name} reads more than {MAX_OUTCOME_WIRES} wires")
    if name == "expval" and given["coefficients"] is None:
        weights = np.ones(len(given["words"]))
    is_known = isinstance(weights, np.ndarray) and weights.ndim == 1 and not given["shots"]
    return circuits.outputs_of(name, given, layout.qubits, weights.tolist() if is_known else None)


@dataclasses.dataclass
class _Answers:
    """Stands for a simulator in the rule of one readout, whose `outputs_of` have these values for each copy."""

    layout: Layout
    values: Tensor
    halves = 1

    def paulis(self, terms: Any) -> Tensor:
        return self.values

    def probabilities(self, wires: Any) -> Tensor:
        chances = hlo.dot(self.values, hlo.constant(circuits.walsh_matrix(self.values.type.shape[1])), ([1], [0]))
        return hlo.binary("maximum", chances, 0.0)


def finish_readout(op: ir.Operation, given: Mapping[str, Any], layout: Layout, values: Tensor, is_sum: bool) -> Tensor:
    """A readout's result for each copy, from the values of its outputs. If it `is_sum`, they have their weights."""
    if is_sum:
        return hlo.pick(values, 1, 0)
    q: Any = lowering.PendingRegister(_Answers(layout, values), is_flushed=True)  # type: ignore[arg-type]
    return lowering.rules[op.name](lowering.LoweringContext(op, None), **{**given, "q": q})  # type: ignore[arg-type]


def is_weighted(name: str, given: Mapping[str, Any], weights: Any) -> bool:
    is_known = given.get("coefficients") is None or (isinstance(weights, np.ndarray) and weights.ndim == 1)
    return name == "expval" and is_known and not given["shots"]


def run(plan: Plan, circuit: Circuit, angles: Angles) -> Tensor:
    """The circuit's outputs, with the copies in front."""
    outputs = angles.unless_nan(hlo.transpose(plan.build(angles), [1, 0]))
    return hlo.broadcast_to(outputs, (circuit.layout.copies, len(circuit.outputs)))


def replace_circuit_op(op: ir.Operation, plan: Plan) -> None:
    """Lower `quantum.circuit` or its backward op."""
    with ext.before(op):
        given = ext.arguments_of(op)
        circuit, places = circuits.parse(given["description"])
        angles = Angles(given["shared"], given["batched"], places)
        if "cotangent" in given:
            rows = hlo.transpose(given["cotangent"], [1, 0])
            plan.build(angles, rows if angles.copies > 1 else hlo.unsqueeze(hlo.reduce("add", rows, [1]), 1))
        results = angles.gradients() if "cotangent" in given else [run(plan, circuit, angles)]
    ext.replace(op, [result.value for result in results])


def _order(first: ir.Operation, second: ir.Operation) -> int:
    return -1 if first.is_before_in_block(second) else 1


class Life:
    """The life that starts at an `alloc`. Making one raises an `Obstacle` unless that is gates and then readouts."""

    def __init__(self, alloc: ir.Operation, max_steps: float) -> None:
        self._tracer, self._chain = tracer.Tracer(max_steps), list(_chain(alloc))
        for op in self._chain:
            count = len(self._tracer.events)
            self._tracer.run(op)
            for event in self._tracer.events[count:] if op.name != "quantum.gates" else ():
                if not isinstance(event, tracer.Gate) or event.tests:
                    raise Obstacle(
                        "a gate is inside a branch" if hasattr(event, "placed") else _EVENTS.get(type(event), MIDWAY)
                    )
        last, layout = _register_of(self._chain[-1]), self._tracer.layout
        self._readouts = sorted(set(ext.users(last)), key=functools.cmp_to_key(_order))
        self.first_result = self._readouts[0]
        self._needs = [self._need(op, layout) for op in self._readouts]
        gates = [event.placed for event in self._tracer.events]
        self.circuit = Circuit(layout, gates, [output for outputs, _ in self._needs for output in outputs])

    def _need(self, op: ir.Operation, layout: Layout) -> tuple[list[Output], bool]:
        name = op.name.removeprefix("quantum.")
        given = self._tracer.arguments(op, name)
        weights = self._tracer.value(given.get("coefficients"))
        return outputs_of(name, given, layout, weights), is_weighted(name, given, weights)

    def _angles(self) -> Angles:
        pool, copies = self._tracer.pool, self.circuit.layout.copies
        shared, numbers, rows = (collections.defaultdict[Any, int]() for _ in range(3))
        found = []
        for angle in (self._tracer.value(x) for event in self._tracer.events for x in event.angles):
            if isinstance(angle, np.ndarray) and angle.ndim:
                angle = pool.add(angle.shape, torch.float64, tracer.Varies.NEVER, angle.astype(float))
            if not isinstance(angle, Elements):
                found.append((numbers, numbers.setdefault(float(angle), len(numbers))))
            elif angle.numbers.ndim:
                found.append((rows, rows.setdefault(np.ascontiguousarray(angle.numbers).tobytes(), len(rows))))
            else:
                found.append((shared, shared.setdefault(angle.numbers.item(), len(shared))))
        positions = [~k if table is rows else k + len(shared) * (table is numbers) for table, k in found]
        batched = [pool.build(np.frombuffer(row, np.int64), dtype=torch.float64) for row in rows]
        return Angles(
            pool.build(np.array(list(shared), np.int64), dtype=torch.float64),
            hlo.stack(batched) if batched else hlo.full((0, copies), 0, torch.float64),
            Places(np.array(positions, np.int64), np.array(list(numbers), np.float64)),
        )

    def replace(self, plan: Plan) -> None:
        with ext.before(self._readouts[0]):
            values, start = run(plan, self.circuit, self._angles()), 0
        for op, (outputs, is_sum) in zip(self._readouts, self._needs, strict=True):
            with ext.before(op):
                own = hlo.narrow(values, 1, start, len(outputs))
                result = finish_readout(op, ext.arguments_of(op), self.circuit.layout, own, is_sum)
                ext.replace(op, [lowering.cast_result(result, op.result.type).value])
            start += len(outputs)
        for op in reversed(self._chain):
            op.erase()


def _register_of(op: ir.Operation) -> ir.Value:
    registers = [result for result in op.results if ext.opaque_kind(result.type)]
    if len(registers) != 1 or any(any(result.uses) for result in op.results if result != registers[0]):
        raise Obstacle(
            _EVENTS[tracer.Measurement] if op.name == "quantum.measure" else f"{op.name} gives more than the register"
        )
    return registers[0]


def _chain(op: ir.Operation) -> Iterator[ir.Operation]:
    """The ops of one block that pass the register on, up to its readouts."""
    while True:
        yield op
        users = {_in_block(user, op.block) for user in ext.users(_register_of(op))}
        names: Sequence[str] = [user.name.removeprefix("quantum.") for user in users]
        if other := next((name for name in names if name in _OTHER_READOUTS), None):
            raise Obstacle(tracer.WHOLE_STATE if other in ("state", "entries") else f"it is read by {other}")
        if users and all(name in READOUTS for name in names):
            return
        if len(users) != 1:
            raise Obstacle(MIDWAY if users else "nothing reads it")
        (op,) = users


def _in_block(op: ir.Operation, block: ir.Block) -> ir.Operation:
    while op.block != block:
        op = op.parent.operation
    return op
