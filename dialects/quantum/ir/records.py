"""What the record of a gate holds, and the circuits that it is written in. The records are in `gates`."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from dialects.quantum.ir.matrices import GateMatrix

CONTROL, NOT, CROSS = "●", "⊕", "×"
"""The labels that a drawing shows as shapes."""

ShiftRule = tuple[tuple[float, float], ...]
"""Pairs of shift and weight: the slope of an expectation value f is Σ weight · f(angle + shift)."""

_NEAR, _FAR = ((math.sqrt(2) + sign) / (4 * math.sqrt(2)) for sign in (1, -1))
TWO_TERMS: ShiftRule = ((math.pi / 2, 0.5), (-math.pi / 2, -0.5))
"""For a generator with two eigenvalues, 1 apart."""
FOUR_TERMS: ShiftRule = ((math.pi / 2, _NEAR), (-math.pi / 2, -_NEAR), (1.5 * math.pi, -_FAR), (-1.5 * math.pi, _FAR))
"""For a generator with the eigenvalues -1/2, 0 and 1/2."""


class Conserved(enum.IntEnum):
    """What a gate keeps of every basis state. Each implies those before it."""

    NOTHING = 0
    PARITY = 1
    """Whether the number of ones is even."""
    WEIGHT = 2
    """The number of ones."""
    BITS = 3
    """Every bit: the gate is diagonal."""


class Call(NamedTuple):
    """One use of a gate, apart from the IR. Wires and angles are numbers, IR values or text, as the caller likes."""

    name: str
    wires: tuple[Any, ...]
    angles: tuple[Any, ...] = ()
    controls: tuple[Any, ...] = ()
    adjoint: bool = False
    is_undone: bool = False
    """Whether it is one of a gate and its inverse around other gates. Such a pair needs no controls."""

    def inverse(self) -> Call:
        return self._replace(adjoint=not self.adjoint)


Decomposition = Callable[..., Sequence[Call]]
"""From a gate's angles and then its wires, the gate in others. It may negate an angle or multiply it by a float."""


@dataclasses.dataclass(frozen=True)
class Gate:
    """All that the dialect knows of a gate. Its torch op, its function and every lowering follow from this."""

    name: str
    title: str
    """The first sentence of its function's docstring."""
    factors: tuple[GateMatrix, ...]
    """Applied in order to the wires after the controls. With `angles`, each takes one."""
    inverse: Literal["self", "negated"] | Decomposition
    """The gate itself, the gate at its angles negated and reversed, or other gates."""
    conserves: Conserved = Conserved.NOTHING
    controls: int = 0
    """How many of its first wires are controls. Gates with the same `factors` share their decompositions."""
    angles: tuple[str, ...] = ()
    shift_rule: ShiftRule = ()
    decompositions: Sequence[Decomposition] = ()
    """Exact, global phase included. Simulators and formats that lack the gate use the first."""
    up_to_phase: Sequence[Decomposition] = ()
    """Decompositions that may drop a global phase, and so serve only where no further control is added."""
    is_symmetric: bool = False
    """Whether the order of its wires makes no difference."""
    qasm: str | None = None
    """Its name in OpenQASM's standard library, if it is there."""
    catalyst: str | None = None
    """Its name in Catalyst's runtime, if it is there."""
    stim: str | None = None
    """Its name in Stim, if it is a Clifford gate."""
    label: str | None = None
    """What a drawing shows on its targets, if not its name in capitals."""

    def __post_init__(self) -> None:
        if not (self.is_elementary or self.controls or self.decompositions):
            raise ValueError(f"{self.name} is more than one 2×2 matrix, so the simulators need a decomposition of it")

    @property
    def wire_count(self) -> int:
        return self.controls + len(self.factors[0].constant).bit_length() - 1

    @property
    def is_elementary(self) -> bool:
        """Whether it is one 2×2 matrix, perhaps under controls."""
        return len(self.factors) == 1 and self.wire_count == self.controls + 1

    @property
    def is_own_inverse(self) -> bool:
        return self.inverse == "self"

    @property
    def controlled_shift_rule(self) -> ShiftRule:
        """The rule under further controls. They give the generator the eigenvalue 0, unless it has that already."""
        return self.shift_rule if self.factors[0].constant.any() else FOUR_TERMS


@dataclasses.dataclass(frozen=True)
class WordGate:
    """A rotation on any number of wires. Its op takes an `angle`, and a `word` with a letter for each wire."""

    noun: str
    """What messages call such a word."""
    spelling: str
    """How to write one."""
    is_word: Callable[[str], bool]
    decomposition: Callable[..., Decomposition]
    """From a word, and perhaps `cnots_are_free`."""
    conserves: Callable[[str], int]
    shift_rule: ShiftRule
    labels: Callable[[str], list[str]]


def on(name: str, *wires: Any, by: Any = None) -> Call:
    """The gate `name` on `wires`, rotating `by` an angle or a tuple of them."""
    return Call(name, wires, () if by is None else by if isinstance(by, tuple) else (by,))


def conjugated(outer: Sequence[Call], *core: Call) -> list[Call]:
    """`outer`, then `core`, then the inverse of `outer`."""
    pairs = [call._replace(is_undone=True) for call in outer]
    return [*pairs, *core, *(call.inverse() for call in reversed(pairs))]


def global_phase(angle: Any, wire: Any) -> list[Call]:
    """The factor exp(i angle), which a control makes visible."""
    return [on("rz", wire, by=angle * -2.0), on("phase", wire, by=angle * 2.0)]


def pauli_rotation(word: str, *, cnots_are_free: bool = False) -> Decomposition:
    """exp(-i angle P / 2) as one rotation, between CNOTs that fold the word P onto one wire.

    Each further Y costs either a pair of S gates or, if `cnots_are_free`, a second pair of CNOTs.
    """

    def circuit(angle: Any, *wires: Any) -> list[Call]:
        flipped = [k for k, letter in enumerate(word) if letter in "XY"]
        turned = [k for k in flipped[1:] if word[k] == "Y" and not cnots_are_free]
        signed = [k for k, letter in enumerate(word) if letter in "YZ" and k not in turned]
        if not flipped and not signed:
            return global_phase(angle * -0.5, wires[0])
        target = wires[pivot := (flipped or signed)[0]]
        outer = [*(on("s", wires[k]).inverse() for k in turned), *(on("cnot", target, wires[k]) for k in flipped[1:])]
        # The word is now i^(its Ys) X Z^(its Ys) on the pivot, times Z on the other signed wires.
        ys, others = word.count("Y") - len(turned), [wires[k] for k in signed if k != pivot]
        if flipped and others and ys % 2 == 0:
            outer.append(on("s", target))  # Turns X into Y, which can take up the Zs.
        name = "rz" if not flipped else "ry" if ys % 2 or others else "rx"
        core = Call(name, (target,), (angle,), adjoint=ys % 4 > 1)
        return conjugated([*outer, *(on("cnot", wire, target) for wire in others)], core)

    return circuit
