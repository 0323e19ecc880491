"""A run of steps as data: a table of integers, and their matrices computed all at once.

The IR for a run then has the same few ops however many gates it holds.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import torch

from bridge import ext, hlo
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.matrices import GateMatrix, fixed
from dialects.quantum.simulators.steps import Kind, Step

COLUMNS = KIND, TARGET, CONTROLS, MATRIX, FAMILY = range(5)
"""A row of the table. The controls are a mask with bit w for wire w."""
ENTRIES = 8
"""A matrix is its four entries, row by row, each as its real and imaginary part. One of 4×4 counts as four."""

_MAX_SOURCE_SIZE = 1 << 16
_MAX_SELECTED = 8  # XLA fuses so many choices into one step.


def integer_table(rows: Sequence[Sequence[Wire]], width: int) -> hlo.Tensor:
    """Entries must not be negative. Some may be known only at run time."""
    late = [entry for row in rows for entry in row if isinstance(entry, hlo.Tensor)]
    places = {id(entry): -1 - k for k, entry in enumerate(late)}
    codes = np.array([[places.get(id(entry), entry) for entry in row] for row in rows], np.int64).reshape(-1, width)
    table = hlo.constant(codes)
    if not late:
        return table
    if len(late) > _MAX_SELECTED:
        return hlo.select(table < 0, hlo.gather(hlo.stack(late), [hlo.constant(np.maximum(-1 - codes, 0))]), table)
    for entry in late:
        table = hlo.select(hlo.constant(codes == places[id(entry)]), entry, table)
    return table


def wire_mask(wires: Sequence[Wire]) -> Wire:
    return sum(1 << wire for wire in wires)


def _origin(angle: hlo.Tensor) -> tuple[hlo.Tensor, int]:
    """The tensor that a scalar was picked from, and its flat position there."""
    position = 0
    while (op := ext.producer(angle.value)) is not None and op.name in ("stablehlo.reshape", "stablehlo.slice"):
        source = hlo.Tensor(op.operands[0])
        if int(np.prod(source.type.shape)) > _MAX_SOURCE_SIZE:
            break
        if op.name == "stablehlo.slice":
            starts, strides = (np.array(list(op.attributes[key])) for key in ("start_indices", "strides"))
            index = starts + strides * np.unravel_index(position, angle.type.shape)
            position = int(np.ravel_multi_index(tuple(index), source.type.shape))
        angle = source
    return angle, position


def _gathered(angles: Sequence[hlo.Tensor]) -> hlo.Tensor:
    """Scalars as one vector, read straight from the tensors that they were picked from."""
    starts: dict[ext.ir.Value, int] = {}
    parts, positions, total = [], [], 0
    for source, position in map(_origin, angles):
        if source.value not in starts:
            starts[source.value], size = total, int(np.prod(source.type.shape))
            parts.append(hlo.reshape(hlo.convert(source, torch.float64), [size]))
            total += size
        positions.append(starts[source.value] + position)
    joined = hlo.concatenate(parts)
    return joined if positions == list(range(total)) else hlo.gather(joined, [hlo.constant(positions)])


def host_entries(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Complex matrices as rows of ENTRIES."""
    flat = np.concatenate([np.zeros(0, np.complex128), *(matrix.ravel() for matrix in matrices)])
    return flat.view(np.float64).reshape(-1, ENTRIES)


def _entries(matrices: Sequence[np.ndarray]) -> hlo.Tensor:
    return hlo.constant(host_entries(matrices))


