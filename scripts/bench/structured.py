"""The workloads whose structure a specialist can use, as plain data that every tool reads."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

DATA = Path(__file__).parents[2] / "examples" / "data"


def sines(count: int) -> np.ndarray:
    return np.sin(np.arange(1.0, count + 1))


@dataclasses.dataclass(frozen=True)
class Excitations:
    """The energy after a double excitation for each double and a single for each single, and its gradient's norm."""

    name: str

    @property
    def molecule(self) -> dict[str, Any]:
        return json.loads((DATA / f"{self.name}.json").read_text())

    @property
    def wires(self) -> list[tuple[int, ...]]:
        electrons, qubits = (self.molecule[key] for key in ("electrons", "qubits"))
        return [
            (*full, *empty)
            for count in (2, 1)
            for full in itertools.combinations(range(electrons), count)
            for empty in itertools.combinations(range(electrons, qubits), count)
            if sum(wire % 2 for wire in full) == sum(wire % 2 for wire in empty)
        ]

    @property
    def theta(self) -> np.ndarray:
        return 0.1 * sines(len(self.wires))


@dataclasses.dataclass(frozen=True)
class Rounds:
    """The mean of Z on wire 0 after rounds of gates, each with a measurement, a reset and feedback."""

    qubits: int = 12
    rounds: int = 8
    shots: int = 10_000

    @property
    def theta(self) -> np.ndarray:
        return 0.4 * sines(self.qubits * self.rounds).reshape(self.rounds, self.qubits)


@dataclasses.dataclass(frozen=True)
class Noisy:
    """The sum of ⟨Z⟩ after layers of RY, RZ, a CNOT chain with depolarizing noise, and amplitude damping."""

    layers: int
    qubits: int = 10
    depolarizing: float = 0.01
    damping: float = 0.02

    @property
    def theta(self) -> np.ndarray:
        return sines(2 * self.qubits * self.layers).reshape(self.layers, self.qubits, 2)


@dataclasses.dataclass(frozen=True)
class Wide:
    """The energy of an Ising chain after layers of RY, RZ and CZ, and perhaps its gradient's norm."""

    gradient: bool = False
    qubits: int = 60
    layers: int = 4

    @property
    def theta(self) -> np.ndarray:
        return sines(2 * self.qubits * self.layers).reshape(self.layers, self.qubits, 2)

    def pairs(self, layer: int) -> Iterator[tuple[int, int]]:
        return ((wire, wire + 1) for wire in range(layer % 2, self.qubits - 1, 2))

    @property
    def terms(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each has the coefficient -1."""
        return [*(("ZZ", (w, w + 1)) for w in range(self.qubits - 1)), *(("X", (w,)) for w in range(self.qubits))]


@dataclasses.dataclass(frozen=True)
class Metric:
    """The trace and the norm of the metric tensor of the `vqe` circuit."""

    qubits: int = 12
    layers: int = 3
    electrons: int = 4

    @property
    def theta(self) -> np.ndarray:
        return sines(2 * self.qubits * self.layers).reshape(self.layers, self.qubits, 2)


@dataclasses.dataclass(frozen=True)
class Memory:
    """All detectors and the observable of a surface code. The result is the mean number of events, and of flips."""

    shots: int = 100_000

    @property
    def text(self) -> str:
        return (DATA / "memory.stim").read_text()

    @staticmethod
    def means(events: Any, flips: Any) -> list[float]:
        """Of a tenth of the shots, so that counting takes little of the time."""
        tenth = len(events) // 10
        return [np.count_nonzero(events[:tenth]) / tenth, np.count_nonzero(flips[:tenth]) / tenth]


@dataclasses.dataclass(frozen=True)
class Quanvolution:
    """The mean square of ⟨Z⟩ over patches embedded by RY, after layers of Rot and CNOTs, and its gradient's norm."""

    patches: int = 10_000
    qubits: int = 4
    layers: int = 2

    @property
    def pixels(self) -> np.ndarray:
        return np.pi * np.random.default_rng(0).random((self.patches, self.qubits))

    @property
    def theta(self) -> np.ndarray:
        return sines(3 * self.qubits * self.layers).reshape(self.layers, self.qubits, 3)


Structured = Excitations | Rounds | Noisy | Wide | Metric | Memory | Quanvolution
STRUCTURED: dict[str, Structured] = {
    "uccsd": Excitations("lih"),
    "uccsd16": Excitations("h8"),
    "rounds": Rounds(),
    "noisy": Noisy(4),
    "noisy_deep": Noisy(20),
    "wide": Wide(),
    "wide, gradient": Wide(gradient=True),
    "metric": Metric(),
    "memory": Memory(),
    "quanvolution": Quanvolution(),
}
SAMPLING_ERRORS = {"rounds": 0.05, "memory": 0.15}
"""About four standard deviations of the difference between two tools."""
