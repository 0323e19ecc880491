"""The table of noise channels that take one probability."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dialects.quantum.ir.matrices import pauli_basis, word_matrix

MAX_KRAUS_WIRES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Channel:
    """The map from a density matrix R to Σ weight · K R K†, at a probability p.

    Each term has the weight `base + slope · p` and the operator K = `fixed + sqrt(1 - p) · damped`.
    """

    name: str
    title: str
    """The first sentence of its function's docstring."""
    label: str
    base: np.ndarray
    slope: np.ndarray
    fixed: np.ndarray
    damped: np.ndarray
    words: Sequence[str] = ()
    """If every operator is a Pauli word, those words. The chances then do not depend on the state."""
    stim: str | None = None

    @property
    def wire_count(self) -> int:
        return self.fixed.shape[-1].bit_length() - 1

    @functools.cached_property
    def superoperators(self) -> np.ndarray:
        """Three matrices on the entries of R, row by row. Their sum with the factors 1, p and sqrt(1 - p) is the map.

        That holds since no damped operator has a weight with a slope.
        """

        def summed(weights: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.sum([w * np.kron(a, b.conj()) for w, a, b in zip(weights, left, right, strict=True)], axis=0)

        base, fixed, damped = self.base, self.fixed, self.damped
        lost, mixed = summed(base, damped, damped), summed(base, fixed, damped) + summed(base, damped, fixed)
        return np.stack([summed(base, fixed, fixed) + lost, summed(self.slope, fixed, fixed) - lost, mixed])


def _mixture(name: str, title: str, label: str, stim: str, *errors: str) -> Channel:
    words, count = ("I" * len(errors[0]), *errors), len(errors)
    fixed, slope = np.stack(list(map(word_matrix, words))), np.array([-1, *[1 / count] * count])
    return Channel(name, title, label, np.eye(count + 1)[0], slope, fixed, np.zeros_like(fixed), words, stim)


def _damping(name: str, title: str, label: str, jump: list[list[int]]) -> Channel:
    fixed, damped = np.array([[np.diag([1, 0]), jump], [np.diag([0, 1]), np.zeros((2, 2))]], complex)
    return Channel(name, title, label, np.array([1.0, 0]), np.array([0.0, 1]), fixed, damped)


_PAIRS = list(pauli_basis(2))[1:]
_RECORDS = (
    _mixture("bit_flip", "Apply X with chance `p`", "X~", "X_ERROR", "X"),
    _mixture("phase_flip", "Apply Z with chance `p`", "Z~", "Z_ERROR", "Z"),
    _mixture("depolarize", "Apply X, Y or Z with chance `p` / 3 each", "DEP", "DEPOLARIZE1", *"XYZ"),
    _mixture(
        "depolarize2", "Apply one of the 15 Pauli errors with chance `p` / 15 each", "DEP", "DEPOLARIZE2", *_PAIRS
    ),
    _damping("amplitude_damp", "Let 1 decay to 0 with chance `p`", "AD", [[0, 1], [0, 0]]),
    _damping("phase_damp", "Scale the coherence between 0 and 1 by sqrt(1 - `p`)", "PD", [[0, 0], [0, 1]]),
)
CHANNELS = {channel.name: channel for channel in _RECORDS}
NOISE_OPS = (*CHANNELS, "kraus")


def groups_of(name: str, wires: Sequence[Any]) -> list[Sequence[Any]]:
    """The wires of each use of a channel. One op of a channel in the table applies it to several in turn."""
    count = CHANNELS[name].wire_count if name in CHANNELS else len(wires)
    return [wires[start : start + count] for start in range(0, len(wires), count)]
