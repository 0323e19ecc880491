"""A mixed register on a simulator of pure ones: its density matrix, row by row, is a state of twice the wires."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridge import hlo
from bridge.ext import ir
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators.schedule import integer_table
from dialects.quantum.simulators.simulator import Pauli, Simulator, Tensor
from dialects.quantum.simulators.steps import Step


class DensitySimulator:
    """The forward half of a `Simulator`. Gradients of a mixed register come from the ops' formulas."""

    halves = 1

    def __init__(self, layout: Layout, make: Callable[[Layout, int], Simulator]) -> None:
        self.layout, self._pure = layout, make(Layout(2 * layout.qubits, layout.dtype, layout.batch), 1)
        self.max_controls, self.supports_conditions = self._pure.max_controls, self._pure.supports_conditions

    def __copy__(self) -> DensitySimulator:
        twin = object.__new__(DensitySimulator)
        vars(twin).update(vars(self), _pure=copy.copy(self._pure))
        return twin

    @property
    def storage(self) -> Tensor:
        return self._pure.storage

    @storage.setter
    def storage(self, value: Tensor) -> None:
        self._pure.storage = value

    @property
    def storage_type(self) -> ir.Type:
        return self._pure.storage_type

    def allocate(self) -> None:
        self._pure.allocate()

    def read(self) -> Tensor:
        return self._pure.read()

    def write(self, entries: Tensor) -> None:
        self._pure.write(entries)

    def _columns(self, wires: Sequence[Wire]) -> list[Wire]:
        return [wire + self.layout.qubits for wire in wires]

    def _on_columns(self, step: Step) -> Step:
        target, *controls = self._columns([step.target, *step.controls])
        given: Any = step.parameter
        change = {"matrix": step.matrix.conjugate} if step.matrix else {"parameter": hlo.conjugate(given)}
        return dataclasses.replace(step, target=target, controls=tuple(controls), **change)

    def run(self, steps: Sequence[Step], *, before_readout: bool) -> None:
        both = [x for step in steps for x in ([step] if step.is_channel else [step, self._on_columns(step)])]
        self._pure.run(both, before_readout=before_readout)

    def can_defer(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> bool:
        return self._pure.can_defer(matrix, wires, controls)

    def apply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> None:
        self._pure.apply_isometry(matrix, wires, controls)
        self._pure.apply_isometry(hlo.conjugate(matrix), self._columns(wires), self._columns(controls))

    def channel_step(self, superoperator: Tensor, wires: Sequence[Wire]) -> Step | None:
        """The step that applies a channel, if it can be one. Otherwise it goes to `apply_channel`."""
        target, *others = both = [*wires, *self._columns(wires)]
        is_step = self.can_defer(superoperator, both, [])
        matrix = hlo.pick(superoperator, 0, 0) if superoperator.shape[0] == 1 else superoperator
        return Step(target, tuple(others), None, matrix, is_channel=True) if is_step else None

    def apply_channel(self, superoperator: Tensor, wires: Sequence[Wire]) -> None:
        self._pure.apply_isometry(superoperator, [*wires, *self._columns(wires)], [])

    def _entries(self, flips: np.ndarray) -> Tensor:
        """Shape (flips, rows, copies): the entry of each row in the column `row ^ flip`."""
        rows = hlo.iota((len(flips), 2**self.layout.qubits), 1)
        places = rows << self.layout.qubits | (rows ^ hlo.constant(flips[:, None]))
        return hlo.convert(hlo.gather(hlo.transpose(self.read(), [1, 0]), [places]), torch.complex128)

    def _bit(self, wire: Wire) -> Tensor:
        return (hlo.iota([2**self.layout.qubits]) >> (self.layout.qubits - 1 - wire)) & 1

    def paulis(self, terms: Sequence[Pauli]) -> Tensor:
        qubits = self.layout.qubits
        flips = np.array([int(f"{term.flips:0{qubits}b}"[::-1], 2) for term in terms])
        ones = sum(self._bit(wire) << wire for wire in range(qubits))
        odd = hlo.unary("popcnt", integer_table([(term.signs,) for term in terms], 1) & ones) & 1
        signed = self._entries(flips) * hlo.unsqueeze(hlo.convert(1 - 2 * odd, torch.complex128), 2)
        turns = hlo.constant(np.array([[1j**term.ys] for term in terms], complex))
        return hlo.transpose(hlo.unary("real", hlo.reduce("add", signed, [1]) * turns), [1, 0])

    def probabilities(self, wires: Sequence[Wire]) -> Tensor:
        diagonal = hlo.binary("maximum", hlo.unary("real", hlo.pick(self._entries(np.zeros(1, int)), 0, 0)), 0.0)
        outcomes: Any = sum(self._bit(wire) << place for place, wire in enumerate(reversed(wires)))
        zeros = hlo.full((2 ** len(wires), self.layout.copies), 0, torch.float64)
        return hlo.transpose(hlo.scatter(zeros, [outcomes], diagonal, lambda a, b: a + b), [1, 0])
