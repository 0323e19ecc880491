"""Kernels that visit amplitudes one by one, in the order of chosen wires. Operand 1 lists those wires."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.ir.validation import MAX_UNITARY_WIRES
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native import support
from dialects.quantum.simulators.statevector.native.numbers import Accumulator, Complex
from dialects.quantum.simulators.statevector.native.state import WIRES, Machine, State, for_each_copy, summed_in_shares

_MAX_THREADED_COTANGENT = 1 << 12


class _Walk:
    """The index of each basis state, counted with the listed wires as the highest bits and the rest in order."""

    def __init__(self, state: State, frame: Frame) -> None:
        self.qubits, self.listed = state.header[layout.QUBITS], frame.operand_shape(1)[0]
        self._origin, self.columns = state.header[layout.ORIGIN], k.allocate(WIRES, torch.int64)
        wires, taken, bit = frame.operand(1, torch.int64), k.variable(0), k.variable(self.qubits)

        def append(wire: Value) -> None:
            bit.set(bit - 1)
            self.columns[bit] = state.flips[wire]

        with k.loop(self.listed) as place:
            append(wires[place])
            taken.set(taken | 1 << wires[place])
        with k.loop(self.qubits) as wire, k.when(taken >> wire & 1 == 0):
            append(wire)
        self._carries = self.carries(0)

    def carries(self, lowest: Value | int) -> Pointer:
        """Entry b changes the index when a count over the bits from `lowest` up comes to have b trailing zeros."""
        changes, total = k.allocate(WIRES + 1, torch.int64), k.variable(0)
        with k.loop(lowest, self.qubits) as bit:
            total.set(total ^ self.columns[bit])
            changes[bit - lowest] = total
        changes[self.qubits - lowest] = 0
        return changes

    def index_of(self, number: Value) -> Value:
        return self._origin ^ layout.combined(self.columns, number)

    @contextlib.contextmanager
    def over(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        with _counting(start, stop, self.index_of(start), self._carries) as visited:
            yield visited


@contextlib.contextmanager
def _counting(start: Value | int, stop: Value | int, first: Value, carries: Pointer) -> Iterator[tuple[Value, Value]]:
    index = k.variable(first)
    with k.loop(start, stop) as number:
        yield number, index.get()
        index.set(index ^ carries[k.trailing_zeros(number + 1)])


def _walking(visit: Callable[..., None], machine: Machine, frame: Frame, *, in_pieces: bool = False) -> None:
    """Share out the basis states, or the result's pieces, to `visit(frame, copy, state, walk, start, stop)`."""

    def pieces(thread: Value, start: Value, stop: Value, address: Pointer, header: Pointer, copy: Value) -> None:
        inner, state = Frame(address), State(machine, header)
        visit(inner, copy, state, _Walk(state, inner), start, stop)

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        count = frame.result_shape(1)[1] if in_pieces else 1 << state.header[layout.QUBITS]
        k.parallel(count, pieces, frame.address, state.header, copy, worthwhile=state.is_tiled)

    for_each_copy(machine, frame, one_copy)


def read(machine: Machine, frame: Frame) -> None:
    """Operand 2 says which half."""

    def visit(frame: Frame, copy: Value, state: State, walk: _Walk, start: Value, stop: Value) -> None:
        target = frame.result(1, machine.real) + (2 * copy << walk.qubits)
        source = state.half(frame.operand(2, torch.int64)[0])
        with walk.over(start, stop) as (number, index):
            source.get(index).put(target, number)

    _walking(visit, machine, frame)


def write_state(machine: Machine, frame: Frame) -> None:
    def visit(frame: Frame, copy: Value, state: State, walk: _Walk, start: Value, stop: Value) -> None:
        source = frame.operand(2, machine.real) + (2 * copy << walk.qubits)
        with walk.over(start, stop) as (number, index):
            state.halves[0].set(index, Complex.at(source, number))

    for_each_copy(machine, frame, lambda frame, copy, state: support.free_bits(state, -1))
    _walking(visit, machine, frame)


def add_cotangent(machine: Machine, frame: Frame) -> None:
    def visit(frame: Frame, copy: Value, state: State, walk: _Walk, start: Value, stop: Value) -> None:
        source = frame.operand(2, machine.real) + (2 * copy << walk.qubits)
        with walk.over(start, stop) as (number, index):
            state.halves[1].set(index, state.halves[1].get(index).map(Value.__add__, Complex.at(source, number)))

    _walking(visit, machine, frame)


def add_diagonal(machine: Machine, frame: Frame) -> None:
    def visit(frame: Frame, copy: Value, state: State, walk: _Walk, start: Value, stop: Value) -> None:
        weights, shift = frame.operand(2, torch.float64) + (copy << walk.listed), walk.qubits - walk.listed
        with walk.over(start, stop) as (number, index):
            weight = weights[number >> shift].to(machine.real)
            state.halves[1].set(
                index, state.halves[1].get(index).map(lambda old, x: old + weight * x, state.halves[0].get(index))
            )

    _walking(visit, machine, frame)


