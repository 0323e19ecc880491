"""The kernels that start a register and take in a schedule of steps, fusing those on one wire."""

from __future__ import annotations

import mmap

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.simulators import schedule
from dialects.quantum.simulators.schedule import ENTRIES
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import (
    adjoint,
    each_bit,
    load_matrix,
    lowest_bit,
    product,
    store_matrix,
)
from dialects.quantum.simulators.statevector.native.passes import flush
from dialects.quantum.simulators.statevector.native.state import (
    ENTRY_WORDS,
    ONE,
    Machine,
    State,
    combined,
    for_each_copy,
    matrix_of,
)
from dialects.quantum.simulators.steps import Kind, MatrixFamily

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
        header[layout.QUEUED] = header[layout.ORIGIN] = header[layout.FIXED] = header[layout.FIXED_VALUES] = 0
        header[layout.COPIES], header[layout.IS_BLANK] = copies, int(machine.halves == 1)
        state = State(machine, header)
        with k.loop(qubits) as wire:
            state.flips[wire] = state.signs[wire] = 1 << (qubits - 1 - wire)
            header[layout.LATEST + wire], header[layout.DEPTHS + wire] = -1, 0
        if machine.halves > 1:
            count = state.vectors * (machine.tuning.vector_bytes // 4 * machine.halves)
            k.parallel(count, _clear, state.halves[0].start.view(torch.int64), worthwhile=state.is_tiled)
            state.halves[0].start[0] = 1.0


class _Steps:
    """Operands 1 to 3: a schedule's table, its shared matrices and its batched ones."""

    def __init__(self, frame: Frame, copy: Value) -> None:
        self.table, self.count = frame.operand(1, torch.int64), frame.operand_shape(1)[0]
        self._shared, self._first_batched = frame.operand(2, torch.float64), frame.operand_shape(2)[0]
        self._batched = frame.operand(3, torch.float64) + copy * frame.operand_shape(3)[1] * ENTRIES

    def row(self, position: Value) -> Pointer:
        return self.table + position * len(schedule.COLUMNS)

    def matrix(self, row: Pointer) -> Pointer:
        number = row[schedule.MATRIX]
        shared, batched = self._shared + number * ENTRIES, self._batched + (number - self._first_batched) * ENTRIES
        return Pointer.at(k.select(number < self._first_batched, shared.address, batched.address), torch.float64)


def _rename(state: State, target: Value, controls: Value) -> None:
    with k.when(controls == 0):
        state.signs[target] ^= ONE
        state.header[layout.ORIGIN] ^= state.flips[target]
    with k.otherwise():
        control = k.trailing_zeros(controls)
        state.signs[target] ^= state.signs[control]
        state.flips[control] ^= state.flips[target]


def _can_join(state: State, entry: Pointer, flip: Value, family: Value) -> Value:
    """A planned backward sweep sums just what one angle needs, so it keeps rotations apart."""
    if not (state.machine.plans and state.machine.halves > 1):
        return k.constant(True)
    general, flips = k.maximum(entry[layout.FAMILY], family), entry[layout.FLIP] | flip
    return (general == int(MatrixFamily.FIXED)) | (general == int(MatrixFamily.ANY)) | (flips < state.machine.lanes)


def _join(state: State, entry: Pointer, target: Value, flip: Value, family: Value, matrix: Pointer) -> None:
    store_matrix(product(load_matrix(matrix), load_matrix(matrix_of(entry))), matrix_of(entry))
    entry[layout.FLIP] |= flip
    entry[layout.FAMILY] = k.maximum(entry[layout.FAMILY], family)
    state.header[layout.DEPTHS + target] = entry[layout.LEVEL] + (entry[layout.FLIP] != 0).to(torch.int64)


def _level(state: State, wires: Value, is_deeper: Value) -> Value:
    """The level of a gate on these wires, after which nothing joins their earlier gates."""
    depths, level = state.header + layout.DEPTHS, k.variable(0)
    with each_bit(wires) as wire:
        level.set(k.maximum(level, depths[wire]))
    with each_bit(wires) as wire:
        depths[wire], state.header[layout.LATEST + wire] = level + is_deeper.to(torch.int64), -1
    return level.get()


def _append(state: State, row: Pointer, flip: Value, matrix: Pointer, level: Value, slot: Value) -> None:
    header, target, controls = state.header, row[schedule.TARGET], row[schedule.CONTROLS]
    entry = state.queue + header[layout.QUEUED] * ENTRY_WORDS
    header[layout.LATEST + target] = k.select(controls == 0, header[layout.QUEUED], -1)
    header[layout.QUEUED] += 1
    entry[layout.FLIP], entry[layout.SECOND_FLIP], entry[layout.SIGN] = flip, 0, state.signs[target]
    entry[layout.SLOT], entry[layout.FAMILY], entry[layout.LEVEL] = slot, row[schedule.FAMILY], level
    entry[layout.CONTROL_COUNT] = k.count_ones(controls)
    for j in range(layout.MAX_CONTROLS):
        entry[layout.CONTROLS + j] = k.select(controls == 0, ONE, combined(state.signs, lowest_bit(controls)))
        controls &= controls - 1
    store_matrix(load_matrix(matrix), matrix_of(entry))
    with k.when(row[schedule.KIND] == int(Kind.TWO_WIRES)):
        entry[layout.SECOND_FLIP] = combined(state.flips, row[schedule.CONTROLS])
        with k.loop(ENTRIES, 4 * ENTRIES) as word:
            matrix_of(entry)[word] = matrix[word]


def _enqueue(state: State, row: Pointer, matrix: Pointer, slot: Value, sums: Pointer) -> Value:
    """Take in one step, and return the slot of the gate that it became part of."""
    header, family = state.header, row[schedule.FAMILY]
    kind, target, controls = row[schedule.KIND], row[schedule.TARGET], row[schedule.CONTROLS]
    flip, joined = k.select(kind == int(Kind.DIAGONAL), 0, state.flips[target]), k.variable(-1)
    is_renaming, latest = kind == int(Kind.FLIP), header[layout.LATEST + target]
    entry = state.queue + latest * ENTRY_WORDS
    with k.when(~is_renaming & (controls == 0) & (latest >= 0)), k.when(_can_join(state, entry, flip, family)):
        _join(state, entry, target, flip, family, matrix)
        joined.set(entry[layout.SLOT])
    with k.when(joined < 0):
        with k.when(header[layout.QUEUED] == header[layout.CAPACITY]):
            flush(state.machine, header, sums)
        level = _level(state, controls | 1 << target, ~is_renaming & (flip != 0))
        with k.when(is_renaming):
            _rename(state, target, controls)
        with k.otherwise():
            _append(state, row, flip, matrix, level, slot)
        joined.set(slot)
    return joined.get()


def apply(machine: Machine, frame: Frame) -> None:
    """Operand 4 says whether to empty the queue. Otherwise gates wait there for those of later calls."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        steps, unused = _Steps(frame, copy), k.allocate(ENTRIES, torch.float64)
        with k.loop(steps.count) as position:
            row = steps.row(position)
            with k.when(row[schedule.KIND] != int(Kind.SKIPPED)):
                _enqueue(state, row, steps.matrix(row), k.constant(0), unused)
        with k.when(frame.operand(4, torch.int8)[0] != 0):
            flush(machine, state.header, unused)

    for_each_copy(machine, frame, one_copy)


def unapply(machine: Machine, frame: Frame) -> None:
    """The adjoint method: one sweep for each fused gate, whose sums then give each of its steps' cotangents."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        steps, inverse = _Steps(frame, copy), k.allocate(ENTRIES, torch.float64)
        sums = layout.zeroed(steps.count * (ENTRIES + 1))
        slots = (sums + steps.count * ENTRIES).view(torch.int64)
        with k.loop(steps.count) as done:
            row = steps.row(steps.count - 1 - done)
            with k.when(row[schedule.KIND] != int(Kind.SKIPPED)):
                store_matrix(adjoint(load_matrix(steps.matrix(row))), inverse)
                slots[done] = _enqueue(state, row, inverse, done, sums)
        flush(machine, state.header, sums)
        width = frame.result_shape(1)[1] * ENTRIES
        cotangents = frame.result(1, torch.float64) + copy * width
        with k.loop(width) as position:
            cotangents[position] = 0.0
        with k.loop(steps.count) as done:
            row = steps.row(steps.count - 1 - done)
            with k.when((row[schedule.KIND] != int(Kind.FLIP)) & (row[schedule.KIND] != int(Kind.SKIPPED))):
                matrix, after = load_matrix(steps.matrix(row)), sums + slots[done] * ENTRIES
                cotangent = product(load_matrix(after), matrix)
                store_matrix(cotangent, cotangents + row[schedule.MATRIX] * ENTRIES)
                store_matrix(product(adjoint(matrix), cotangent), after)
        layout.release(sums)

    for_each_copy(machine, frame, one_copy)
