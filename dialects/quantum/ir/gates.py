"""The table of gates. A new gate is one more record here, and `test_gate_records.py` checks each of its fields."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import pi
from typing import Any

import numpy as np

from dialects.quantum.ir.matrices import PAULIS, GateMatrix, X, fixed, generated_by, givens, rotation
from dialects.quantum.ir.records import (
    CROSS,
    FOUR_TERMS,
    NOT,
    TWO_TERMS,
    Call,
    Conserved,
    Decomposition,
    Gate,
    WordGate,
    conjugated,
    on,
    pauli_rotation,
)

_Z, _SWAP, _PHASE = fixed(PAULIS["Z"]), fixed(np.eye(4)[[0, 2, 1, 3]]), generated_by(np.diag([0, -1]))


def _rotation(name: str, title: str, matrix: GateMatrix, **fields: Any) -> Gate:
    """The record of a gate with one angle."""
    return Gate(name, title, (matrix,), "negated", angles=("angle",), **fields)


def _between(outer: str, core: str, *, adjoint: bool = False, angles: int = 0) -> Decomposition:
    """`core`, between `outer` (or its adjoint) on each wire and the inverse of that."""
    return lambda *given: conjugated(
        [Call(outer, (wire,), adjoint=adjoint) for wire in given[angles:]], Call(core, given[angles:], given[:angles])
    )


def _toffoli(*wires: Any) -> list[Call]:
    """4abc is the sum of the parities of all subsets of {a, b, c}, with a minus for the pairs."""
    phases = (
        conjugated([on("cnot", wire, last) for wire in others], Call("t", (last,), adjoint=size == 2))
        for size in (1, 2, 3)
        for *others, last in itertools.combinations(wires, size)
    )
    return conjugated([on("h", wires[2])], *itertools.chain(*phases))


def _double_excitation(angle: Any, a: Any, b: Any, c: Any, d: Any) -> list[Call]:
    """The CNOTs leave b, c and d all 1 for 0011 and 1100 alone."""
    folds = [on("cnot", c, b), on("cnot", a, c), on("cnot", a, d)]
    return conjugated(folds, Call("ry", (a,), (angle,), (b, c, d)))


def excited_wires(word: str, wires: Sequence[Any]) -> list[list[Any]]:
    """The wires of an excitation that gain a one, those that lose one, and those whose parity gives the sign."""
    return [[wire for wire, letter in zip(wires, word, strict=True) if letter == kind] for kind in "+-Z"]


def _excitation(word: str, *, cnots_are_free: bool = False) -> Decomposition:
    """A Z on one of its wires turns a Givens rotation the other way."""

    def circuit(angle: Any, *wires: Any) -> list[Call]:
        gains, losses, string = excited_wires(word, wires)
        folds = [on("cnot", wire, string[0]) for wire in string[1:] if cnots_are_free]
        signs = [on("cz", wire, gains[0]) for wire in (string[:1] if cnots_are_free else string)]
        core = on("single_excitation" if len(gains) == 1 else "double_excitation", *gains, *losses, by=angle)
        return conjugated([*folds, *signs], core)

    return circuit


_RECORDS = (
    Gate(
        "h",
        "Hadamard",
        (fixed(np.array([[1, 1], [1, -1]]) / np.sqrt(2)),),
        "self",
        decompositions=[lambda w: conjugated([on("ry", w, by=-pi / 4)], on("z", w))],
        up_to_phase=[lambda w: [on("s", w), on("sx", w), on("s", w)]],
        qasm="h",
        catalyst="Hadamard",
        stim="H",
    ),
    Gate(
        "x",
        "Pauli X",
        (X,),
        "self",
        decompositions=[_between("h", "z"), lambda w: [on("sx", w)] * 2],
        up_to_phase=[lambda w: [on("rx", w, by=pi)]],
        qasm="x",
        catalyst="PauliX",
        stim="X",
    ),
    Gate(
        "y",
        "Pauli Y",
        (fixed(PAULIS["Y"]),),
        "self",
        decompositions=[_between("s", "x", adjoint=True)],
        up_to_phase=[lambda w: [on("ry", w, by=pi)]],
        qasm="y",
        catalyst="PauliY",
        stim="Y",
    ),
    Gate(
        "z",
        "Pauli Z",
        (_Z,),
        "self",
        Conserved.BITS,
        decompositions=[_between("h", "x"), lambda w: [on("phase", w, by=pi)], lambda w: [on("s", w)] * 2],
        qasm="z",
        catalyst="PauliZ",
        stim="Z",
    ),
    Gate(
        "s",
        "Square root of Z",
        (fixed(np.diag([1, 1j])),),
        lambda w: [on("z", w), on("s", w)],
        Conserved.BITS,
        decompositions=[_between("h", "sx"), lambda w: [on("phase", w, by=pi / 2)], lambda w: [on("t", w)] * 2],
        qasm="s",
        catalyst="S",
        stim="S",
    ),
    Gate(
        "t",
        "Fourth root of Z",
        (fixed(np.diag([1, np.exp(0.25j * pi)])),),
        lambda w: [on("s", w).inverse(), on("t", w)],
        Conserved.BITS,
        decompositions=[lambda w: [on("phase", w, by=pi / 4)]],
        qasm="t",
        catalyst="T",
    ),
    Gate(
        "sx",
        "Square root of X",
        (fixed(np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2),),
        lambda w: [on("x", w), on("sx", w)],
        decompositions=[_between("h", "s")],
        up_to_phase=[lambda w: [on("rx", w, by=pi / 2)]],
        qasm="sx",
        stim="SQRT_X",
    ),
    Gate("cnot", "Controlled X", (X,), "self", controls=1, qasm="cx", catalyst="CNOT", stim="CX", label=NOT),
    Gate(
        "cz",
        "Controlled Z",
        (_Z,),
        "self",
        Conserved.BITS,
        controls=1,
        up_to_phase=[lambda a, b: [on("rzz", a, b, by=-pi / 2), on("s", a), on("s", b)]],
        is_symmetric=True,
        qasm="cz",
        catalyst="CZ",
        stim="CZ",
        label="Z",
    ),
    Gate(
        "swap",
        "Swap",
        (_SWAP,),
        "self",
        Conserved.WEIGHT,
        decompositions=[lambda a, b: conjugated([on("cnot", b, a)], on("cnot", a, b))],
        is_symmetric=True,
        qasm="swap",
        catalyst="SWAP",
        stim="SWAP",
        label=CROSS,
    ),
    Gate(
        "toffoli",
        "X with two controls",
        (X,),
        "self",
        controls=2,
        up_to_phase=[_toffoli],
        qasm="ccx",
        catalyst="Toffoli",
        label=NOT,
    ),
    Gate(
        "cswap",
        "Controlled swap",
        (_SWAP,),
        "self",
        Conserved.WEIGHT,
        controls=1,
        qasm="cswap",
        catalyst="CSWAP",
        label=CROSS,
    ),
    _rotation(
        "rx",
        "Rotation about X",
        rotation("X"),
        shift_rule=TWO_TERMS,
        decompositions=[_between("h", "rz", angles=1), _between("s", "ry", angles=1)],
        qasm="rx",
        catalyst="RX",
    ),
    _rotation(
        "ry",
        "Rotation about Y",
        rotation("Y"),
        shift_rule=TWO_TERMS,
        decompositions=[_between("s", "rx", adjoint=True, angles=1)],
        up_to_phase=[lambda angle, w: [on("rot", w, by=(0.0, angle, 0.0))]],
        qasm="ry",
        catalyst="RY",
    ),
    _rotation(
        "rz",
        "Rotation about Z",
        rotation("Z"),
        conserves=Conserved.BITS,
        shift_rule=TWO_TERMS,
        decompositions=[
            _between("h", "rx", angles=1),
            lambda angle, w: conjugated([on("ry", w, by=pi / 2)], on("rx", w, by=angle)),
        ],
        up_to_phase=[
            lambda angle, w: [on("phase", w, by=angle)],
            lambda angle, w: [on("rot", w, by=(angle, 0.0, 0.0))],
        ],
        qasm="rz",
        catalyst="RZ",
    ),
    _rotation(
        "phase",
        "Phase shift",
        _PHASE,
        conserves=Conserved.BITS,
        shift_rule=TWO_TERMS,
        up_to_phase=[lambda angle, w: [on("rz", w, by=angle)]],
        qasm="p",
        catalyst="PhaseShift",
    ),
    Gate(
        "rot",
        "RZ(phi), RY(theta), then RZ(omega)",
        tuple(map(rotation, "ZYZ")),
        "negated",
        angles=("phi", "theta", "omega"),
        shift_rule=TWO_TERMS,
        decompositions=[
            lambda phi, theta, omega, w: [on("rz", w, by=phi), on("ry", w, by=theta), on("rz", w, by=omega)]
        ],
        catalyst="Rot",
    ),
    _rotation(
        "crx",
        "Controlled rotation about X",
        rotation("X"),
        controls=1,
        shift_rule=FOUR_TERMS,
        qasm="crx",
        catalyst="CRX",
        label="RX",
    ),
    _rotation(
        "cry",
        "Controlled rotation about Y",
        rotation("Y"),
        controls=1,
        shift_rule=FOUR_TERMS,
        qasm="cry",
        catalyst="CRY",
        label="RY",
    ),
    _rotation(
        "crz",
        "Controlled rotation about Z",
        rotation("Z"),
        conserves=Conserved.BITS,
        controls=1,
        shift_rule=FOUR_TERMS,
        decompositions=[
            lambda angle, a, b: [
                on("rz", b, by=angle * 0.5),
                *conjugated([on("cnot", a, b)], on("rz", b, by=angle * -0.5)),
            ]
        ],
        qasm="crz",
        catalyst="CRZ",
        label="RZ",
    ),
    _rotation(
        "cphase",
        "Controlled phase shift",
        _PHASE,
        conserves=Conserved.BITS,
        controls=1,
        shift_rule=TWO_TERMS,
        decompositions=[lambda angle, a, b: [on("crz", a, b, by=angle), on("phase", a, by=angle * 0.5)]],
        is_symmetric=True,
        qasm="cp",
        catalyst="ControlledPhaseShift",
        label="PHASE",
    ),
    _rotation(
        "rxx",
        "Rotation about XX",
        rotation("XX"),
        conserves=Conserved.PARITY,
        shift_rule=TWO_TERMS,
        decompositions=[pauli_rotation("XX"), _between("h", "rzz", angles=1), _between("s", "ryy", angles=1)],
        is_symmetric=True,
        catalyst="IsingXX",
    ),
    _rotation(
        "ryy",
        "Rotation about YY",
        rotation("YY"),
        conserves=Conserved.PARITY,
        shift_rule=TWO_TERMS,
        decompositions=[pauli_rotation("YY")],
        is_symmetric=True,
        catalyst="IsingYY",
    ),
    _rotation(
        "rzz",
        "Rotation about ZZ",
        rotation("ZZ"),
        conserves=Conserved.BITS,
        shift_rule=TWO_TERMS,
        decompositions=[pauli_rotation("ZZ"), _between("h", "rxx", angles=1)],
        is_symmetric=True,
        catalyst="IsingZZ",
    ),
    Gate(
        "iswap",
        "Swap with a factor i where the wires differ",
        (fixed(np.diag([1, 1j, 1j, 1])[[0, 2, 1, 3]]),),
        lambda a, b: [on("z", a), on("z", b), on("iswap", a, b)],
        Conserved.WEIGHT,
        decompositions=[lambda a, b: [on("s", a), on("s", b), on("cz", a, b), on("swap", a, b)]],
        is_symmetric=True,
        stim="ISWAP",
    ),
    _rotation(
        "single_excitation",
        "Givens rotation that takes |01⟩ to cos(angle / 2) |01⟩ + sin(angle / 2) |10⟩",
        givens(4, 0b01, 0b10),
        conserves=Conserved.WEIGHT,
        shift_rule=FOUR_TERMS,
        decompositions=[lambda angle, a, b: conjugated([on("cnot", a, b)], on("cry", b, a, by=angle))],
        catalyst="SingleExcitation",
        label="G",
    ),
    _rotation(
        "double_excitation",
        "Givens rotation that takes |0011⟩ to cos(angle / 2) |0011⟩ + sin(angle / 2) |1100⟩",
        givens(16, 0b0011, 0b1100),
        conserves=Conserved.WEIGHT,
        shift_rule=FOUR_TERMS,
        decompositions=[_double_excitation],
        catalyst="DoubleExcitation",
        label="G²",
    ),
)
GATES = {gate.name: gate for gate in _RECORDS}
WORD_GATES = {
    "pauli_rot": WordGate(
        "a Pauli word",
        "use the letters I, X, Y and Z",
        lambda word: not word.strip("IXYZ"),
        pauli_rotation,
        lambda word: Conserved.PARITY * (sum(map(word.count, "XY")) % 2 == 0) if word.strip("IZ") else Conserved.BITS,
        TWO_TERMS,
        lambda word: [f"R{word}"] * len(word),
    ),
    "fermionic_excitation": WordGate(
        "an excitation",
        "write + and - once or twice each, and Z for the other wires",
        lambda word: not word.strip("+-Z") and word.count("+") == word.count("-") in (1, 2),
        _excitation,
        lambda word: Conserved.WEIGHT,
        FOUR_TERMS,
        lambda word: ["Z" if letter == "Z" else f"G{letter}" for letter in word],
    ),
}
NAMED_GATES = (*GATES, *WORD_GATES)
UNITARY_OPS = (*NAMED_GATES, "unitary")
"""The ops that take `wires`, `controls` and `adjoint`."""
