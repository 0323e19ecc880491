"""The simulator in StableHLO alone. The storage is the amplitudes, of shape (halves, copies, 2^qubits)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from bridge import hlo
from bridge.ext import ir
from dialects.quantum import schedule as columns
from dialects.quantum.schedule import Schedule, complex_entries, integer_table, real_entries
from dialects.quantum.simulator import COTANGENT, STATE, Pauli, Simulator, Tensor
from dialects.quantum.steps import Wire


def _take(x: Tensor, indices: Tensor) -> Tensor:
    """`x[..., indices]`."""
    last, rank = x.ndim - 1, indices.ndim
    taken = hlo.gather(hlo.transpose(x, [last, *range(last)]), [indices])
    return hlo.transpose(taken, [*range(rank, rank + last), *range(rank)])


def _repeat(count: int, body: Callable[..., Sequence[Tensor]], *carry: Tensor) -> Sequence[Tensor]:
    """A loop over a table keeps XLA's compile time the same for any number of rows."""
    return body(0, *carry) if count == 1 else hlo.for_loop(count, body, carry) if count else carry


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """Σ conj(a) b over the last dimension, in complex128."""
    return hlo.reduce("add", hlo.convert(hlo.conjugate(a) * b, torch.complex128), [a.ndim - 1])


def _index_mask(mask: Wire, qubits: int) -> Tensor:
    """A mask of wires as a mask of an index's bits, where wire 0 is the most significant."""
    wires = hlo.iota([qubits])
    return hlo.reduce("or", ((hlo.as_tensor(mask, torch.int64) >> wires) & 1) << (qubits - 1 - wires), [0])


def _pauli_times(state: Tensor, row: Tensor, qubits: int) -> Tensor:
    flips, signs = (_index_mask(hlo.pick(row, 0, column), qubits) for column in (0, 1))
    sources = hlo.iota([2**qubits]) ^ flips
    turns = (hlo.pick(row, 0, 2) + 2 * hlo.unary("popcnt", sources & signs)) & 3
    return _take(state, sources) * hlo.gather(hlo.constant([1, 1j, -1, -1j], state.dtype), [turns])


def _term_table(terms: Sequence[Pauli]) -> Tensor:
    return integer_table([(term.flips, term.signs, term.ys) for term in terms], 3)


def _pauli_sum_times(state: Tensor, terms: Sequence[Pauli], weights: Tensor, start: Tensor) -> Tensor:
    """`start` + Σ weight P |state⟩, on amplitudes of shape (copies, 2^qubits)."""
    table, qubits = _term_table(terms), state.type.shape[-1].bit_length() - 1

    def add_term(k: hlo.Size, total: Tensor) -> list[Tensor]:
        weight = hlo.convert(hlo.narrow(weights, 1, k, 1), state.dtype)
        return [total + weight * _pauli_times(state, hlo.pick(table, 0, k), qubits)]

    return _repeat(len(terms), add_term, start)[0]


def _pauli_overlaps(bra: Tensor, ket: Tensor, terms: Sequence[Pauli]) -> Tensor:
    """Re ⟨bra|P|ket⟩ for each term."""
    table, qubits = _term_table(terms), ket.type.shape[-1].bit_length() - 1

    def one_term(k: hlo.Size, values: Tensor) -> list[Tensor]:
        value = hlo.unary("real", _overlap(bra, _pauli_times(ket, hlo.pick(table, 0, k), qubits)))
        return [hlo.update_slice(values, hlo.unsqueeze(value, 1), [0, k])]

    return _repeat(len(terms), one_term, hlo.full((ket.shape[0], len(terms)), 0, torch.float64))[0]


