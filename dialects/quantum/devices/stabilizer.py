"""Clifford circuits of many qubits, on Stim's sampler and its tableau simulator."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge import BridgeError, ext
from dialects.quantum.devices import lowering, sampler
from dialects.quantum.devices.interface import Device
from dialects.quantum.ir.gates import GATES


class Stim(Device):
    """A device on Stim's stabilizer simulator: the Clifford gates, on many qubits.

    Creating one raises a `BridgeError` if Stim is not installed, and so does compiling any other gate for it.
    """

    gates = sampler.CLIFFORD_GATES

    def __init__(self) -> None:
        try:
            import stim
        except ImportError:
            raise BridgeError("Stim is not installed", fix="pip install stim") from None
        self._stim: Any = stim

    def lower(self, module: ext.ir.Operation) -> None:
        """Give Stim's sampler each `shots` that it can run whole, and the tableau simulator the rest."""
        lowering.refuse_forced_method()
        lowering.lower(module, self, sampler.lower_shots(module))

    def _seed(self) -> int:
        return int(self._random.integers(2**63))

    def allocate(self, qubits: int, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._tableau = self._stim.TableauSimulator(seed=self._seed())
        self._tableau.set_num_qubits(qubits)

    def gate(self, name: str, wires: tuple[int, ...], angles: tuple[float, ...]) -> None:
        self._tableau.do(self._stim.CircuitInstruction(GATES[name].stim, wires))

    def measure(self, wire: int) -> bool:
        return self._tableau.measure(wire)

    def expval(self, word: str) -> float:
        return self._tableau.peek_observable_expectation(self._stim.PauliString(word))

    def probs(self, wires: tuple[int, ...]) -> np.ndarray:
        found, pending = np.zeros(2 ** len(wires)), [(self._tableau, 0, 0, 1.0)]
        while pending:
            tableau, done, outcome, chance = pending.pop()
            if done == len(wires):
                found[outcome] = chance
            elif sign := tableau.peek_z(wires[done]):
                pending.append((tableau, done + 1, 2 * outcome + (sign < 0), chance))
            else:
                for bit in (False, True):
                    branch = tableau.copy(copy_rng=True)
                    branch.postselect_z(wires[done], desired_value=bit)
                    pending.append((branch, done + 1, 2 * outcome + bit, chance / 2))
        return found

    def sample(self, wires: tuple[int, ...], shots: int) -> np.ndarray:
        return np.array([self._tableau.copy(seed=self._seed()).measure_many(*wires) for _ in range(shots)])
