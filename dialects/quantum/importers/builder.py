"""Building statements from a program with variables. What is known while importing is worked out then."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext
from dialects.quantum import functions
from dialects.quantum.importers import limits, statements
from dialects.quantum.importers.circuit import ImportedCircuit
from dialects.quantum.importers.expressions import Expression, Formula, Slot, apply, is_known
from dialects.quantum.importers.statements import If, Let, Measure, Merge, Operation, While
from dialects.quantum.ir.gates import GATES

_MAX_ROOT_WIRES, _MAX_KNOWN_TRIPS = 5, 20_000
Action = Callable[[], Any]


@dataclasses.dataclass(eq=False)
class Cell:
    """A variable of one number or one bit."""

    value: Expression
    dtype: torch.dtype
    depth: int
    """How many run-time branches and loops lie around its declaration."""


class Builder:
    def __init__(self) -> None:
        self.statements: list[Any] = []
        self.depth = self.spent = self._nesting = 0
        self.inputs: dict[str, tuple[Slot, tuple[int, ...], torch.dtype]] = {}
        self._slots = map(Slot, itertools.count())
        self._before: dict[Cell, Expression] = {}
        """What the outer cells held before the innermost branch or loop changed them."""
        self._measures = False

    def spend(self, count: int = 1) -> None:
        self.spent += count
        limits.require_operations(self.spent)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        if self._nesting >= limits.MAX_NESTING:
            raise limits.too_deep()
        self._nesting += 1
        try:
            yield
        finally:
            self._nesting -= 1

    def emit(self, *operations: Operation) -> None:
        self.spend(len(operations))
        self.statements += operations

    def input(self, name: str, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Slot:
        self.inputs[name] = next(self._slots), shape, dtype
        return self.inputs[name][0]

    def let(self, value: Expression) -> Expression:
        """A formula gets a slot, so that it is computed once however often it is used."""
        if not isinstance(value, Formula):
            return value
        self.statements.append(Let(slot := next(self._slots), value))
        return slot

    def cell(self, value: Expression, dtype: torch.dtype) -> Cell:
        return Cell(self.let(value), dtype, self.depth)

    def assign(self, cell: Cell, value: Expression) -> None:
        if cell.depth < self.depth:
            self._before.setdefault(cell, cell.value)
        cell.value = self.let(value)

    def measure(self, wire: Expression) -> Slot:
        self.spend()
        self.statements.append(Measure(wire, slot := next(self._slots)))
        self._measures = True
        return slot

    def _region(self, action: Action) -> tuple[list[Any], dict[Cell, Expression]]:
        """The statements of `action` and the values that it gives to outer cells. Those keep their old ones."""
        outer, self.statements, self._before = (self.statements, self._before), [], {}
        self.depth += 1
        with self.nested():
            action()
        self.depth -= 1
        found = self.statements, {cell: cell.value for cell in self._before}
        for cell, old in self._before.items():
            cell.value = old
        self.statements, self._before = outer
        return found

    def branch(self, test: Expression, if_true: Action, if_false: Action) -> None:
        if is_known(test):
            with self.nested():
                return (if_true if test else if_false)()
        (yes, first), (no, second) = self._region(if_true), self._region(if_false)
        merges = {
            cell: Merge(next(self._slots), cell.dtype, (first.get(cell, cell.value), second.get(cell, cell.value)))
            for cell in first | second
        }
        self.statements.append(If(test, (yes, no), list(merges.values())))
        for cell, merge in merges.items():
            self.assign(cell, merge.slot)

    def repeat(self, test: Action, body: Action) -> None:
        """`while test(): body()`. Trips are written out for as long as the test is known."""
        for trips in itertools.count():
            if not is_known(going := test()):
                break
            if not going:
                return
            if trips > _MAX_KNOWN_TRIPS:
                raise BridgeError(f"a while loop has not ended after {_MAX_KNOWN_TRIPS:,} trips", fix="check its test")
            self.spend()
            with self.nested():
                body()
        flag = self.cell(going, torch.bool)
        carried = {flag: next(self._slots)}

        def trip() -> None:
            for cell, slot in carried.items():
                self.assign(cell, slot)
            body()
            self.assign(flag, test())

        while (found := self._region(trip))[1].keys() - carried.keys():
            carried |= {cell: next(self._slots) for cell in found[1] if cell not in carried}
        merges = [Merge(slot, cell.dtype, (cell.value, found[1][cell])) for cell, slot in carried.items()]
        self.statements.append(While(found[0], merges))
        for cell, slot in carried.items():
            self.assign(cell, slot)

    def each(self, values: Sequence[Any]) -> Iterator[Any]:
        """The values of a loop that is written out. Its first trip shows whether that would take too long."""
        limits.require_operations(count := len(values[: limits.MAX_OPERATIONS + 1]))
        for done, value in enumerate(values):
            before = self.spent
            self.spend()
            yield value
            limits.require_operations(self.spent + (self.spent - before) * (count - 1) * (done == 0))

    def gates_of(self, action: Action) -> list[Operation]:
        """The gates that `action` would emit, for a modifier to change."""
        outer, self.statements = self.statements, []
        with self.nested():
            action()
        inner, self.statements = self.statements, outer
        if any(not isinstance(x, Let | Operation) or getattr(x, "name", "") in _NOT_UNITARY for x in inner):
            raise BridgeError("a gate holds more than gates", fix="write it as a subroutine")
        self.statements += [statement for statement in inner if isinstance(statement, Let)]
        return [statement for statement in inner if isinstance(statement, Operation)]

    def powered(self, gates: list[Operation], exponent: Expression) -> list[Operation]:
        is_whole = not is_known(exponent) or exponent == int(exponent)
        if is_whole and len(gates) == 1 and len(getattr(GATES.get(gates[0].name), "angles", ())) == 1:
            return [gates[0]._replace(parameters=(apply("*", gates[0].parameters[0], exponent),))]
        if not is_known(exponent):
            raise BridgeError("pow with a run-time exponent takes only a rotation", fix="write a loop")
        if not is_whole:
            return _root(gates, exponent)
        self.spend(len(gates) * (count := abs(int(exponent))))
        return (gates if exponent > 0 else inverted(gates)) * (count if gates else 0)

    def finish(self, qubits: int, registers: Mapping[str, Sequence[Expression]]) -> ImportedCircuit:
        slots = {name: slot for name, (slot, _, _) in self.inputs.items()}
        run = ext.Sealed(functools.partial(statements.run, self.statements, slots, registers))
        types = {name: (shape, dtype) for name, (_, shape, dtype) in self.inputs.items()}
        return ImportedCircuit(qubits, types, self._measures, lambda q, given: run.value(q, given))


_NOT_UNITARY = ("reset", "prepare", "kraus")


def inverted(gates: Sequence[Operation]) -> list[Operation]:
    return [gate._replace(adjoint=not gate.adjoint) for gate in reversed(gates)]


def controlled(gates: Sequence[Operation], controls: Sequence[Any], values: Sequence[bool]) -> list[Operation]:
    flips = [Operation("x", (wire,)) for wire, value in zip(controls, values, strict=True) if not value]
    return [*flips, *(gate._replace(controls=(*controls, *gate.controls)) for gate in gates), *flips]


def _root(gates: Sequence[Operation], exponent: float) -> list[Operation]:
    """A fractional power, with each eigenvalue's angle taken from above -π to π."""
    import scipy.linalg  # It is slow to import.

    wires = list(dict.fromkeys(wire for gate in gates for wire in (*gate.wires, *gate.controls)))
    if len(wires) > _MAX_ROOT_WIRES or not all(is_known(x) for gate in gates for x in gate.parameters):
        cause = f"pow with a fraction takes only a gate with known parameters, on at most {_MAX_ROOT_WIRES} qubits"
        raise BridgeError(cause, fix="scale the gate's angle instead")
    count = max(len(wires), 1)
    q = functions.prepare(functions.alloc(count, batch=2**count), torch.eye(2**count).double(), range(count))
    for gate in gates:
        own, controls = (tuple(map(wires.index, part)) for part in (gate.wires, gate.controls))
        q = statements.operate(q, gate._replace(wires=own, controls=controls), {})
    diagonal, basis = scipy.linalg.schur(functions.state(q).numpy().T, output="complex")
    angles = math.pi - (math.pi - np.angle(diagonal.diagonal()) + 1e-12) % math.tau + 1e-12
    if not wires:
        return [Operation("gphase", (), (float(angles[0] * exponent),))]
    return [Operation("unitary", tuple(wires), (((basis * np.exp(1j * exponent * angles)) @ basis.conj().T).tolist(),))]
