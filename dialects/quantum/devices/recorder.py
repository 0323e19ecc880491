"""A device that writes down what it is asked to do."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from bridge import BridgeError, ext
from dialects.quantum.devices.interface import Device
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.matrices import PAULIS

_STATES_AT_ONCE = 3


class _StateVector(Device):
    """Slow and plain, so that a recorder on its own still gives true outcomes."""

    gates = tuple(GATES)

    def allocate(self, qubits: int, seed: int) -> None:
        fix = "record a device that can hold it, as in Recorder(Stim())"
        ext.require_memory(_STATES_AT_ONCE * 16 << qubits, f"a register of {qubits} qubits", fix)
        self._random = np.random.default_rng(seed)
        self._state = np.eye(1, 2**qubits, dtype=complex).reshape([2] * qubits)

    @staticmethod
    def _times(matrix: np.ndarray, state: np.ndarray, wires: tuple[int, ...]) -> np.ndarray:
        """The matrix acts on the last of `wires`, where the others are 1."""
        front = np.moveaxis(state, wires, range(len(wires)))
        rows = front.reshape(2 ** len(wires), -1).copy()
        rows[-len(matrix) :] = matrix @ rows[-len(matrix) :]
        return np.moveaxis(rows.reshape(front.shape), range(len(wires)), wires)

    def gate(self, name: str, wires: tuple[int, ...], angles: tuple[float, ...]) -> None:
        for factor, angle in zip(GATES[name].factors, angles or (0.0,), strict=True):
            self._state = self._times(factor.at(angle), self._state, wires)

    def measure(self, wire: int) -> bool:
        chances = self.probs((wire,))
        bit = int(self._random.random() * chances.sum() >= chances[0])
        self._state = self._times(np.diag([1 - bit, bit]) / np.sqrt(chances[bit]), self._state, (wire,))
        return bool(bit)

    def expval(self, word: str) -> float:
        turned = self._state
        for wire, letter in enumerate(word):
            turned = self._times(PAULIS[letter], turned, (wire,))
        return float(np.vdot(self._state, turned).real)

    def probs(self, wires: tuple[int, ...]) -> np.ndarray:
        return (abs(np.moveaxis(self._state, wires, range(len(wires)))) ** 2).reshape(2 ** len(wires), -1).sum(1)

    def sample(self, wires: tuple[int, ...], shots: int) -> np.ndarray:
        outcomes = self._random.choice(2 ** len(wires), (shots, 1), p=self.probs(wires))
        return outcomes >> np.arange(len(wires))[::-1] & 1


class Recorder(Device):
    """Appends each call to `calls`, and passes it on to `device`, or else to a small simulator.

    `gates` narrows the set of gates, to show what a device with only those would get.
    """

    def __init__(self, device: Device | None = None, *, gates: Collection[str] | None = None) -> None:
        if not isinstance(device, Device | None):
            raise BridgeError(f"{device!r} is not a device", fix="pass a Device, or name the gates with gates=...")
        self.device = _StateVector() if device is None else device
        self.gates = self.device.gates if gates is None else gates
        if device is not None and (missing := set(self.gates) - set(device.gates)):
            raise BridgeError(f"the device has no {', '.join(sorted(missing))}", fix="name only gates that it has")
        self.calls: list[tuple[Any, ...]] = []

    def offers(self, readout: str) -> bool:
        return self.device.offers(readout)

    def allocate(self, qubits: int, seed: int) -> None:
        self.calls.append(("allocate", qubits))
        self.device.allocate(qubits, seed)

    def gate(self, name: str, wires: tuple[int, ...], angles: tuple[float, ...]) -> None:
        self.calls.append((name, wires, angles))
        self.device.gate(name, wires, angles)

    def measure(self, wire: int) -> bool:
        bit = self.device.measure(wire)
        self.calls.append(("measure", wire, bit))
        return bit

    def expval(self, word: str) -> float:
        self.calls.append(("expval", word))
        return self.device.expval(word)

    def probs(self, wires: tuple[int, ...]) -> Any:
        self.calls.append(("probs", wires))
        return self.device.probs(wires)

    def sample(self, wires: tuple[int, ...], shots: int) -> Any:
        self.calls.append(("sample", wires, shots))
        return self.device.sample(wires, shots)