def probabilities(machine: Machine, frame: Frame) -> None:
    """The result has the weights of equal pieces, in a number that is a power of two."""

    def visit(frame: Frame, copy: Value, state: State, walk: _Walk, start: Value, stop: Value) -> None:
        pieces = frame.result_shape(1)[1]
        weights, shift = frame.result(1, torch.float64) + copy * pieces, walk.qubits - k.trailing_zeros(pieces)
        total = k.variable(0.0)
        with walk.over(start << shift, stop << shift) as (number, index):
            value = state.halves[0].get(index).to(torch.float64)
            is_first = number & ((1 << shift) - 1) == 0
            total.set(k.select(is_first, 0.0, total) + value.norm())
            weights[number >> shift] = total

    _walking(visit, machine, frame, in_pieces=True)


class _Isometry:
    """Operand 2 is a matrix of shape (copies or 1, rows, columns) on the last listed wires. The others control it."""

    def __init__(self, frame: Frame, copy: Value, state: State) -> None:
        shape, self.walk = frame.operand_shape(2), _Walk(state, frame)
        self.rows, self.columns = shape[1], shape[2]
        self._entries = frame.operand(2, torch.float64) + 2 * (copy % shape[0]) * self.rows * self.columns
        rest = self.walk.qubits - self.walk.listed
        self.first, self._carries = ((1 << self.walk.listed) - self.rows) << rest, self.walk.carries(rest)
        self.inputs = [k.allocate(2 << MAX_UNITARY_WIRES, torch.float64) for _ in state.halves]

    def entry(self, row: Value, column: Value) -> Complex:
        return Complex.at(self._entries, row * self.columns + column)

    def outcomes(self, count: Value, index: Value) -> contextlib.AbstractContextManager[tuple[Value, Value]]:
        return _counting(0, count, index, self._carries)


def _multiply(
    thread: Value, start: Value, stop: Value, machine: Machine, address: Pointer, header: Pointer, copy: Value
) -> None:
    state = State(machine, header)
    matrix, (amplitudes,) = _Isometry(Frame(address), copy, state), state.halves
    with matrix.walk.over(matrix.first + start, matrix.first + stop) as (_, base):
        with matrix.outcomes(matrix.columns, base) as (column, index):
            amplitudes.get(index).to(torch.float64).put(matrix.inputs[0], column)
        with matrix.outcomes(matrix.rows, base) as (row, index):
            total = Accumulator(k.constant(0.0))
            with k.loop(matrix.columns) as column:
                total.set(total.get().plus(matrix.entry(row, column), Complex.at(matrix.inputs[0], column)))
            amplitudes.set(index, total.get().to(machine.real))


def _cosets(frame: Frame, state: State) -> Value:
    return 1 << (state.header[layout.QUBITS] - frame.operand_shape(1)[0])


def apply_isometry(machine: Machine, frame: Frame) -> None:
    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        support.free_bits(state, -1)
        k.parallel(
            _cosets(frame, state), _multiply, machine, frame.address, state.header, copy, worthwhile=state.is_tiled
        )

    for_each_copy(machine, frame, one_copy)


def _divide(
    start: Value, stop: Value, sums: Pointer, machine: Machine, address: Pointer, header: Pointer, copy: Value
) -> None:
    state = State(machine, header)
    matrix, zero = _Isometry(Frame(address), copy, state), Complex(k.constant(0.0), k.constant(0.0))
    with matrix.walk.over(matrix.first + start, matrix.first + stop) as (_, base):
        for half, inputs in zip(state.halves, matrix.inputs, strict=True):
            with k.loop(matrix.columns) as column:
                total = Accumulator(zero.re)
                with matrix.outcomes(matrix.rows, base) as (row, index):
                    total.set(total.get().plus_conjugated(half.get(index).to(torch.float64), matrix.entry(row, column)))
                total.get().put(inputs, column)
        with matrix.outcomes(matrix.rows, base) as (row, index):
            cotangent = state.halves[1].get(index).to(torch.float64)
            with k.loop(matrix.columns) as column:
                (cotangent * Complex.at(matrix.inputs[0], column).conjugate()).add_to(
                    sums, row * matrix.columns + column
                )
            for half, inputs in zip(state.halves, matrix.inputs, strict=True):
                kept = Complex.at(inputs, k.minimum(row, matrix.columns - 1)).where(row < matrix.columns, zero)
                half.set(index, kept.to(machine.real))


def unapply_isometry(machine: Machine, frame: Frame) -> None:
    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        width = 2 * frame.operand_shape(2)[1] * frame.operand_shape(2)[2]
        sums = frame.result(1, torch.float64) + copy * width
        with k.loop(width) as position:
            sums[position] = 0.0
        is_threaded = state.is_tiled & (width <= _MAX_THREADED_COTANGENT)
        arguments = machine, frame.address, state.header, copy
        summed_in_shares(
            _cosets(frame, state),
            sums,
            width,
            _divide,
            *arguments,
            max_shares=k.select(is_threaded, _cosets(frame, state), 1),
        )

    for_each_copy(machine, frame, one_copy)
