"""What the lowering needs of a simulator. There are two: StableHLO alone, and the native kernels."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from bridge import hlo
from bridge.ext import ir
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators.schedule import Schedule, complex_entries, real_entries
from dialects.quantum.simulators.steps import Step

Tensor = hlo.Tensor
STATE, COTANGENT = 0, 1
"""The halves of a pair. A register has only the first."""


def conjugate_transpose(matrix: Tensor) -> Tensor:
    return hlo.conjugate(hlo.transpose(matrix, [*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2]))


@dataclasses.dataclass(frozen=True)
class Pauli:
    """A Pauli word as masks with bit w for wire w: its X and Y letters, its Y and Z letters, and how many are Y."""

    flips: int
    signs: Wire
    ys: int

    @staticmethod
    def of(word: str, wires: Sequence[Any] | None = None) -> Pauli:
        """The word over `wires`, or over all. Those under an X or a Y are ints."""
        placed = list(zip(range(len(word)) if wires is None else wires, word, strict=True))
        flips, signs = (sum(1 << w for w, letter in placed if letter in letters) for letters in ("XY", "YZ"))
        return Pauli(flips, signs, word.count("Y"))


class Simulator(abc.ABC):
    """One register, or one pair, while its ops are being lowered. Methods build IR and update `storage`.

    Every tensor has the number of copies as its first size, with or without a batch, unless it is said to be shared.
    Wires are distinct and in range.
    """

    storage: Tensor
    max_controls: float = math.inf
    """A step with more controls than this goes to `apply_isometry`."""
    supports_conditions = False
    """Whether `apply` takes steps that have a condition."""

    def __init__(self, layout: Layout, halves: int) -> None:
        self.layout, self.halves = layout, halves

    def _pieces(self, steps: Sequence[Step]) -> list[tuple[Sequence[Step], bool]]:
        """Runs of steps, and between them the single steps that have too many controls."""
        groups = itertools.groupby(steps, lambda step: len(step.controls) > self.max_controls)
        return [
            (run, is_wide)
            for is_wide, group in groups
            for run in ([[step] for step in group] if is_wide else [list(group)])
        ]

    def _matrix(self, schedule: Schedule) -> Tensor:
        """The only matrix of a schedule, with 1 or the number of copies in front."""
        return complex_entries(schedule.shared if schedule.shared.type.shape[0] else hlo.pick(schedule.batched, 1, 0))

    def run(self, steps: Sequence[Step], *, before_readout: bool) -> None:
        pieces = self._pieces(steps)
        if not pieces or pieces[0][1]:
            pieces.insert(0, ((), False))  # Only to finish what was put off.
        for position, (run, is_wide) in enumerate(pieces):
            schedule = Schedule(run, self.layout.copies)
            if is_wide:
                self.apply_isometry(self._matrix(schedule), [run[0].target], run[0].controls)
            else:
                self.apply(schedule, before_readout=before_readout or position + 1 < len(pieces))

    def undo(self, steps: Sequence[Step]) -> dict[Step, Tensor]:
        """Take a pair back over the steps, and return the gradient of each one's parameter."""
        gradients: dict[Step, Tensor] = {}
        for run, is_wide in reversed(self._pieces(steps)):
            schedule = Schedule(run, self.layout.copies, folding=False)
            if is_wide:
                cotangents = real_entries(
                    self.unapply_isometry(self._matrix(schedule), [run[0].target], run[0].controls)
                )
            else:
                cotangents = self.unapply(schedule)
            gradients |= schedule.gradients(cotangents)
        return gradients

    @property
    @abc.abstractmethod
    def storage_type(self) -> ir.Type: ...

    @abc.abstractmethod
    def allocate(self) -> None:
        """Start in the zero state, with a zero cotangent."""

    @abc.abstractmethod
    def apply(self, schedule: Schedule, *, before_readout: bool) -> None: ...

    def can_defer(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> bool:
        """Whether this matrix on several wires can be a step. Otherwise it goes to `apply_isometry`."""
        return False

    @abc.abstractmethod
    def apply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> None:
        """`matrix` has shape (copies or 1, outcomes, columns), and takes the first `columns` outcomes of `wires`."""

    @abc.abstractmethod
    def paulis(self, terms: Sequence[Pauli], half: int = STATE) -> Tensor:
        """Re ⟨half|P|state⟩ for each term, in float64."""

    @abc.abstractmethod
    def probabilities(self, wires: Sequence[Wire]) -> Tensor:
        """In float64."""

    @abc.abstractmethod
    def read(self, half: int = STATE) -> Tensor:
        """The amplitudes."""

    @abc.abstractmethod
    def write(self, amplitudes: Tensor, half: int = STATE) -> None:
        """Replace the state, or add to the cotangent."""

    @abc.abstractmethod
    def unapply(self, schedule: Schedule) -> Tensor:
        """Apply the steps' conjugate transposes to both halves, last first. Returns the matrices' cotangents."""

    @abc.abstractmethod
    def unapply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> Tensor:
        """Undo `apply_isometry` on both halves, and return the matrix's cotangent for each copy."""

    @abc.abstractmethod
    def add_paulis(self, terms: Sequence[Pauli], weights: Tensor) -> None:
        """Add Σ weight P |state⟩ to the cotangent."""

    @abc.abstractmethod
    def add_diagonal(self, wires: Sequence[Wire], weights: Tensor) -> None:
        """Add to the cotangent each amplitude times the weight of its outcome of `wires`."""
