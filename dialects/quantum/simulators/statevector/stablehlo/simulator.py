"""The simulator's methods. The storage is the amplitudes, of shape (halves, copies, 2^qubits)."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bridge import BridgeError, hlo
from bridge.ext import ir
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators import schedule as columns
from dialects.quantum.simulators.schedule import Schedule, complex_entries
from dialects.quantum.simulators.simulator import COTANGENT, STATE, Pauli, Simulator, Tensor, conjugate_transpose
from dialects.quantum.simulators.statevector.stablehlo.algebra import contract, repeat, take
from dialects.quantum.simulators.statevector.stablehlo.basis import Basis
from dialects.quantum.simulators.statevector.stablehlo.blocks import Blocks
from dialects.quantum.simulators.statevector.stablehlo.paulis import Terms
from dialects.quantum.simulators.statevector.stablehlo.stepping import RuntimeStep, matrices_of
from dialects.quantum.simulators.steps import Step

_MIN_LOCAL_QUBITS = 4
"""A register is split only if this many of its qubits remain on each device."""


class StablehloSimulator(Simulator):
    def __init__(self, layout: Layout, halves: int, devices: int = 1) -> None:
        super().__init__(layout, halves)
        if devices.bit_count() != 1:
            raise BridgeError(f"a register cannot be split over {devices} devices", fix="use 2, 4, 8, ... of them")
        outer = devices.bit_length() - 1
        self._basis = Basis(layout.qubits, outer if layout.qubits - outer >= _MIN_LOCAL_QUBITS else 0)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.halves, self.layout.copies, 2**self.layout.qubits

    @property
    def storage_type(self) -> ir.Type:
        return hlo.tensor_type(self._shape, self.layout.dtype)

    def allocate(self) -> None:
        is_first = hlo.compare("EQ", hlo.iota(self._shape, 0) | hlo.iota(self._shape, 2), 0)
        self.storage = self._basis.split(hlo.convert(is_first, self.layout.dtype))

    def run(self, steps: Sequence[Step], *, before_readout: bool) -> None:
        blocks = Blocks(steps, self._basis, self.layout.copies)
        if blocks.is_worthwhile:
            self.storage = blocks.apply(Schedule(steps, self.layout.copies), self.storage)
        elif steps:
            super().run(steps, before_readout=before_readout)

    def undo(self, steps: Sequence[Step]) -> dict[Step, Tensor]:
        blocks = Blocks(steps, self._basis, self.layout.copies)
        if not blocks.is_worthwhile:
            return super().undo(steps)
        schedule = Schedule(steps, self.layout.copies, folding=False)
        self.storage, cotangents = blocks.unapply(schedule, self.storage)
        return schedule.gradients(cotangents)

    def _runtime_step(self, row: Tensor, matrices: Tensor) -> RuntimeStep:
        basis, bit = self._basis, 1 << (self.layout.qubits - 1 - hlo.pick(row, 0, columns.TARGET))
        matrix = complex_entries(hlo.pick(matrices, 1, hlo.pick(row, 0, columns.MATRIX)))
        is_active = basis.has_all(basis.index_mask(hlo.pick(row, 0, columns.CONTROLS)))
        return RuntimeStep(matrix, basis.has_all(bit), is_active, lambda x: basis.flipped(x, bit))

    def apply(self, schedule: Schedule, *, before_readout: bool) -> None:
        matrices = matrices_of(schedule, self.layout.copies)

        def step(position: hlo.Size, storage: Tensor) -> list[Tensor]:
            return [self._runtime_step(hlo.pick(schedule.table, 0, position), matrices).apply(storage)]

        (self.storage,) = repeat(schedule.count, step, self.storage)

    def unapply(self, schedule: Schedule) -> Tensor:
        matrices = matrices_of(schedule, self.layout.copies)

        def step(done: hlo.Size, after: Tensor, cotangents: Tensor) -> list[Tensor]:
            row = hlo.pick(schedule.table, 0, schedule.count - 1 - done)
            before, found = self._runtime_step(row, matrices).unapply(after)
            place: hlo.Shape = [0, hlo.pick(row, 0, columns.MATRIX), 0]
            return [before, hlo.update_slice(cotangents, hlo.unsqueeze(found, 1), place)]

        zeros = hlo.full(schedule.cotangents_shape, 0, torch.float64)
        self.storage, cotangents = repeat(schedule.count, step, self.storage, zeros)
        return cotangents

    def _multiply(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> tuple[Tensor, Tensor]:
        """Apply a matrix of any shape to the first outcomes of `wires`. Returns its input and its output."""
        basis, size, (rows, width) = self._basis, 2 ** len(wires), matrix.shape[1:]
        places = basis.places_with([*controls, *wires], last=True)
        arranged = basis.rearranged(self.storage, basis.wires(), places)
        groups = hlo.reshape(arranged, (*self._shape[:2], self._shape[2] // size, size))
        is_active = hlo.compare("EQ", ~hlo.iota((groups.shape[2], 1)) & (2 ** len(controls) - 1), 0)
        given = hlo.select(is_active, hlo.narrow(groups, 3, 0, width), 0)
        product = contract(given, -1, hlo.full((*self._shape[:2], rows, width), matrix, self.layout.dtype), -1)
        changed = hlo.select(is_active, hlo.pad(product, 0, [0] * 4, [0, 0, 0, size - rows]), groups)
        self.storage = basis.rearranged(hlo.reshape(changed, self._shape), places, basis.wires())
        return given, product

    def apply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> None:
        self._multiply(matrix, wires, controls)

    def unapply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> Tensor:
        after, before = self._multiply(conjugate_transpose(matrix), wires, controls)
        return contract(hlo.pick(after, 0, COTANGENT), -2, hlo.conjugate(hlo.pick(before, 0, STATE)), -2)

    def paulis(self, terms: Sequence[Pauli], half: int = STATE) -> Tensor:
        return Terms(terms, self._basis).overlaps(self.read(half), self.read())

    def probabilities(self, wires: Sequence[Wire]) -> Tensor:
        basis, state = self._basis, self.read()
        chances = hlo.convert(hlo.unary("real", hlo.conjugate(state) * state), torch.float64)
        if len(wires) == 1:
            is_one = basis.has_all(basis.index_mask(1 << wires[0]))
            return hlo.stack([hlo.reduce("add", hlo.select(side, chances, 0), [1]) for side in (~is_one, is_one)], 1)
        if not all(isinstance(wire, int) and wire == place for place, wire in enumerate(wires)):
            chances = basis.rearranged(chances, basis.wires(), basis.places_with(wires))
        count = 2 ** len(wires)
        return hlo.reduce("add", hlo.reshape(chances, (self.layout.copies, count, self._shape[2] // count)), [2])

    def read(self, half: int = STATE) -> Tensor:
        return self._basis.split(hlo.pick(self.storage, 0, half))

    def _set(self, half: int, amplitudes: Tensor) -> None:
        halves = [self._basis.split(amplitudes) if k == half else self.read(k) for k in range(self.halves)]
        self.storage = self._basis.split(hlo.stack(halves))

    def write(self, amplitudes: Tensor, half: int = STATE) -> None:
        self._set(half, amplitudes if half == STATE else amplitudes + self.read(half))

    def add_paulis(self, terms: Sequence[Pauli], weights: Tensor) -> None:
        self._set(COTANGENT, Terms(terms, self._basis).add_to(self.read(COTANGENT), weights, self.read()))

    def add_diagonal(self, wires: Sequence[Wire], weights: Tensor) -> None:
        factors = take(weights, self._basis.outcomes(wires))
        self.write(self.read() * hlo.convert(factors, self.layout.dtype), COTANGENT)
