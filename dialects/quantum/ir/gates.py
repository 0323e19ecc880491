"""One record for each gate. Its torch op, matrix, inverse, derivative and decomposition all follow from it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

IDENTITY = np.eye(2, dtype=complex)
PAULIS = {
    "I": IDENTITY,
    "X": np.array([[0, 1], [1, 0]], dtype=complex),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1, -1 + 0j]),
}


@dataclasses.dataclass(frozen=True, eq=False)
class GateMatrix:
    """The matrix `constant + cos(rate * angle) * cosine + sin(rate * angle) * sine`."""

    constant: np.ndarray
    cosine: np.ndarray
    sine: np.ndarray
    rate: float = 0.0
    word: str | None = None
    """The Pauli word, if this is a rotation about one."""

    def at(self, angle: float) -> np.ndarray:
        return self.constant + np.cos(self.rate * angle) * self.cosine + np.sin(self.rate * angle) * self.sine

    @functools.cached_property
    def adjoint(self) -> GateMatrix:
        return GateMatrix(self.constant.conj().T, self.cosine.conj().T, self.sine.conj().T, self.rate)

    @functools.cached_property
    def is_diagonal(self) -> bool:
        return all((part == np.diag(part.diagonal())).all() for part in (self.constant, self.cosine, self.sine))


def fixed(matrix: np.ndarray) -> GateMatrix:
    return GateMatrix(matrix.astype(complex), 0j * matrix, 0j * matrix)


@functools.cache
def rotation(word: str) -> GateMatrix:
    """exp(-i angle P / 2)."""
    pauli = functools.reduce(np.kron, (PAULIS[letter] for letter in word))
    return GateMatrix(0 * pauli, np.eye(len(pauli), dtype=complex), -1j * pauli, 0.5, word)


X = fixed(PAULIS["X"])
S = fixed(np.diag([1, 1j]))
SWAP = fixed(np.eye(4)[[0, 2, 1, 3]])
_Z = fixed(PAULIS["Z"])
_PHASE = GateMatrix(np.diag([1, 0j]), np.diag([0j, 1]), np.diag([0, 1j]), 1.0)


@dataclasses.dataclass(frozen=True)
class Gate:
    """`factors` are applied in order to the wires after the first `controls`. Each that has a rate takes an angle."""

    name: str
    title: str
    factors: tuple[GateMatrix, ...]
    controls: int = 0
    angles: tuple[str, ...] = ()
    is_symmetric: bool = False
    """Whether the order of its wires makes no difference."""
    qasm: str | None = None
    """Its name in OpenQASM's standard library, if it is there."""
    catalyst: str | None = None
    """Its name in Catalyst's runtime, if it is there."""
    stim: str | None = None
    """Its name in Stim, if it is a Clifford gate."""

    @property
    def wire_count(self) -> int:
        return self.controls + len(self.factors[0].constant).bit_length() - 1

    @functools.cached_property
    def is_own_inverse(self) -> bool:
        return not self.angles and np.allclose(self.factors[0].constant, self.factors[0].adjoint.constant)


def _rotating(name: str, title: str, form: GateMatrix, controls: int = 0, **rest: Any) -> Gate:
    return Gate(name, title, (form,), controls, ("angle",), **rest)


GATES = {
    gate.name: gate
    for gate in (
        Gate(
            "h", "Hadamard", (fixed(np.array([[1, 1], [1, -1]]) / np.sqrt(2)),), qasm="h", catalyst="Hadamard", stim="H"
        ),
        Gate("x", "Pauli X", (X,), qasm="x", catalyst="PauliX", stim="X"),
        Gate("y", "Pauli Y", (fixed(PAULIS["Y"]),), qasm="y", catalyst="PauliY", stim="Y"),
        Gate("z", "Pauli Z", (_Z,), qasm="z", catalyst="PauliZ", stim="Z"),
        Gate("s", "Square root of Z", (S,), qasm="s", catalyst="S", stim="S"),
        Gate("t", "Fourth root of Z", (fixed(np.diag([1, np.exp(0.25j * np.pi)])),), qasm="t", catalyst="T"),
        Gate(
            "sx",
            "Square root of X",
            (fixed(np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2),),
            qasm="sx",
            stim="SQRT_X",
        ),
        Gate("cnot", "Controlled X", (X,), controls=1, qasm="cx", catalyst="CNOT", stim="CX"),
        Gate("cz", "Controlled Z", (_Z,), controls=1, is_symmetric=True, qasm="cz", catalyst="CZ", stim="CZ"),
        Gate("swap", "Swap", (SWAP,), is_symmetric=True, qasm="swap", catalyst="SWAP", stim="SWAP"),
        Gate("toffoli", "X with two controls", (X,), controls=2, qasm="ccx", catalyst="Toffoli"),
        Gate("cswap", "Controlled swap", (SWAP,), controls=1, qasm="cswap", catalyst="CSWAP"),
        _rotating("rx", "Rotation about X", rotation("X"), qasm="rx", catalyst="RX"),
        _rotating("ry", "Rotation about Y", rotation("Y"), qasm="ry", catalyst="RY"),
        _rotating("rz", "Rotation about Z", rotation("Z"), qasm="rz", catalyst="RZ"),
        _rotating("phase", "Phase shift", _PHASE, qasm="p", catalyst="PhaseShift"),
        Gate(
            "rot",
            "RZ(phi), RY(theta), then RZ(omega)",
            tuple(map(rotation, "ZYZ")),
            0,
            ("phi", "theta", "omega"),
            catalyst="Rot",
        ),
        _rotating("crx", "Controlled rotation about X", rotation("X"), 1, qasm="crx", catalyst="CRX"),
        _rotating("cry", "Controlled rotation about Y", rotation("Y"), 1, qasm="cry", catalyst="CRY"),
        _rotating("crz", "Controlled rotation about Z", rotation("Z"), 1, qasm="crz", catalyst="CRZ"),
        _rotating(
            "cphase", "Controlled phase shift", _PHASE, 1, is_symmetric=True, qasm="cp", catalyst="ControlledPhaseShift"
        ),
        _rotating("rxx", "Rotation about XX", rotation("XX"), is_symmetric=True, catalyst="IsingXX"),
        _rotating("ryy", "Rotation about YY", rotation("YY"), is_symmetric=True, catalyst="IsingYY"),
        _rotating("rzz", "Rotation about ZZ", rotation("ZZ"), is_symmetric=True, catalyst="IsingZZ"),
    )
}
UNITARY_OPS = (*GATES, "pauli_rot", "unitary")
"""The ops that take `wires`, `controls` and `adjoint`."""
