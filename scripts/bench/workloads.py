"""The workloads, as plain data that every tool reads."""

from __future__ import annotations

import dataclasses
import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], list[Any]]
"""Does the work once, and returns the numbers that the tools must agree on."""


class Gate(NamedTuple):
    name: str
    wires: tuple[int, ...]
    angle: int | None = None
    """Its place in `theta`."""
    matrix: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Circuit:
    """An expectation value, and perhaps the norm of its gradient."""

    qubits: int
    gates: list[Gate]
    terms: list[tuple[str, float]]
    gradient: bool = False
    single_precision: bool = False
    is_cold: bool = False
    """Whether to time the first call, compilation included."""
    looped_layers: int = 0
    """For `layers`: their number, if a compiler should get them as loops over run-time wires."""

    @property
    def theta(self) -> np.ndarray:
        return np.sin(np.arange(1.0, 2 + max(gate.angle or 0 for gate in self.gates)))


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The loss and the norm of its gradient."""

    qubits: int = 8
    layers: int = 4

    def data(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        shapes = {
            "x": (64, 32),
            "first": (self.qubits, 32),
            "angles": (self.layers, self.qubits, 3),
            "last": (4, self.qubits),
        }
        shapes |= {"first_bias": (self.qubits,), "last_bias": (4,)}
        return {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()} | {
            "labels": rng.integers(4, size=64)
        }


@dataclasses.dataclass(frozen=True)
class Feedback:
    """The mean ⟨Z⟩ of a qubit that is teleported along a line."""

    hops: int = 5
    shots: int = 2000
    angle: float = 0.7


@dataclasses.dataclass(frozen=True)
class Model:
    """The mean of the logits' magnitudes."""

    name: str = "distilbert/distilgpt2"
    tokens: int = 128


@dataclasses.dataclass(frozen=True)
class TinyCall:
    """`sin(x) + 1` on four numbers: the cost of a call."""


Workload = Circuit | Classifier | Feedback | Model | TinyCall


def _z_terms(qubits: int, groups: list[tuple[int, ...]]) -> list[tuple[str, float]]:
    return [("".join("Z" if wire in group else "I" for wire in range(qubits)), 1.0) for group in groups]


def _numbered(qubits: int, gates: Iterator[tuple[str, tuple[int, ...]]]) -> Circuit:
    """Each rotation gets its own angle, and the result is the sum of ⟨Z⟩ over the wires."""
    numbers = iter(range(10**9))
    listed = [
        Gate(name, wires, next(numbers) if name in ("rx", "ry", "rz", "cphase") else None) for name, wires in gates
    ]
    return Circuit(qubits, listed, _z_terms(qubits, [(wire,) for wire in range(qubits)]))


def layers(qubits: int, count: int) -> Circuit:
    def gates() -> Iterator[tuple[str, tuple[int, ...]]]:
        for _ in range(count):
            yield from ((name, (wire,)) for wire in range(qubits) for name in ("rx", "ry", "rz"))
            yield from (("cnot", (wire, (wire + 1) % qubits)) for wire in range(qubits))

    return _numbered(qubits, gates())


def vqe() -> Circuit:
    molecule = json.loads((Path(__file__).parents[2] / "examples" / "data" / "lih.json").read_text())

    def gates() -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from (("x", (wire,)) for wire in range(4))
        for _ in range(6):
            yield from ((name, (wire,)) for wire in range(12) for name in ("ry", "rz"))
            yield from (("cnot", (wire, wire + 1)) for wire in range(11))

    return dataclasses.replace(_numbered(12, gates()), terms=[tuple(term) for term in molecule["terms"]], gradient=True)


def qaoa(qubits: int = 20) -> Circuit:
    edges: list[tuple[int, ...]] = [(wire, (wire + 1) % qubits) for wire in range(qubits)]
    edges += [(wire, wire + qubits // 2) for wire in range(qubits // 2)]
    gates = [Gate("h", (wire,)) for wire in range(qubits)]
    for turn in range(4):
        gates += [Gate("rzz", edge, 2 * turn) for edge in edges] + [
            Gate("rx", (w,), 2 * turn + 1) for w in range(qubits)
        ]
    return Circuit(qubits, gates, _z_terms(qubits, edges), gradient=True)


def _tilted(qubits: int) -> list[tuple[str, tuple[int, ...]]]:
    return [("ry", (wire,)) for wire in range(qubits)]


def fourier(qubits: int) -> Circuit:
    """A Fourier transform's gates, with the phases as inputs."""
    gates = _tilted(qubits)
    for wire in range(qubits):
        gates += [("h", (wire,)), *(("cphase", (other, wire)) for other in range(wire + 1, qubits))]
    return _numbered(qubits, iter([*gates, *(("swap", (wire, qubits - 1 - wire)) for wire in range(qubits // 2))]))


def toffolis(qubits: int) -> Circuit:
    rng = random.Random(0)
    return _numbered(
        qubits, iter([*_tilted(qubits), *(("toffoli", tuple(rng.sample(range(qubits), 3))) for _ in range(4 * qubits))])
    )


def distant_pairs(qubits: int) -> Circuit:
    rng, circuit = np.random.default_rng(0), _numbered(qubits, iter(_tilted(qubits)))
    for _ in range(2 * qubits):
        first = int(rng.integers(qubits))
        wires = first, (first + int(rng.integers(math.ceil(qubits / 3), qubits // 2 + 1))) % qubits
        circuit.gates.append(Gate("unitary", wires, matrix=np.linalg.qr(rng.normal(size=(4, 4, 2)) @ [1, 1j])[0]))
    return circuit


MAIN: dict[str, Callable[[], Workload]] = {
    "layers": lambda: layers(20, 10),
    "layers, complex64": lambda: dataclasses.replace(layers(20, 10), single_precision=True),
    "vqe": vqe,
    "qaoa": qaoa,
    "classifier": Classifier,
    "feedback": Feedback,
    "cold": lambda: dataclasses.replace(layers(10, 50), is_cold=True),
    "gpt2": Model,
    "tiny call": TinyCall,
}
FAMILIES: dict[str, Callable[[int], Circuit]] = {
    "layers": lambda qubits: layers(qubits, 3),
    "gradient": lambda qubits: dataclasses.replace(layers(qubits, 3), gradient=True),
    "looped": lambda qubits: dataclasses.replace(layers(qubits, 3), looped_layers=3),
    "qft": fourier,
    "pairs": distant_pairs,
    "toffoli": toffolis,
}


def find(name: str) -> Workload:
    """A main workload, or `family:qubits`."""
    family, _, qubits = name.partition(":")
    return FAMILIES[family](int(qubits)) if qubits else MAIN[name]()