class _Row:
    """One step of a schedule, at run time."""

    def __init__(self, schedule: Schedule, matrices: Tensor, position: hlo.Size, qubits: int) -> None:
        row = hlo.pick(schedule.table, 0, position)
        self.number = hlo.pick(row, 0, columns.MATRIX)
        self.matrix = complex_entries(hlo.pick(matrices, 1, self.number))
        index, bit = hlo.iota([2**qubits]), 1 << (qubits - 1 - hlo.pick(row, 0, columns.TARGET))
        controls = _index_mask(hlo.pick(row, 0, columns.CONTROLS), qubits)
        self.partners = index ^ bit
        self.is_one = hlo.compare("NE", index & bit, 0)
        self.is_active = hlo.compare("EQ", index & controls, controls)

    def times(self, state: Tensor, matrix: Tensor) -> Tensor:
        flat = hlo.reshape(hlo.convert(matrix, state.dtype), (matrix.shape[0], 4))
        m00, m01, m10, m11 = (hlo.narrow(flat, 1, k, 1) for k in range(4))
        mixed = hlo.select(self.is_one, m11, m00) * state + hlo.select(self.is_one, m10, m01) * _take(
            state, self.partners
        )
        return hlo.select(self.is_active, mixed, state)

    def cotangent(self, after: Tensor, before: Tensor) -> Tensor:
        """Entry (a, b) is Σ after[a] conj(before[b])."""
        same, other = before, _take(before, self.partners)
        zero, one = (hlo.select(self.is_active & side, after, 0) for side in (~self.is_one, self.is_one))
        entries = [_overlap(same, zero), _overlap(other, zero), _overlap(other, one), _overlap(same, one)]
        return hlo.reshape(hlo.stack(entries, 1), (after.shape[0], 2, 2))


def conjugate_transpose(matrix: Tensor) -> Tensor:
    rank = matrix.ndim
    return hlo.conjugate(hlo.transpose(matrix, [*range(rank - 2), rank - 1, rank - 2]))


