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
from dialects.quantum.simulators.schedule import COLUMNS, ENTRIES, FAMILY, KIND, MATRIX, host_entries
from dialects.quantum.simulators.simulator import Tensor
from dialects.quantum.simulators.statevector.native import angles
from dialects.quantum.simulators.statevector.native.simulator import NativeSimulator
from dialects.quantum.simulators.steps import Kind, MatrixFamily, family_of, kind_of, template

_NO_ANGLE = -1
_SKIPPED = [Kind.SKIPPED if column == KIND else 0 for column in COLUMNS]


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
    places = np.where(
        chosen[:, -1] == _NO_ANGLE, _NO_ANGLE, np.repeat(table.first_angles[::direction], lengths) + chosen[:, -1]
    )
    return chosen[:, :-1], places, list(matrices)


def _padded_table(rows: np.ndarray, filler: Any, *, is_costly: bool = False) -> Tensor:
    padding = np.full((hlo.padded_size(len(rows), is_costly=is_costly) - len(rows), rows.shape[1]), filler, rows.dtype)
    return hlo.table(np.concatenate([rows, padding]))


class TableSchedule:
    """A `Schedule` for the steps of a table. Its matrices are the known ones, and then those of each operand.

    If it is `for_angles_only`, it skips the steps before the first whose angle is in an operand.
    """

    def __init__(
        self,
        held: PendingRegister,
        shared: Tensor,
        batched: Tensor,
        table: str,
        controls: Sequence[int],
        adjoint: bool,
        *,
        for_angles_only: bool = False,
    ) -> None:
        if not isinstance(simulator := held.build(), NativeSimulator):
            raise BridgeError("a table of gates runs only on the cpu target", fix="use the program's hybrid stage")
        self.simulator, copies = simulator, held.layout.copies
        found, (rows, places, matrices) = Table.parse(table), _steps(table, tuple(controls), adjoint)
        parts = [
            host_entries([getattr(matrix, name) for matrix in matrices]) for name in ("constant", "cosine", "sine")
        ]
        rates, numbers, rows = (
            np.array([[matrix.rate] for matrix in matrices]).reshape(-1, 1),
            rows[:, MATRIX],
            rows.copy(),
        )
        # `_NO_ANGLE` reads the entry that is appended.
        sources, positions = np.append(found.sources, _NO_ANGLE)[places], np.append(found.positions, 0)[places]
        padded = functools.partial(_padded_table, is_costly=copies > 1)

        is_known = sources == Source.NUMBERS
        scaled = found.numbers[positions[is_known], None] * rates[numbers[is_known]]
        constant, cosine, sine = (part[numbers[is_known]] for part in parts)
        self.shared = padded(np.concatenate([parts[0], constant + np.cos(scaled) * cosine + np.sin(scaled) * sine]), 0)
        self.batched = hlo.full((copies, 0, ENTRIES), 0, torch.float64)
        rows[is_known, MATRIX], rows[is_known, FAMILY] = len(matrices) + np.arange(len(scaled)), MatrixFamily.FIXED

        catalogue, count = _padded_table(np.hstack([*parts, rates]), 0), self.shared.type.shape[0]
        self._angles = {Source.SHARED: hlo.unsqueeze(shared, 1), Source.BATCHED: batched}
        self._uses: dict[Source, tuple[list[Tensor], int]] = {}
        """For each operand that is used, what the kernels take first, and the number of its first matrix."""
        for source, operand in self._angles.items():
            if (is_there := sources == source).any():
                uses = padded(np.stack([positions[is_there], numbers[is_there]], 1), -1)
                self._uses[source] = [operand, uses, catalogue], count
                rows[is_there, MATRIX], count = count + np.arange(is_there.sum()), count + uses.type.shape[0]
        if Source.SHARED in self._uses:
            self.shared = self._matrices(Source.SHARED, self.shared)
        if Source.BATCHED in self._uses:
            self.batched = self._matrices(Source.BATCHED, hlo.full((0, ENTRIES), 0, torch.float64), copies)
        if for_angles_only:
            rows[np.cumsum(sources >= Source.SHARED) == 0, KIND] = Kind.SKIPPED
        self.table, self.cotangents_shape = padded(rows, _SKIPPED), (copies, count, ENTRIES)

    def _matrices(self, source: Source, known: Tensor, *copies: int) -> Tensor:
        operands = self._uses[source][0]
        shape = *copies, known.type.shape[0] + operands[1].type.shape[0], ENTRIES
        return self.simulator.call_on_angles(angles.matrices, [*operands, known], shape)

    def gradient(self, source: Source, cotangents: Tensor) -> Tensor:
        """From a cotangent for each copy and matrix, that of one of the op's two operands."""
        shape = self._angles[source].shape
        if source not in self._uses:
            return hlo.full(shape, 0, torch.float64)
        operands, start = self._uses[source]
        return self.simulator.call_on_angles(angles.gradients, [*operands, cotangents, hlo.constant(start)], shape)


@rule("gates")
def _gates(ctx: LoweringContext, q: PendingRegister, **arguments: Any) -> PendingRegister:
    schedule: Any = TableSchedule(q, **arguments)
    schedule.simulator.apply(schedule, before_readout=False)
    q.is_flushed = False
    return q


@rule("gates_backward")
def _gates_backward(ctx: LoweringContext, pair: PendingRegister, **arguments: Any) -> list[Any]:
    schedule: Any = TableSchedule(pair, for_angles_only=not any(ctx.op.results[0].uses), **arguments)
    cotangents = schedule.simulator.unapply(schedule)
    return [pair, schedule.gradient(Source.SHARED, cotangents), schedule.gradient(Source.BATCHED, cotangents)]
