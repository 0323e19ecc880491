"""The kernels that start a register and take in a schedule of steps, fusing those on one wire."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum import schedule
from dialects.quantum.native import state as layout
from dialects.quantum.native.passes import flush
from dialects.quantum.native.state import ENTRY_WORDS, ONE, Complex, Machine, State, combined, for_each_copy
from dialects.quantum.schedule import ENTRIES
from dialects.quantum.steps import Kind

Matrix = Sequence[Complex]
_HUGE_PAGE = 2 << 20


def _clear(thread: Value, start: Value, stop: Value, words: Pointer) -> None:
    with k.loop(start, stop) as position:
        words[position] = 0


def allocate(machine: Machine, frame: Frame) -> None:
    """The operand has the number of qubits, the number of vectors and the queue's capacity."""
    sizes, storage = frame.operand(0, torch.int64), frame.result(0, torch.int64)
    copies, words = frame.result_shape(0)[0], frame.result_shape(0)[1]
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # Tiles are scattered over memory, and small pages would each need an entry in the TLB.
        first, last = (storage.address + _HUGE_PAGE - 1) & -_HUGE_PAGE, (storage + copies * words).address & -_HUGE_PAGE
        with k.when(first < last):
            k.call_c("madvise", torch.int32, first, last - first, k.constant(mmap.MADV_HUGEPAGE, torch.int32))
    with k.loop(copies) as copy:
        header, qubits = storage + copy * words, sizes[0]
        header[layout.QUBITS], header[layout.VECTORS], header[layout.CAPACITY] = qubits, sizes[1], sizes[2]
        header[layout.QUEUED] = header[layout.ORIGIN] = 0
        state = State(machine, header)
        with k.loop(qubits) as wire:
            state.flips[wire] = state.signs[wire] = 1 << (qubits - 1 - wire)
            header[layout.LATEST + wire] = -1
        count = state.vectors * (machine.tuning.vector_bytes // 4 * machine.halves)
        k.parallel(count, _clear, state.halves[0].start.view(torch.int64), worthwhile=state.is_tiled)
        state.halves[0].start[0] = 1.0


def _load(entries: Pointer) -> Matrix:
    return [Complex.at(entries, j) for j in range(4)]


def _store(matrix: Matrix, entries: Pointer) -> None:
    for j, entry in enumerate(matrix):
        entry.put(entries, j)


def _product(a: Matrix, b: Matrix) -> Matrix:
    return [(a[2 * row] * b[column]).plus(a[2 * row + 1], b[2 + column]) for row in (0, 1) for column in (0, 1)]


def _adjoint(matrix: Matrix) -> Matrix:
    return [matrix[j].conjugate() for j in (0, 2, 1, 3)]


class _Steps:
    """Operands 1 to 3: a schedule's table, its shared matrices and its batched ones."""

    def __init__(self, frame: Frame, copy: Value) -> None:
        self.table, self.count = frame.operand(1, torch.int64), frame.operand_shape(1)[0]
        self._shared, self._first_batched = frame.operand(2, torch.float64), frame.operand_shape(2)[0]
        self._batched = frame.operand(3, torch.float64) + copy * frame.operand_shape(3)[1] * ENTRIES

    def row(self, position: Value) -> Pointer:
        return self.table + position * len(schedule.COLUMNS)

    def matrix(self, row: Pointer) -> Matrix:
        number = row[schedule.MATRIX]
        shared, batched = self._shared + number * ENTRIES, self._batched + (number - self._first_batched) * ENTRIES
        return _load(Pointer.at(k.select(number < self._first_batched, shared.address, batched.address), torch.float64))


def _rename(state: State, target: Value, controls: Value) -> None:
    with k.when(controls == 0):
        state.signs[target] ^= ONE
        state.header[layout.ORIGIN] ^= state.flips[target]
    with k.otherwise():
        control = k.trailing_zeros(controls)
        state.signs[target] ^= state.signs[control]
        state.flips[control] ^= state.flips[target]


def _new_entry(state: State, sums: Pointer) -> Pointer:
    header = state.header
    with k.when(header[layout.QUEUED] == header[layout.CAPACITY]):
        flush(state.machine, header, sums)
    entry = state.queue + header[layout.QUEUED] * ENTRY_WORDS
    entry[layout.SECOND_FLIP] = 0
    header[layout.QUEUED] += 1
    return entry


def _enqueue(state: State, row: Pointer, matrix: Matrix, slot: Value, sums: Pointer) -> Value:
    """Take in one step, and return the slot of the gate that it became part of."""
    header, latest = state.header, state.header + layout.LATEST
    kind, target, controls = row[schedule.KIND], row[schedule.TARGET], row[schedule.CONTROLS]
    flip, joined = k.select(kind == int(Kind.DIAGONAL), 0, state.flips[target]), k.variable(slot)
    is_alone = (kind != int(Kind.FLIP)) & (controls == 0)
    with k.when(is_alone & (latest[target] >= 0)):
        entry = state.queue + latest[target] * ENTRY_WORDS
        numbers = (entry + layout.MATRIX).view(torch.float64)
        _store(_product(matrix, _load(numbers)), numbers)
        entry[layout.FLIP] |= flip
        joined.set(entry[layout.SLOT])
    with k.otherwise():
        with k.when(kind == int(Kind.FLIP)):
            _rename(state, target, controls)
        with k.otherwise():
            entry = _new_entry(state, sums)
            entry[layout.FLIP], entry[layout.SIGN], entry[layout.SLOT] = flip, state.signs[target], slot
            entry[layout.CONTROL_COUNT], left = k.count_ones(controls), controls
            for j in range(layout.MOST_CONTROLS):
                entry[layout.CONTROLS + j] = k.select(left == 0, ONE, combined(state.signs, left & -left))
                left &= left - 1
            _store(matrix, (entry + layout.MATRIX).view(torch.float64))
        touched = k.variable(controls)
        with k.repeat_while(lambda: touched != 0):
            latest[k.trailing_zeros(touched)] = -1
            touched.set(touched & (touched - 1))
        latest[target] = k.select(is_alone, header[layout.QUEUED] - 1, -1)
    return joined.get()


def apply(machine: Machine, frame: Frame) -> None:
    """Operand 4 says whether to empty the queue. Otherwise gates wait there for those of later calls."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        steps, unused = _Steps(frame, copy), k.allocate(ENTRIES, torch.float64)
        with k.loop(steps.count) as position:
            row = steps.row(position)
            _enqueue(state, row, steps.matrix(row), k.constant(0), unused)
        with k.when(frame.operand(4, torch.int8)[0] != 0):
            flush(machine, state.header, unused)

    for_each_copy(machine, frame, one_copy)


def apply_on_two_wires(machine: Machine, frame: Frame) -> None:
    """Queue a matrix of shape (copies or 1, 4, 4), operand 2, on the wires of operand 1."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        entry, wires = _new_entry(state, k.allocate(ENTRIES, torch.float64)), frame.operand(1, torch.int64)
        for j in range(layout.MOST_CONTROLS):
            entry[layout.CONTROLS + j] = ONE
        for place, (flip, sign) in enumerate([(layout.FLIP, layout.SIGN), (layout.SECOND_FLIP, layout.SECOND_SIGN)]):
            entry[flip], entry[sign] = state.flips[wires[place]], state.signs[wires[place]]
            state.header[layout.LATEST + wires[place]] = -1
        entry[layout.SLOT] = 0
        matrix = frame.operand(2, torch.int64) + copy % frame.operand_shape(2)[0] * 4 * ENTRIES
        with k.loop(4 * ENTRIES) as word:
            entry[layout.MATRIX + word] = matrix[word]

    for_each_copy(machine, frame, one_copy)


def unapply(machine: Machine, frame: Frame) -> None:
    """The adjoint method: one sweep for each fused gate, whose sums then give each of its steps' cotangents."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        steps = _Steps(frame, copy)
        sums = layout.zeroed(steps.count * (ENTRIES + 1))
        slots = (sums + steps.count * ENTRIES).view(torch.int64)
        with k.loop(steps.count) as done:
            row = steps.row(steps.count - 1 - done)
            slots[done] = _enqueue(state, row, _adjoint(steps.matrix(row)), done, sums)
        flush(machine, state.header, sums)
        width = frame.result_shape(1)[1] * ENTRIES
        cotangents = frame.result(1, torch.float64) + copy * width
        with k.loop(width) as position:
            cotangents[position] = 0.0
        with k.loop(steps.count) as done:
            row = steps.row(steps.count - 1 - done)
            with k.when(row[schedule.KIND] != int(Kind.FLIP)):
                matrix, after = steps.matrix(row), sums + slots[done] * ENTRIES
                cotangent = _product(_load(after), matrix)
                _store(cotangent, cotangents + row[schedule.MATRIX] * ENTRIES)
                _store(_product(_adjoint(matrix), cotangent), after)
        layout.release(sums)

    for_each_copy(machine, frame, one_copy)
