"""One use of a gate, apart from the IR, and the exact ways to write it in simpler gates."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dialects.quantum.ir.gates import GATES


@dataclasses.dataclass(frozen=True)
class Call:
    """Wires and angles are whatever the caller works with: numbers, IR values or text."""

    name: str
    wires: tuple[Any, ...]
    angles: tuple[Any, ...] = ()
    controls: tuple[Any, ...] = ()
    adjoint: bool = False

    def inverse(self) -> Call:
        return self if GATES[self.name].is_own_inverse else dataclasses.replace(self, adjoint=not self.adjoint)

    def bare(self) -> Call:
        """The same as a gate that has no controls of its own: `cnot` is `x` under a control."""
        gate = GATES[self.name]
        base = next(other for other in GATES.values() if not other.controls and _same_forms(other.name, gate.name))
        controls = (*self.controls, *self.wires[: gate.controls])
        return dataclasses.replace(self, name=base.name, wires=self.wires[gate.controls :], controls=controls)

    def absorbing_controls(self) -> Call:
        """The inverse of `bare`, if some gate has just so many controls."""
        bare = self.bare()
        for gate in GATES.values():
            if gate.controls == len(bare.controls) and _same_forms(gate.name, bare.name):
                return dataclasses.replace(bare, name=gate.name, wires=(*bare.controls, *bare.wires), controls=())
        return bare


def _same_forms(a: str, b: str) -> bool:
    return GATES[a].factors == GATES[b].factors


def conjugated(outer: Sequence[Call], *core: Call) -> list[Call]:
    """The outer gates undo themselves, so only the core needs controls."""
    return [*outer, *core, *(call.inverse() for call in reversed(outer))]


def _about_word(word: str, call: Call) -> list[Call]:
    letters = [(letter, wire) for letter, wire in zip(word, call.wires, strict=True) if letter != "I"]
    core = dataclasses.replace(call, name="rz", wires=(letters[-1][1] if letters else call.wires[0],))
    if not letters:  # A global phase, which a control makes visible.
        return [core, dataclasses.replace(core, name="phase").inverse()]
    outer = [Call("s", (wire,), adjoint=True) for letter, wire in letters if letter == "Y"]
    outer += [Call("h", (wire,)) for letter, wire in letters if letter != "Z"]
    return conjugated([*outer, *(Call("cnot", (wire, *core.wires)) for _, wire in letters[:-1])], core)


def unfolded(call: Call) -> list[Call]:
    """A gate made of Pauli rotations as rotations of one wire and Clifford gates, global phase included."""
    calls = []
    for form, angle in zip(GATES[call.name].factors, call.angles, strict=True):
        assert form.word is not None
        part = dataclasses.replace(call, angles=(angle,), adjoint=False)
        is_single = len(form.word) == 1
        calls += (
            [dataclasses.replace(part, name=f"r{form.word.lower()}")] if is_single else _about_word(form.word, part)
        )
    return [part.inverse() for part in reversed(calls)] if call.adjoint else calls


def calls_of(name: str, arguments: Mapping[str, Any]) -> list[Call]:
    """The op of a gate as one call, or that of `pauli_rot` as several."""
    angles = tuple(arguments[key] for key in (GATES[name].angles if name in GATES else ("angle",)))
    adjoint = arguments["adjoint"] and not (name in GATES and GATES[name].is_own_inverse)
    call = Call(name, tuple(arguments["wires"]), angles, tuple(arguments["controls"]), adjoint)
    return [call] if name in GATES else _about_word(arguments["word"], call)
