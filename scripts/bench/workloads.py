"""The workloads, as plain data that every tool reads."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from scripts.bench.structured import DATA, STRUCTURED, Structured

Call = Callable[[], list[Any]]
"""Does the work once, and returns the numbers that the tools must agree on."""
Slope = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From a circuit's angles to its value and gradient."""


class Gate(NamedTuple):
    name: str
    wires: tuple[int, ...]
    angle: int | None = None
    """Its place in `theta`."""
    matrix: np.ndarray | None = None
    word: str | None = None
    """For a Pauli rotation."""
    scale: float | None = None
    """A factor of its angle."""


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
    is_eager: bool = False
    """Whether to run it with no compiler, in a tool's plain reference."""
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


@dataclasses.dataclass(frozen=True)
class Adapt:
    """ADAPT-VQE: the energy after growing `start` by gates of the `pool`, one in each of the `steps`."""

    start: Circuit
    pool: list[Gate]
    steps: int = 30
    descents: int = 10
    is_cold = True

    def run(self, prepare: Callable[[Circuit], Slope]) -> list[float]:
        def extended(gates: list[Gate]) -> Slope:
            numbered = [gate._replace(angle=k) for k, gate in enumerate(gates)]
            return prepare(dataclasses.replace(self.start, gates=self.start.gates + numbered))

        chosen: list[Gate] = []
        theta, energy = np.zeros(0), 0.0
        for _ in range(self.steps):
            slopes = extended(chosen + self.pool)(np.append(theta, np.zeros(len(self.pool))))[1][len(chosen) :]
            chosen.append(self.pool[np.abs(slopes).round(8).argmax()])  # Symmetry makes ties.
            theta, slope = np.append(theta, 0.0), extended(chosen)
            for _ in range(self.descents):
                energy, gradient = slope(theta)
                theta = theta - 0.3 * gradient
        return [energy]


@dataclasses.dataclass(frozen=True)
class NewProcess:
    """A whole Python process that prints ⟨Z⟩ after RX(0.3), and its derivative."""

    @staticmethod
    def running(source: str) -> Call:
        folder = tempfile.TemporaryDirectory()

        def call() -> list[float]:
            settings = {**os.environ, "XDG_CACHE_HOME": folder.name}
            settings.pop("HLO_BRIDGE_CACHE_BYTES", None)
            printed = subprocess.check_output([sys.executable, "-c", source], env=settings)
            return [float(number) for number in printed.split()]

        return call


@dataclasses.dataclass(frozen=True)
class Transformer:
    """The first loss of a GPT-2 with random weights, and the norm of its gradient."""

    layers: int = 12
    width: int = 256
    tokens: int = 64
    is_cold = True


Workload = Circuit | Classifier | Feedback | Model | TinyCall | Adapt | NewProcess | Transformer | Structured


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
    molecule = json.loads((DATA / "lih.json").read_text())

    def gates() -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from (("x", (wire,)) for wire in range(4))
        for _ in range(6):
            yield from ((name, (wire,)) for wire in range(12) for name in ("ry", "rz"))
            yield from (("cnot", (wire, wire + 1)) for wire in range(11))

    return dataclasses.replace(_numbered(12, gates()), terms=[tuple(term) for term in molecule["terms"]], gradient=True)


def adapt() -> Adapt:
    """The pool has a Pauli rotation for each of LiH's single and double excitations that keep the spin."""
    start = dataclasses.replace(vqe(), gates=[Gate("x", (wire,)) for wire in range(4)])
    pool = [
        Gate("pauli_rot", (*full, *empty), word=word)
        for word in ("XXXY", "XY")
        for full in itertools.combinations(range(4), len(word) // 2)
        for empty in itertools.combinations(range(4, 12), len(word) // 2)
        if sum(wire % 2 for wire in full) == sum(wire % 2 for wire in empty)
    ]
    return Adapt(start, pool)


def pauli_rotations(qubits: int = 12, count: int = 800) -> Circuit:
    """As in a Trotter step of UCCSD: eight rotations share an angle, with factors of ±1/8."""
    rng, gates = random.Random(0), []
    for k in range(count):
        wires = tuple(sorted(rng.sample(range(qubits), rng.randint(2, 8))))
        word = "".join(rng.choices("XYZ", k=len(wires)))
        gates.append(Gate("pauli_rot", wires, k // 8, word=word, scale=rng.choice((-0.125, 0.125))))
    return Circuit(qubits, gates, _z_terms(qubits, [(wire,) for wire in range(qubits)]), gradient=True, is_cold=True)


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


WARM_UPS = [dataclasses.replace(layers(qubits, 4), gradient=True) for qubits in (4, 13)]
"""What a tool runs before a first result is timed. Small and large registers have kernels of their own."""
MAIN: dict[str, Callable[[], Workload]] = {
    "layers": lambda: layers(20, 10),
    "layers, complex64": lambda: dataclasses.replace(layers(20, 10), single_precision=True),
    "vqe": vqe,
    "qaoa": qaoa,
    "classifier": Classifier,
    "feedback": Feedback,
    **{name: functools.partial(STRUCTURED.__getitem__, name) for name in STRUCTURED},
    "gpt2": Model,
    "tiny call": TinyCall,
}
FIRST_RESULTS: dict[str, Callable[[], Workload]] = {
    "cold": lambda: dataclasses.replace(layers(10, 50), is_cold=True),
    "cold gradient": pauli_rotations,
    "adapt": adapt,
    "new process": NewProcess,
    "transformer": Transformer,
    "eager": lambda: dataclasses.replace(layers(10, 50), is_eager=True),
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
    """A named workload, or `family:qubits`."""
    family, _, qubits = name.partition(":")
    return FAMILIES[family](int(qubits)) if qubits else (MAIN | FIRST_RESULTS)[name]()
