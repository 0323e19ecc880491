"""What a quantum device must offer to be a target."""

from __future__ import annotations

import abc
from collections.abc import Collection
from typing import Any

from bridge import ext
from bridge.ext import ir
from dialects.quantum.devices import lowering


class Device(ext.Target):
    """Holds one register at a time. XLA runs the classical part of a program, and calls these methods in order.

    Wires are distinct and in range. Each readout is optional, and must leave the register as it is.
    """

    gates: Collection[str]
    """The names of the gates that it has, as in `dialects.quantum`. All others are decomposed into these."""

    @abc.abstractmethod
    def allocate(self, qubits: int, seed: int) -> None:
        """Start again with this many qubits in the zero state. `seed` follows torch's generator, from 0 to 2^63."""

    @abc.abstractmethod
    def gate(self, name: str, wires: tuple[int, ...], angles: tuple[float, ...]) -> None:
        """Apply one of `gates`. Controls come first."""

    @abc.abstractmethod
    def measure(self, wire: int) -> bool:
        """Measure Z on one wire, and collapse the register."""

    def expval(self, word: str) -> float:
        """The expectation value of a Pauli word over all wires."""
        raise NotImplementedError

    def probs(self, wires: tuple[int, ...]) -> Any:
        """The probability of each outcome, with the first wire as the most significant bit."""
        raise NotImplementedError

    def sample(self, wires: tuple[int, ...], shots: int) -> Any:
        """Zeros and ones, of shape (shots, wires)."""
        raise NotImplementedError

    def offers(self, readout: str) -> bool:
        """Whether it has `expval`, `probs` or `sample`."""
        return getattr(type(self), readout) is not getattr(Device, readout)

    def lower(self, module: ir.Operation) -> None:
        """Replace the program's quantum ops by calls to this device, or raise a `BridgeError` for one that it lacks."""
        lowering.lower(module, self)