class PortableSimulator(Simulator):
    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.halves, self.layout.copies, 2**self.layout.qubits

    @property
    def storage_type(self) -> ir.Type:
        return hlo.tensor_type(self._shape, self.layout.dtype)

    def allocate(self) -> None:
        is_first = hlo.compare("EQ", hlo.iota(self._shape, 0) | hlo.iota(self._shape, 2), 0)
        self.storage = hlo.convert(is_first, self.layout.dtype)

    def _matrices(self, schedule: Schedule) -> Tensor:
        shared = hlo.broadcast_to(schedule.shared, (self.layout.copies, *schedule.shared.shape))
        return hlo.concatenate([shared, schedule.batched], 1)

    def apply(self, schedule: Schedule, *, before_readout: bool) -> None:
        matrices = self._matrices(schedule)

        def step(position: hlo.Size, storage: Tensor) -> list[Tensor]:
            row = _Row(schedule, matrices, position, self.layout.qubits)
            return [row.times(storage, row.matrix)]

        (self.storage,) = _repeat(schedule.count, step, self.storage)

    def unapply(self, schedule: Schedule) -> Tensor:
        matrices = self._matrices(schedule)

        def step(done: hlo.Size, after: Tensor, cotangents: Tensor) -> list[Tensor]:
            row = _Row(schedule, matrices, schedule.count - 1 - done, self.layout.qubits)
            before = row.times(after, conjugate_transpose(row.matrix))
            found = real_entries(row.cotangent(hlo.pick(after, 0, COTANGENT), hlo.pick(before, 0, STATE)))
            return [before, hlo.update_slice(cotangents, found, [0, row.number, 0])]

        zeros = hlo.full(schedule.cotangents_shape, 0, torch.float64)
        self.storage, cotangents = _repeat(schedule.count, step, self.storage, zeros)
        return cotangents

    def _places(self, wires: Sequence[Wire]) -> tuple[Tensor, Tensor]:
        """For each index, its position when sorted by the outcome of `wires`; and the inverse of that."""
        qubits, index = self.layout.qubits, hlo.iota([2**self.layout.qubits])
        every = hlo.iota([qubits])
        # A wire's rank is its place among `wires`, or else after them, in order.
        ranks, skipped = hlo.full([qubits], -1, torch.int64), hlo.full([qubits], 0, torch.int64)
        for place, wire in enumerate(wires):
            ranks = hlo.select(hlo.compare("EQ", every, wire), place, ranks)
            skipped += hlo.convert(every > wire, torch.int64)
        own, new = qubits - 1 - every, qubits - 1 - hlo.select(ranks < 0, len(wires) + every - skipped, ranks)

        def moved(source: Tensor, target: Tensor) -> Tensor:
            return hlo.reduce("or", ((hlo.unsqueeze(index, 1) >> source) & 1) << target, [1])

        return moved(own, new), moved(new, own)

    def _grouped(self, x: Tensor, wires: Sequence[Wire]) -> Tensor:
        """The last dimension as two: the outcome of `wires`, and that of the others."""
        sizes = 2 ** len(wires), 2 ** (self.layout.qubits - len(wires))
        return hlo.reshape(_take(x, self._places(wires)[1]), (*x.shape[:-1], *sizes))

    def _ungrouped(self, x: Tensor, wires: Sequence[Wire]) -> Tensor:
        return _take(hlo.reshape(x, (*x.shape[:-2], 2**self.layout.qubits)), self._places(wires)[0])

    def _multiply(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> tuple[Tensor, Tensor]:
        """Apply a matrix of any shape to the first outcomes of `wires`. Returns its input and its output."""
        groups, size = self._grouped(self.storage, [*controls, *wires]), 2 ** len(wires)
        start, (rows, width) = groups.shape[2] - size, matrix.shape[1:]
        given = hlo.narrow(groups, 2, start, width)
        factor = hlo.full((self.halves, self.layout.copies, rows, width), matrix, self.layout.dtype)
        product = hlo.dot(factor, given, ([3], [2]), ([0, 1], [0, 1]))
        padded = hlo.pad(product, 0, [0] * 4, [0, 0, size - rows, 0])
        self.storage = self._ungrouped(hlo.update_slice(groups, padded, [0, 0, start, 0]), [*controls, *wires])
        return given, product

    def apply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> None:
        self._multiply(matrix, wires, controls)

    def unapply_isometry(self, matrix: Tensor, wires: Sequence[Wire], controls: Sequence[Wire]) -> Tensor:
        after, before = self._multiply(conjugate_transpose(matrix), wires, controls)
        return hlo.dot(hlo.pick(after, 0, COTANGENT), hlo.conjugate(hlo.pick(before, 0, STATE)), ([2], [2]), ([0], [0]))

    def paulis(self, terms: Sequence[Pauli], half: int = STATE) -> Tensor:
        return _pauli_overlaps(self.read(half), self.read(), terms)

    def probabilities(self, wires: Sequence[Wire]) -> Tensor:
        groups = self._grouped(self.read(), wires)
        return hlo.unary("real", _overlap(groups, groups))

    def read(self, half: int = STATE) -> Tensor:
        return hlo.pick(self.storage, 0, half)

    def _set(self, half: int, amplitudes: Tensor) -> None:
        self.storage = hlo.update_slice(self.storage, hlo.unsqueeze(amplitudes, 0), [half, 0, 0])

    def write(self, amplitudes: Tensor, half: int = STATE) -> None:
        self._set(half, amplitudes if half == STATE else amplitudes + self.read(half))

    def add_paulis(self, terms: Sequence[Pauli], weights: Tensor) -> None:
        self._set(COTANGENT, _pauli_sum_times(self.read(), terms, weights, self.read(COTANGENT)))

    def add_diagonal(self, wires: Sequence[Wire], weights: Tensor) -> None:
        outcomes = self._places(wires)[0] >> (self.layout.qubits - len(wires))
        self.write(self.read() * hlo.convert(_take(weights, outcomes), self.layout.dtype), COTANGENT)
