"""Lowering `quantum.gates` and its backward op. The work for each gate is done on arrays, and none of it is in the IR.

All that depends on the gates is in padded `hlo.table`s, so XLA sees one program for many circuits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, hlo
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.matrices import GateMatrix
from dialects.quantum.ir.tables import Source, Table
from dialects.quantum.simulators.lowering import LoweringContext, PendingRegister, rule
from dialects.quantum.simulators.schedule import COLUMNS, ENTRIES, FAMILY, KIND, MATRIX, PARTS, Rotations, host_entries
from dialects.quantum.simulators.simulator import Simulator, Tensor
from dialects.quantum.simulators.steps import Kind, MatrixFamily, family_of, kind_of, template

_NO_ANGLE = -1


@functools.lru_cache(2)  # The backward program has the forward one's steps.
def _steps(text: str, controls: tuple[int, ...], adjoint: bool) -> tuple[np.ndarray, np.ndarray, list[GateMatrix]]:
    """A row for each step, the place of its angle among the table's, and the matrices that MATRIX counts through."""
    table, matrices = Table.parse(text), dict[GateMatrix, int]()
    rows, counts = [], []
    for gate in table.gates:
        name, word, own, given, flag = gate.modified(controls, adjoint)
        wires, names = (*own, *given), angle_names(name)
        counts.append(len(steps := template(name, word, len(own), len(given), flag)))
        for target, others, matrix, angle in steps:
            mask, number = sum([1 << wires[k] for k in others]), matrices.setdefault(matrix, len(matrices))
            varying = (family_of(matrix), names.index(angle)) if angle else (MatrixFamily.FIXED, _NO_ANGLE)
            rows.append((kind_of(matrix, len(others)), wires[target], mask, number, *varying))
    direction = -1 if adjoint else 1
    order, sizes = table.order[::direction], np.array(counts, np.int64)
    lengths = sizes[order]
    shifts = np.repeat(np.cumsum(sizes)[order] - np.cumsum(lengths), lengths)
    chosen = np.array(rows, np.int64).reshape(-1, len(COLUMNS) + 1)[shifts + np.arange(len(shifts))]
    angles = np.where(
        chosen[:, -1] == _NO_ANGLE, _NO_ANGLE, np.repeat(table.first_angles[::direction], lengths) + chosen[:, -1]
    )
    return chosen[:, :-1], angles, list(matrices)


def _padded(rows: np.ndarray, size: int, filler: Any = 0) -> np.ndarray:
    return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), filler, rows.dtype)])


class _Varying:
    """The matrices of the steps whose angles are rows of one operand."""

    def __init__(self, operand: Tensor, positions: np.ndarray, parts: np.ndarray, rates: np.ndarray, size: int) -> None:
        self._operand, self.size = operand, size
        if size:
            self._positions = hlo.table(_padded(positions, size, positions[0]))
            joined = hlo.table(np.stack([_padded(part, size) for part in parts]))
            angles = self._flipped(hlo.gather(operand, [self._positions]))
            self._rotations = Rotations(
                angles, hlo.table(_padded(rates, size)), *(hlo.pick(joined, 0, k) for k in range(len(PARTS)))
            )

    @staticmethod
    def _flipped(x: Tensor) -> Tensor:
        return hlo.transpose(x, [1, 0]) if x.ndim > 1 else x

    def matrices(self) -> Tensor:
        empty = (*self._operand.shape[1:], 0, ENTRIES)
        return self._rotations.matrices() if self.size else hlo.full(empty, 0, torch.float64)

    def gradient(self, cotangents: Tensor) -> Tensor:
        """From the cotangents of the matrices, that of the operand."""
        zeros = hlo.full(self._operand.shape, 0, torch.float64)
        if not self.size:
            return zeros
        return hlo.scatter(
            zeros, [self._positions], self._flipped(self._rotations.gradients(cotangents)), lambda a, b: a + b
        )


class TableSchedule:
    """A `Schedule` for the steps of a table."""

    def __init__(
        self, copies: int, shared: Tensor, batched: Tensor, table: str, controls: Sequence[int], adjoint: bool
    ) -> None:
        found, (rows, angles, matrices) = Table.parse(table), _steps(table, tuple(controls), adjoint)
        parts = np.stack([host_entries([getattr(matrix, name) for matrix in matrices]) for name in PARTS])
        rates, numbers, rows = np.array([matrix.rate for matrix in matrices]), rows[:, MATRIX], rows.copy()
        # `_NO_ANGLE` reads the entry that is appended.
        sources, positions = np.append(found.sources, _NO_ANGLE)[angles], np.append(found.positions, 0)[angles]
        padded_size = functools.partial(hlo.padded_size, is_costly=copies > 1)

        is_known = sources == Source.NUMBERS
        scaled = (found.numbers[positions[is_known]] * rates[numbers[is_known]])[:, None]
        constant, cosine, sine = parts[:, numbers[is_known]]
        known = np.concatenate([parts[0], constant + np.cos(scaled) * cosine + np.sin(scaled) * sine])
        rows[is_known, MATRIX], rows[is_known, FAMILY] = len(matrices) + np.arange(len(scaled)), MatrixFamily.FIXED
        self._first_varying = count = padded_size(len(known))
        self._groups = []
        for source, operand in ((Source.SHARED, shared), (Source.BATCHED, batched)):
            is_there = sources == source
            used = numbers[is_there]
            rows[is_there, MATRIX] = count + np.arange(len(used))
            self._groups.append(
                _Varying(operand, positions[is_there], parts[:, used], rates[used], padded_size(len(used)))
            )
            count += self._groups[-1].size
        steps = _padded(rows, padded_size(len(rows)))
        steps[len(rows) :, KIND] = Kind.SKIPPED
        self.table, self.cotangents_shape = hlo.table(steps), (copies, count, ENTRIES)
        self.shared = hlo.concatenate([hlo.table(_padded(known, self._first_varying)), self._groups[0].matrices()])
        self.batched = self._groups[1].matrices()

    def gradients(self, cotangents: Tensor) -> list[Tensor]:
        """From a cotangent for each copy and matrix, those of the op's two operands."""
        (shared, batched), start = self._groups, self._first_varying
        summed = hlo.reduce("add", hlo.narrow(cotangents, 1, start, shared.size), [0])
        return [shared.gradient(summed), batched.gradient(hlo.narrow(cotangents, 1, start + shared.size, batched.size))]


def _prepared(held: PendingRegister, arguments: dict[str, Any]) -> tuple[Simulator, Any]:
    if not held.simulator.takes_tables:
        raise BridgeError("a table of gates runs only on the cpu target", fix="use the hybrid stage of the program")
    return held.build(), TableSchedule(held.layout.copies, **arguments)


@rule("gates")
def _gates(ctx: LoweringContext, q: PendingRegister, **arguments: Any) -> PendingRegister:
    simulator, schedule = _prepared(q, arguments)
    simulator.apply(schedule, before_readout=False)
    q.is_flushed = False
    return q


@rule("gates_backward")
def _gates_backward(ctx: LoweringContext, pair: PendingRegister, **arguments: Any) -> list[Any]:
    simulator, schedule = _prepared(pair, arguments)
    return [pair, *schedule.gradients(simulator.unapply(schedule))]
