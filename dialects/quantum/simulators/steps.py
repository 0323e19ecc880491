"""Every gate as a few steps: a CNOT, an X, or a 2×2 matrix on one wire under controls. Both simulators run steps."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from bridge import hlo
from dialects.quantum.ir.gates import GATES, IDENTITY, SWAP, GateMatrix, S, X, rotation

Wire: TypeAlias = "int | hlo.Tensor"

_GLOBAL_PHASE = GateMatrix(0 * IDENTITY, IDENTITY, -1j * IDENTITY, 0.5)


class Kind(enum.IntEnum):
    FLIP = 0
    """X under at most one control, which only renames basis states."""
    DENSE = 1
    DIAGONAL = 2
    TWO_WIRES = 3
    SKIPPED = 4


class MatrixFamily(enum.IntEnum):
    """What a matrix can vary by. A product is at least as general as its factors."""

    FIXED = 0
    PHASES = 1
    ABOUT_X = 2
    ABOUT_Y = 3
    ANY = 4
    """It need not even be unitary."""


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`form` at `parameter`, an angle; or with no form, `parameter` is the matrix itself.

    Only for a simulator that `can_defer` such matrices, it may be 4×4, on the target and then on its one control.
    """

    target: Wire
    controls: tuple[Wire, ...]
    form: GateMatrix | None
    parameter: hlo.Tensor | None = None
    is_diagonal: bool = False
    condition: hlo.Tensor | None = None
    """Only for a simulator that `supports_conditions`."""

    @property
    def kind(self) -> Kind:
        if self.form is X and len(self.controls) < 2:
            return Kind.FLIP
        if self.form is None and self.parameter is not None and self.parameter.shape[-1] == 4:
            return Kind.TWO_WIRES
        return Kind.DIAGONAL if self.is_diagonal or (self.form and self.form.is_diagonal) else Kind.DENSE

    @property
    def family(self) -> MatrixFamily:
        if self.form is None:
            return MatrixFamily.ANY
        if self.parameter is None:
            return MatrixFamily.FIXED
        return (
            MatrixFamily.PHASES
            if self.form.is_diagonal
            else MatrixFamily.ABOUT_X
            if self.form.sine[0, 1].imag
            else MatrixFamily.ABOUT_Y
        )

    def inverse(self) -> Step:
        assert self.form is not None
        return self if self.form is X else dataclasses.replace(self, form=self.form.adjoint)


def _cnot(control: Wire, target: Wire) -> Step:
    return Step(target, (control,), X)


def _conjugated(outer: list[Step], core: Step) -> list[Step]:
    """The outer steps undo themselves, so only the core needs the controls."""
    return [*outer, core, *(step.inverse() for step in reversed(outer))]


@functools.cache
def _negated(form: GateMatrix) -> GateMatrix:
    return dataclasses.replace(form, rate=-form.rate)


def _pauli_rotation(word: str, angle: Any, wires: Sequence[Wire], controls: tuple[Wire, ...]) -> list[Step]:
    """CNOTs, which cost the native simulator nothing, fold the word onto one wire."""
    flipped = [k for k, letter in enumerate(word) if letter in "XY"]
    signed = [k for k, letter in enumerate(word) if letter in "YZ"]
    if not flipped and not signed:
        return [Step(wires[0], controls, _GLOBAL_PHASE, angle)]
    pivot = (flipped or signed)[0]
    target = wires[pivot]
    outer = [_cnot(target, wires[k]) for k in flipped[1:]]
    # The word is now i^(its Ys) X Z^(its Ys) on the pivot, times Z on the other signed wires.
    ys, others = word.count("Y"), [wires[k] for k in signed if k != pivot]
    axis = "Z" if not flipped else "Y" if ys % 2 or others else "X"
    if flipped and others and ys % 2 == 0:
        outer.append(Step(target, (), S))  # Turns X into Y, which can take up the Zs.
    outer += [_cnot(wire, target) for wire in others]
    return _conjugated(outer, Step(target, controls, _negated(rotation(axis)) if ys % 4 > 1 else rotation(axis), angle))


def _factor(form: GateMatrix, angle: Any, wires: Sequence[Wire], controls: tuple[Wire, ...]) -> list[Step]:
    if form is SWAP:
        return _conjugated([_cnot(wires[1], wires[0])], Step(wires[1], (*controls, wires[0]), X))
    if form.word:
        return _pauli_rotation(form.word, angle, wires, controls)
    return [Step(wires[0], controls, form, angle)]


def steps_of(name: str, arguments: Mapping[str, Any]) -> list[Step]:
    """The steps of a gate or of `pauli_rot`. Those with a parameter have the op's angles, in order or reversed."""
    wires, controls = arguments["wires"], tuple(arguments["controls"])
    if name == "pauli_rot":
        steps = _pauli_rotation(arguments["word"], arguments["angle"], wires, controls)
    else:
        gate = GATES[name]
        angles = [arguments[key] for key in gate.angles] or [None]
        targets, controls = wires[gate.controls :], (*controls, *wires[: gate.controls])
        steps = [step for pair in zip(gate.factors, angles, strict=True) for step in _factor(*pair, targets, controls)]
    return [step.inverse() for step in reversed(steps)] if arguments["adjoint"] else steps
