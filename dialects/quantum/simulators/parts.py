"""Small circuits that stand for a large one, and running them on the dense simulators."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import hlo
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.circuits import Circuit, Output
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators.angles import Angles, rows_of, summed_rows
from dialects.quantum.simulators.lowering import PendingRegister, SimulatorClass
from dialects.quantum.simulators.simulator import Pauli, Tensor
from dialects.quantum.simulators.steps import Step, steps_of


class Part(NamedTuple):
    """One or more circuits, its members, that differ only in their angles.

    Their outputs have the shape (outputs × members, copies), with an output's members together.
    """

    qubits: int
    gates: Sequence[Placed]
    outputs: Sequence[Output]
    uses: np.ndarray
    """For each angle and member, its number among the parameters of the whole circuit."""

    @property
    def members(self) -> int:
        return self.uses.shape[1]

    @property
    def rows(self) -> int:
        return len(self.outputs) * self.members


def whole(circuit: Circuit, angles: Angles) -> Part:
    return Part(circuit.layout.qubits, circuit.gates, circuit.outputs, np.arange(len(angles.positions))[:, None])


def _parameters(part: Part, angles: Angles) -> list[Tensor]:
    """A tensor for each angle: a scalar, or a vector over the members and their copies."""
    positions = angles.positions[part.uses]
    is_shared = (positions == positions[:, :1]).all(1) & (positions[:, 0] >= 0)
    shared, count = angles.shared(positions[is_shared, 0]), int((~is_shared).sum())
    varying = hlo.reshape(angles.rows(positions[~is_shared].ravel()), (count, part.members * angles.copies))
    rows = itertools.count(), itertools.count()
    return [hlo.pick(shared if flag else varying, 0, next(rows[flag])) for flag in is_shared.tolist()]


def _steps(gates: Sequence[Placed], parameters: Sequence[Tensor]) -> list[Step]:
    given = iter(parameters)
    return [
        step
        for gate in gates
        for step in steps_of(gate.name, gate._asdict() | {key: next(given) for key in angle_names(gate.name)})
    ]


def run_densely(make: SimulatorClass, dtype: torch.dtype, part: Part, angles: Angles, cotangent: Tensor | None) -> Any:
    """The part's outputs; or with their cotangent, nothing but gradients that are added to `angles`."""
    layout = Layout(part.qubits, dtype, (count := part.members * angles.copies,))
    owners, flips, signs, weights = zip(
        *((k, *term) for k, output in enumerate(part.outputs) for term in output), strict=True
    )
    terms, factors = list(map(_pauli, flips, signs)), hlo.constant(np.array(weights)[:, None])
    parameters = _parameters(part, angles)
    q = PendingRegister(make(layout, 1), _steps(part.gates, parameters))
    q.simulator.allocate()
    steps = list(q.steps)
    if cotangent is None:
        values = hlo.transpose(q.flushed().paulis(terms), [1, 0]) * factors
        return hlo.reshape(summed_rows(len(part.outputs), np.array(owners), values), (part.rows, angles.copies))
    pair = make(layout, 2)
    pair.allocate()
    pair.write(q.flushed().read())
    scales = rows_of(hlo.reshape(cotangent, (len(part.outputs), count)), np.array(owners)) * factors
    pair.add_paulis(terms, hlo.transpose(2 * scales, [1, 0]))
    numbers = {id(parameter): k for k, parameter in enumerate(parameters)}
    found = [(numbers[id(step.parameter)], slope) for step, slope in (pair.undo(steps) if steps else {}).items()]
    for rank, width in ((0, 1), (1, part.members)):
        if slopes := [(k, slope) for k, slope in found if slope.ndim == rank]:
            positions = angles.positions[part.uses[[k for k, _ in slopes], :width]].ravel()
            rows = hlo.reshape(hlo.stack([x for _, x in slopes]), (len(positions), angles.copies if rank else 1))
            angles.add_gradients(positions, rows)
    return None


def _pauli(flips: int, signs: int) -> Pauli:
    return Pauli(flips, signs, (flips & signs).bit_count())
