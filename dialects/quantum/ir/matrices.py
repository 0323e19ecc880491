"""The matrices that gates are made of: fixed ones, and rotations by one angle."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import numpy as np
from numpy.typing import ArrayLike

PAULIS = {
    "I": np.eye(2, dtype=complex),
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

    def at(self, angle: float) -> np.ndarray:
        return self.constant + np.cos(self.rate * angle) * self.cosine + np.sin(self.rate * angle) * self.sine

    @functools.cached_property
    def adjoint(self) -> GateMatrix:
        return GateMatrix(self.constant.conj().T, self.cosine.conj().T, self.sine.conj().T, self.rate)

    @functools.cached_property
    def conjugate(self) -> GateMatrix:
        if not any(x.imag.any() for x in (self.constant, self.cosine, self.sine)):
            return self
        return GateMatrix(self.constant.conj(), self.cosine.conj(), self.sine.conj(), self.rate)

    @functools.cached_property
    def is_diagonal(self) -> bool:
        return all((part == np.diag(part.diagonal())).all() for part in (self.constant, self.cosine, self.sine))

    @functools.cached_property
    def axis(self) -> str | None:
        """The Pauli letter, if this is a rotation about one on one wire."""
        return next((letter for letter, pauli in PAULIS.items() if abs(np.vdot(pauli, self.sine)) == 2), None)


def fixed(matrix: ArrayLike) -> GateMatrix:
    """A matrix that takes no angle."""
    constant = np.array(matrix, dtype=complex)
    return GateMatrix(constant, np.zeros_like(constant), np.zeros_like(constant))


def generated_by(generator: ArrayLike) -> GateMatrix:
    """exp(-i angle G), for a Hermitian G whose eigenvalues are 0 or plus or minus one number."""
    rate = float(np.linalg.norm(np.array(generator), 2).round(12))
    unit = np.array(generator, dtype=complex) / rate
    return GateMatrix(np.eye(len(unit)) - unit @ unit, unit @ unit, -1j * unit, rate)


def word_matrix(word: str) -> np.ndarray:
    return functools.reduce(np.kron, (PAULIS[letter] for letter in word))


@functools.cache
def pauli_basis(count: int) -> dict[str, np.ndarray]:
    """The matrix of each Pauli word on so many wires, in the order of the letters I, X, Y and Z."""
    return {word: word_matrix(word) for word in map("".join, itertools.product(PAULIS, repeat=count))}


def givens(size: int, source: int, target: int) -> GateMatrix:
    """The rotation that takes one basis state to cos(angle / 2) of itself and sin(angle / 2) of another."""
    generator = np.zeros((size, size), complex)
    generator[target, source], generator[source, target] = 0.5j, -0.5j
    return generated_by(generator)


@functools.cache
def rotation(word: str) -> GateMatrix:
    """exp(-i angle P / 2), for the Pauli word P."""
    return generated_by(word_matrix(word) / 2)


X = fixed(PAULIS["X"])
