"""The custom calls into the native kernels. The storage has a row of 64-bit words for each copy."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from bridge import hlo, kernels
from bridge.ext import ir
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators.schedule import Schedule, integer_table
from dialects.quantum.simulators.simulator import STATE, Pauli, Simulator, Tensor
from dialects.quantum.simulators.statevector.native import angles, paulis, queue, state, walks
from dialects.quantum.simulators.statevector.native.state import Machine, Tuning

Kernel = Callable[[Machine, kernels.Frame], None]

TUNING = Tuning(kernels.vector_bytes())
_SHORT_QUEUE, _MEDIUM_QUEUE = 32, 80
_MIN_PIECES = 64
_COMPANIONS: dict[Kernel, Sequence[Callable[[kernels.Frame], None]]] = {
    queue.apply: [angles.matrices],
    queue.unapply: [angles.matrices, angles.gradients],
}
"""Small kernels that are compiled with a large one. A library of their own would take longer than they do."""
_SOURCES = [
    "dialects.quantum.ir.validation",
    "dialects.quantum.simulators.schedule",
    "dialects.quantum.simulators.steps",
    "dialects.quantum.simulators.statevector.native",
]
"""The modules that determine the kernels' code, and so the key of the disk cache."""


@functools.cache
def _library(machine: Machine, kernel: Kernel) -> kernels.Library:
    """One library for each kernel, so that a program waits only for those that it uses."""
    tuning = (
        ""
        if machine.tuning == Tuning(machine.tuning.vector_bytes)
        else "_".join(map(str, dataclasses.astuple(machine.tuning)))
    )
    job = f"planned_{kernel.__name__}" if machine.plans else kernel.__name__
    name = f"quantum_{job}_{machine.halves}x{machine.lanes}xf{8 * machine.real.itemsize}{tuning}"
    generators = {companion.__name__: companion for companion in _COMPANIONS.get(kernel, ())}
    generators["run"] = functools.partial(kernel, machine)
    return kernels.Library(name, generators, sources=_SOURCES, parameters=(machine, kernel.__module__))


def _wire_vector(wires: Sequence[Wire]) -> Tensor:
    return hlo.reshape(integer_table([(wire,) for wire in wires], 1), [len(wires)])


class NativeSimulator(Simulator):
    max_controls = state.MAX_CONTROLS
    supports_conditions = True

    def __init__(self, layout: Layout, halves: int) -> None:
        super().__init__(layout, halves)
        self.machine = Machine(TUNING, layout.real, halves)
        self.vectors = max(2**layout.qubits // self.machine.lanes, 2**state.BLOCK_BITS)
        self._plans = 2 * TUNING.vector_bytes * self.vectors >= min(TUNING.planned, TUNING.tile // halves)
        is_tiled = self.vectors > self.machine.tile_vectors
        self.capacity = state.MAX_QUEUED if is_tiled else _MEDIUM_QUEUE * halves if self._plans else _SHORT_QUEUE

    @property
    def storage_type(self) -> ir.Type:
        amplitudes = self.halves * self.vectors * self.machine.tuning.vector_bytes // 4
        words = state.HEADER_WORDS + self.capacity * state.ENTRY_WORDS + amplitudes
        return hlo.tensor_type((self.layout.copies, words), torch.int64)

    def _target(self, kernel: Kernel, name: str = "run") -> str:
        plans = self._plans and kernel in (queue.apply, queue.unapply)
        return _library(dataclasses.replace(self.machine, plans=plans), kernel).target(name)

    def call_on_angles(self, kernel: Callable[..., None], operands: Sequence[Tensor], shape: hlo.Shape) -> Tensor:
        """Call one of the kernels in `angles`."""
        target = self._target(queue.apply if self.halves == 1 else queue.unapply, kernel.__name__)
        return hlo.custom_call(target, [hlo.tensor_type(shape, torch.float64)], operands)[0]

    def _call(self, kernel: Kernel, operands: Sequence[Tensor], result: hlo.Spec | None = None) -> Tensor:
        """Even a readout passes the storage through, or XLA would copy it for the next gate."""
        types = [self.storage_type, *([result.type] if result else [])]
        results = hlo.custom_call(self._target(kernel), types, [self.storage, *operands], in_place={0: 0})
        self.storage = results[0]
        return results[-1]

    def _per_copy(self, *shape: int, dtype: torch.dtype = torch.float64) -> hlo.Spec:
        return hlo.Spec((self.layout.copies, *shape), dtype)

    def allocate(self) -> None:
        sizes = hlo.constant([self.layout.qubits, self.vectors, self.capacity])
        (self.storage,) = hlo.custom_call(
            _library(self.machine, queue.allocate).target("run"), [self.storage_type], [sizes]
        )

    def apply(self, schedule: Schedule, *, before_readout: bool) -> None:
        self._call(queue.apply, [schedule.table, schedule.shared, schedule.batched, hlo.constant(before_readout)])

    def unapply(self, schedule: Schedule) -> Tensor:
        cotangents = hlo.Spec(schedule.cotangents_shape, torch.float64)
        return self._call(queue.unapply, [schedule.table, schedule.shared, schedule.batched], cotangents)

    def can_defer(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> bool:
        return matrix.type.shape[1:] == [4, 4] and not controls

    def apply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> None:
        self._call(walks.apply_isometry, [_wire_vector([*controls, *wires]), hlo.convert(matrix, torch.complex128)])

    def unapply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> Tensor:
        operands = [_wire_vector([*controls, *wires]), hlo.convert(matrix, torch.complex128)]
        return self._call(
            walks.unapply_isometry, operands, self._per_copy(*matrix.type.shape[1:], dtype=torch.complex128)
        )

    def paulis(self, terms: Sequence[Pauli], half: int = STATE) -> Tensor:
        return self._call(paulis.paulis, [paulis.term_table(terms), hlo.constant(half)], self._per_copy(len(terms)))

    def add_paulis(self, terms: Sequence[Pauli], weights: Tensor) -> None:
        self._call(paulis.add_paulis, [paulis.term_table(terms), weights])

    def probabilities(self, wires: Sequence[Wire]) -> Tensor:
        if len(wires) == 1:
            return self._call(paulis.wire_probabilities, [_wire_vector(wires)], self._per_copy(2))
        outcomes = 2 ** len(wires)
        pieces = max(outcomes, min(_MIN_PIECES, 2**self.layout.qubits))
        weights = self._call(walks.probabilities, [_wire_vector(wires)], self._per_copy(pieces))
        return hlo.reduce("add", hlo.reshape(weights, (self.layout.copies, outcomes, pieces // outcomes)), [2])

    def add_diagonal(self, wires: Sequence[Wire], weights: Tensor) -> None:
        self._call(walks.add_diagonal, [_wire_vector(wires), weights])

    def read(self, half: int = STATE) -> Tensor:
        amplitudes = self._per_copy(2**self.layout.qubits, dtype=self.layout.dtype)
        return self._call(walks.read, [_wire_vector([]), hlo.constant(half)], amplitudes)

    def write(self, amplitudes: Tensor, half: int = STATE) -> None:
        self._call(walks.write_state if half == STATE else walks.add_cotangent, [_wire_vector([]), amplitudes])
