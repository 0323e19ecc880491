"""Every gate as a few steps: a CNOT, an X, or a 2×2 matrix on one wire under controls. Simulators run steps."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

from bridge import hlo
from dialects.quantum.ir.calls import angle_names, calls_of, expand
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.matrices import GateMatrix, X, fixed
from dialects.quantum.ir.records import Call


class Kind(enum.IntEnum):
    """How a step moves amplitudes."""

    FLIP = 0
    """X under at most one control, which only renames basis states."""
    DENSE = 1
    DIAGONAL = 2
    TWO_WIRES = 3
    SKIPPED = 4


class MatrixFamily(enum.IntEnum):
    """The family that a step's matrix varies within. A product is at least as general as its factors."""

    FIXED = 0
    PHASES = 1
    ABOUT_X = 2
    ABOUT_Y = 3
    ANY = 4
    """It need not even be unitary."""


_FAMILIES: dict[str | None, MatrixFamily] = {"X": MatrixFamily.ABOUT_X, "Y": MatrixFamily.ABOUT_Y}


def kind_of(matrix: GateMatrix, controls: int) -> Kind:
    return Kind.FLIP if matrix is X and controls < 2 else Kind.DIAGONAL if matrix.is_diagonal else Kind.DENSE


def family_of(rotation: GateMatrix) -> MatrixFamily:
    return MatrixFamily.PHASES if rotation.is_diagonal else _FAMILIES.get(rotation.axis, MatrixFamily.ANY)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`matrix` at `parameter`, an angle; or with no `matrix`, `parameter` is the matrix itself.

    Only for a simulator that `can_defer` such matrices, it may be 4×4, on the target and then on its one control.
    """

    target: Wire
    controls: tuple[Wire, ...]
    matrix: GateMatrix | None
    parameter: hlo.Tensor | None = None
    is_diagonal: bool = False
    condition: hlo.Tensor | None = None
    """Only for a simulator that `supports_conditions`."""
    is_channel: bool = False
    """Whether it acts on the entries of a density matrix, and not on each side of it."""

    @property
    def kind(self) -> Kind:
        if self.matrix is not None:
            return kind_of(self.matrix, len(self.controls))
        if self.parameter is not None and self.parameter.shape[-1] == 4:
            return Kind.TWO_WIRES
        return Kind.DIAGONAL if self.is_diagonal else Kind.DENSE

    @property
    def family(self) -> MatrixFamily:
        if self.matrix is None:
            return MatrixFamily.ANY
        return MatrixFamily.FIXED if self.parameter is None else family_of(self.matrix)


@dataclasses.dataclass(frozen=True)
class Multiple:
    """A multiple of the parameter that `key` names."""

    key: Any
    factor: float = 1.0

    def __mul__(self, factor: float) -> Multiple:
        return Multiple(self.key, self.factor * factor)

    def __neg__(self) -> Multiple:
        return self * -1.0


@functools.lru_cache(maxsize=4096)
def template(name: str, word: str | None, wires: int, controls: int, adjoint: bool) -> list[tuple[Any, ...]]:
    """Each step's target, controls, matrix and angle's name. Wires are positions in the op's, then in its controls."""
    places = {"wires": range(wires), "controls": range(wires, wires + controls), "word": word, "adjoint": adjoint}
    calls = calls_of(name, places | {key: Multiple(key) for key in angle_names(name)}, cnots_are_free=True)
    return [row for call in calls for row in _rows(call)]


@functools.lru_cache(maxsize=4096)
def _rows(whole: Call) -> list[tuple[Any, ...]]:
    rows = []
    for call in expand([whole], lambda call: GATES[call.name].is_elementary):
        (matrix,), (angle,) = GATES[call.name].factors, call.angles or [None]
        matrix = matrix.adjoint if call.adjoint else matrix
        if isinstance(angle, Multiple):
            matrix = matrix if angle.factor == 1 else dataclasses.replace(matrix, rate=matrix.rate * angle.factor)
        elif angle is not None:
            matrix = fixed(matrix.at(angle))
        rows.append((call.wires[-1], (*call.controls, *call.wires[:-1]), matrix, getattr(angle, "key", None)))
    return rows


def steps_of(name: str, arguments: Mapping[str, Any]) -> list[Step]:
    """The steps of a gate. A step's parameter is one of the op's own angles, the very object."""
    own, controls = arguments["wires"], arguments["controls"]
    wires, rows = (
        [*own, *controls],
        template(name, arguments.get("word"), len(own), len(controls), arguments["adjoint"]),
    )
    return [
        Step(wires[target], tuple(wires[k] for k in others), matrix, arguments.get(angle))
        for target, others, matrix, angle in rows
    ]
