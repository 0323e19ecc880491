"""A run of gates as one op, `quantum.gates`, whose table says which gates and where each one's angles are."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import BridgeError
from dialects.quantum.ir import validation
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.gates import GATES, WORD_GATES
from dialects.quantum.ir.register import Layout

MAX_CONTROLS = 3
"""On any step of a gate in a table. A gate that needs more stays an op of its own."""


class Source(enum.IntEnum):
    """Where an angle is: among the table's own numbers, or in one of the op's two operands."""

    NUMBERS = 0
    SHARED = 1
    BATCHED = 2


class Placed(NamedTuple):
    """A gate, with all its arguments but the register and the angles."""

    name: str
    word: str | None
    wires: tuple[int, ...]
    controls: tuple[int, ...]
    adjoint: bool

    def modified(self, controls: Sequence[int], adjoint: bool) -> Placed:
        return self._replace(controls=(*controls, *self.controls), adjoint=self.adjoint != adjoint)

    @property
    def fits_table(self) -> bool:
        moved = len(self.wires) if self.word is None else 2 * self.word.count("+") or 1
        return len(self.controls) + moved - 1 <= MAX_CONTROLS


@dataclasses.dataclass(frozen=True)
class Table:
    """`order` has a position in `gates` for each gate of the run. Each of their angles has a source and a position."""

    gates: Sequence[Placed]
    order: np.ndarray
    sources: np.ndarray
    positions: np.ndarray
    numbers: np.ndarray

    def text(self) -> str:
        arrays = (self.order, self.sources, self.positions, self.numbers)
        return json.dumps([self.gates, *(array.tolist() for array in arrays)], separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(8)
    def parse(text: str) -> Table:
        gates, *integers, numbers = json.loads(text)
        placed = [
            Placed(name, word, tuple(wires), tuple(controls), flag) for name, word, wires, controls, flag in gates
        ]
        order, sources, positions = (np.array(array, np.int64).reshape(-1) for array in integers)
        return Table(placed, order, sources, positions, np.array(numbers, np.float64).reshape(-1))

    @functools.cached_property
    def angle_counts(self) -> np.ndarray:
        """How many angles each gate of the run has."""
        return np.array([len(angle_names(gate.name)) for gate in self.gates], np.int64)[self.order]

    @functools.cached_property
    def first_angles(self) -> np.ndarray:
        return np.cumsum(self.angle_counts) - self.angle_counts

    @functools.cached_property
    def wires(self) -> list[int]:
        """All that its gates touch."""
        return sorted({wire for gate in self.gates for wire in (*gate.wires, *gate.controls)})

    def only(self, is_kept: np.ndarray) -> Table:
        """The table of some of its gates."""
        angles = np.repeat(is_kept, self.angle_counts)
        return Table(self.gates, self.order[is_kept], self.sources[angles], self.positions[angles], self.numbers)

    @functools.cached_property
    def is_well_formed(self) -> bool:
        """The kernels trust a table, and its text may have been typed by hand."""
        if not (all(map(is_well_formed, self.gates)) and _are_below(self.order, len(self.gates))):
            return False
        has_angles = len(self.sources) == len(self.positions) == self.angle_counts.sum()
        return has_angles and _are_below(self.sources, len(Source))


def _are_below(positions: np.ndarray, limits: Any) -> bool:
    return bool(((positions >= 0) & (positions < limits)).all())


def is_well_formed(gate: Placed) -> bool:
    wires = (*gate.wires, *gate.controls)
    if not gate.wires or len(set(wires)) < len(wires) or set(map(type, wires)) != {int}:
        return False
    if gate.name in WORD_GATES:
        return len(gate.word or "") == len(gate.wires) and WORD_GATES[gate.name].is_word(gate.word or "")
    return gate.word is None and gate.name in GATES and GATES[gate.name].wire_count == len(gate.wires)


def check_table(
    layout: Layout, shared: torch.Tensor, batched: torch.Tensor, table: str, controls: Sequence[Any]
) -> None:
    """Raise unless these are the arguments of a `quantum.gates`. `batched` has a row for each angle."""
    found, shapes = Table.parse(table), [(*shared.shape, shared.dtype), (*batched.shape, batched.dtype)]
    if shapes != [(len(shared), torch.float64), (len(batched), layout.copies, torch.float64)]:
        raise BridgeError("the angles of a table are a vector and a matrix with a column for each copy, in float64")
    limits = np.array([len(found.numbers), len(shared), len(batched)])
    if not (found.is_well_formed and _are_below(found.positions, limits[found.sources])):
        raise BridgeError("the table is malformed")
    validation.wires(layout, [*controls, *found.wires])
    is_narrow = all((gate.modified(controls, False) if controls else gate).fits_table for gate in found.gates)
    if layout.is_mixed or not is_narrow or not all(type(wire) is int for wire in controls):
        raise BridgeError(f"a table is for a pure register, and for at most {MAX_CONTROLS} fixed controls")