def real_entries(matrix: hlo.Tensor) -> hlo.Tensor:
    """Shape (..., 2, 2) as (..., 1, ENTRIES), or (..., 4, 4) as (..., 4, ENTRIES)."""
    exact = hlo.convert(matrix, torch.complex128)
    parts = hlo.stack([hlo.unary("real", exact), hlo.unary("imag", exact)], exact.ndim)
    return hlo.reshape(parts, (*exact.shape[:-2], exact.type.shape[-1] ** 2 // 4, ENTRIES))


def complex_entries(entries: hlo.Tensor) -> hlo.Tensor:
    """Shape (..., ENTRIES) as (..., 2, 2)."""
    parts = hlo.reshape(entries, (*entries.shape[:-1], 2, 2, 2))
    return hlo.make_complex(hlo.pick(parts, parts.ndim - 1, 0), hlo.pick(parts, parts.ndim - 1, 1))


@dataclasses.dataclass
class _Group:
    """The steps whose matrices have one batch shape, in the order of their rows: rotations, then given matrices."""

    batch: tuple[int, ...]
    rotations: list[Step] = dataclasses.field(default_factory=list)
    given: list[Step] = dataclasses.field(default_factory=list)

    def _parts(self, name: str) -> hlo.Tensor:
        return _entries([getattr(step.matrix, name) for step in self.rotations])

    @functools.cached_property
    def _rates(self) -> hlo.Tensor:
        return hlo.constant([step.matrix.rate for step in self.rotations if step.matrix])

    @functools.cached_property
    def _waves(self) -> tuple[hlo.Tensor, hlo.Tensor]:
        angles = [step.parameter for step in self.rotations if step.parameter is not None]
        joined = hlo.stack([hlo.convert(a, torch.float64) for a in angles], 1) if self.batch else _gathered(angles)
        cosine, sine = (
            hlo.unsqueeze(hlo.unary(name, joined * self._rates), joined.ndim) for name in ("cosine", "sine")
        )
        return cosine, sine

    def matrices(self) -> list[hlo.Tensor]:
        parts = [real_entries(step.parameter) for step in self.given if step.parameter is not None]
        if self.rotations:
            cosine, sine = self._waves
            parts.insert(0, self._parts("constant") + cosine * self._parts("cosine") + sine * self._parts("sine"))
        return parts

    def gradients(self, cotangents: hlo.Tensor) -> dict[Step, hlo.Tensor]:
        """From the cotangents of the matrices, that of each step's parameter."""
        rows, count = len(self.batch), len(self.rotations)
        found = {step: complex_entries(hlo.pick(cotangents, rows, count + k)) for k, step in enumerate(self.given)}
        if self.rotations:
            cosine, sine = self._waves
            slopes = cosine * self._parts("sine") - sine * self._parts("cosine")
            angles = hlo.reduce("add", hlo.narrow(cotangents, rows, 0, count) * slopes, [rows + 1]) * self._rates
            found |= {step: hlo.pick(angles, rows, k) for k, step in enumerate(self.rotations)}
        return found


def _known(step: Step, folding: bool) -> GateMatrix | None:
    """The step as a fixed matrix, if it is one."""
    if step.parameter is None:
        return step.matrix
    if not folding or step.parameter.ndim > (0 if step.matrix else 2):
        return None
    value = hlo.constant_value(step.parameter)
    return None if value is None else fixed(step.matrix.at(float(value)) if step.matrix else np.asarray(value))


def _kind(step: Step) -> Wire:
    kind = int(step.kind)
    return kind if step.condition is None else hlo.select(step.condition, hlo.constant(kind), int(Kind.SKIPPED))


class Schedule:
    """`table` has a row for each step. Its MATRIX counts through `shared`, of shape (rows, ENTRIES), and then through
    `batched`, of shape (copies, rows, ENTRIES). With `folding`, constant angles and matrices are worked out here."""

    def __init__(self, steps: Sequence[Step], copies: int, *, folding: bool = True) -> None:
        self.count = len(steps)
        self._groups = shared, batched = _Group(()), _Group((copies,))
        constants: dict[GateMatrix, list[Step]] = {}
        for step in steps:
            if (known := _known(step, folding)) is not None:
                constants.setdefault(known, []).append(step)
            elif step.parameter is not None:
                group = batched if step.parameter.ndim > (0 if step.matrix else 2) else shared
                (group.rotations if step.matrix else group.given).append(step)
        varying = [*shared.rotations, *shared.given, *batched.rotations, *batched.given]
        rows: dict[Step, int] = {}
        row = 0
        for users in (*constants.values(), *([step] for step in varying)):
            rows |= dict.fromkeys(users, row)
            row += 4 if users[0].kind is Kind.TWO_WIRES else 1
        self._first_varying = rows[varying[0]] if varying else row
        self.table = integer_table(
            [(_kind(s), s.target, wire_mask(s.controls), rows[s], int(s.family)) for s in steps], len(COLUMNS)
        )
        self.shared = hlo.concatenate([_entries([matrix.constant for matrix in constants]), *shared.matrices()])
        self.batched = hlo.concatenate(batched.matrices() or [hlo.full((copies, 0, ENTRIES), 0, torch.float64)], 1)
        self.cotangents_shape = (copies, self.shared.shape[0] + self.batched.shape[1], ENTRIES)

    def gradients(self, cotangents: hlo.Tensor) -> dict[Step, hlo.Tensor]:
        """From a cotangent for each copy and matrix, that of each step's parameter."""
        shared, batched = self._groups
        split = self.shared.shape[0]
        summed = hlo.reduce("add", hlo.narrow(cotangents, 1, self._first_varying, split - self._first_varying), [0])
        return shared.gradients(summed) | batched.gradients(hlo.narrow(cotangents, 1, split, self.batched.shape[1]))
