"""The sweeps that one pass makes over each tile.

Level by level: one sweep for all the diagonal gates, then rotations in groups, and every other gate by itself.
"""

from __future__ import annotations

import enum

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.schedule import ENTRIES
from dialects.quantum.simulators.statevector.native import rotations
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.bases import Basis
from dialects.quantum.simulators.statevector.native.dense import sweep_gate
from dialects.quantum.simulators.statevector.native.numbers import Complex, load_matrix, store_matrix
from dialects.quantum.simulators.statevector.native.phases import (
    READS_HOME,
    TABLE_WORDS,
    WRITES_HOME,
    Tables,
    sweep_phases,
)
from dialects.quantum.simulators.statevector.native.state import Machine, matrix_of
from dialects.quantum.simulators.statevector.native.tiles import (
    COUNT,
    ENTRY,
    EXTRA,
    LANE_FLIP,
    PLACED_WORDS,
    SWEEP,
    entry_of,
)
from dialects.quantum.simulators.steps import MatrixFamily

MAX_GATES = 256
_MAX_DIAGONALS = 2 * MAX_GATES  # A gate is one, or has one on each side.
_MAX_SWEEPS = 2 * MAX_GATES + 2
_DIAGONAL_WORDS = layout.MATRIX + ENTRIES

(
    _SWEEP_COUNT,
    _DIAGONAL_COUNT,
    _MADE_COUNT,
    _TABLE_COUNT,
    _TABLE_BITS,
    _TABLE_ENTRIES,
    _IS_COPIED,
    _MOVED_LANES,
    _SWEEPS,
) = range(9)
_DIAGONALS = _SWEEPS + _MAX_SWEEPS * PLACED_WORDS
_MADE = _DIAGONALS + _MAX_DIAGONALS * PLACED_WORDS
_TABLES = _MADE + _MAX_DIAGONALS * _DIAGONAL_WORDS
PLAN_WORDS = _TABLES + _MAX_DIAGONALS * TABLE_WORDS
_CACHE_LINE = 64


class _Sweep(enum.IntEnum):
    NONE = 0
    """The gate belongs to the sweep before it."""
    DENSE = 1
    ROTATIONS = 2
    PHASES = 3


class _Role(enum.IntEnum):
    """What becomes of a gate, in the order that they take within a level."""

    TABLED = 0
    DIAGONAL = 1
    ROTATION = 2
    LANE_ROTATION = 3
    """Kept together, since one of them slows its whole group."""
    OTHER = 4


@k.function
def _copy(source: Pointer, target: Pointer) -> None:
    with k.loop(PLACED_WORDS) as word:
        target[word] = source[word]


class Plan:
    def __init__(self, machine: Machine, words: Pointer) -> None:
        self.machine, self.words = machine, words

    @property
    def _tables(self) -> Tables:
        return Tables(self.machine, self.words + _TABLES, self.words[_TABLE_BITS], self.words[_MOVED_LANES])

    @property
    def _entries(self) -> Pointer:
        return Pointer.at(self.words[_TABLE_ENTRIES], self.machine.real)

    def _sweep(self, number: Value | int) -> Pointer:
        return self.words + _SWEEPS + number * PLACED_WORDS

    def _diagonal(self, number: Value) -> Pointer:
        return self.words + _DIAGONALS + number * PLACED_WORDS

    def _next(self, counter: int) -> Value:
        number = self.words[counter]
        self.words[counter] = number + 1
        return number

    def _add_phases(self, rotation: Pointer, zero: Complex, one: Complex) -> None:
        """A diagonal gate on the rotation's wire, unless it would do nothing."""
        with k.when((zero.re != 1) | (zero.im != 0) | (one.re != 1) | (one.im != 0)):
            entry = self.words + _MADE + self._next(_MADE_COUNT) * _DIAGONAL_WORDS
            with k.loop(layout.MATRIX) as word:
                entry[word] = entry_of(rotation)[word]
            entry[layout.FLIP], entry[layout.FAMILY] = 0, int(MatrixFamily.FIXED)
            store_matrix([zero, Complex.of(0), Complex.of(0), one], matrix_of(entry))
            placed = self._diagonal(self._next(_DIAGONAL_COUNT))
            _copy(rotation, placed)
            placed[layout.FLIP], placed[ENTRY] = 0, entry.address

    def _group(self, first: Value, stop: Value) -> None:
        """Share these sweeps, which are rotations, out into groups. One that is left alone stays as it is."""
        head = k.variable(first)
        with k.repeat_while(lambda: head < stop):
            gates = [self._sweep(k.minimum(head + j, stop - 1)) for j in range(rotations.MAX_AT_ONCE)]
            a, b, c = (gate[layout.FLIP] for gate in gates)
            has_three = (c != a) & (c != b) & (c != a ^ b) & (stop - head != 4)
            count = k.select(a == b, 1, k.select(has_three, 3, 2))
            with k.when(count > 1):
                with k.loop(count) as j:
                    self._sweep(head + j)[SWEEP] = int(_Sweep.NONE)
                gates[0][SWEEP], gates[0][COUNT] = int(_Sweep.ROTATIONS), count
            head.set(head + count)

    def _close_phases(self, sweep: Pointer, first: Value, is_last: bool) -> None:
        """Make `sweep` apply the diagonal gates from `first` on."""
        count, start = self.words[_DIAGONAL_COUNT] - first, self.words[_TABLE_COUNT]
        is_copied = self.words[_IS_COPIED] != 0
        reads, writes = is_copied & (sweep.address == self._sweep(0).address), is_copied & k.constant(is_last)
        sweep[SWEEP], sweep[ENTRY] = int(_Sweep.NONE), 0
        with k.when((count > 1) | reads | writes):
            tables = k.variable(start)
            with k.loop(first, first + count) as number:
                self._tables.place(self._diagonal(number), start, tables)
            sweep[SWEEP], sweep[EXTRA], sweep[COUNT] = int(_Sweep.PHASES), start, tables - start
            sweep[READS_HOME], sweep[WRITES_HOME] = reads.to(torch.int64), writes.to(torch.int64)
            self.words[_TABLE_COUNT] = tables
        with k.otherwise(), k.when(count == 1):
            _copy(self._diagonal(first), sweep)
            sweep[SWEEP], self.words[_DIAGONAL_COUNT] = int(_Sweep.DENSE), first

    def _add_sweep(self, gate: Pointer) -> None:
        sweep = self._sweep(self._next(_SWEEP_COUNT))
        _copy(gate, sweep)
        sweep[SWEEP] = int(_Sweep.DENSE)

    def _add_level(self, gates: Pointer, start: Value, stop: Value, waiting: k.Variable) -> None:
        """`waiting` is the first diagonal gate that no sweep has yet."""
        position, first_rotation, last_rotation = self._next(_SWEEP_COUNT), k.variable(0), k.variable(0)
        with k.loop(len(_Role)) as role:
            first_rotation.set(k.select(role == int(_Role.ROTATION), self.words[_SWEEP_COUNT], first_rotation))
            last_rotation.set(self.words[_SWEEP_COUNT])
            with k.loop(start, stop) as number, k.when((gate := gates + number * PLACED_WORDS)[SWEEP] == role):
                with k.when(role == int(_Role.TABLED)):
                    _copy(gate, self._diagonal(self._next(_DIAGONAL_COUNT)))
                with k.otherwise():
                    self._add_sweep(gate)
        self._group(first_rotation.get(), last_rotation.get())
        with k.loop(2) as side:
            is_after = side != 0
            with k.loop(first_rotation.get(), last_rotation.get()) as number:
                rotation = self._sweep(number)
                with k.when(rotation[SWEEP] != int(_Sweep.DENSE)):
                    twist, first, second = rotations.split(rotation)
                    self._add_phases(rotation, first.where(is_after, Complex.of(1)), second.where(is_after, twist))
            with k.when(~is_after & (self.words[_SWEEP_COUNT] > position + 1)):
                self._close_phases(self._sweep(position), waiting.get(), is_last=False)
                waiting.set(self.words[_DIAGONAL_COUNT])
        with k.when(self.words[_SWEEP_COUNT] == position + 1):  # The phases can wait for those of the next level.
            self.words[_SWEEP_COUNT] = position

    def _role(self, gate: Pointer) -> Value:
        entry = entry_of(gate)
        is_apart = (entry[layout.FAMILY] == int(MatrixFamily.ANY)) & k.constant(self.machine.halves > 1)
        crosses = gate[LANE_FLIP] != 0
        rotation = k.select(crosses, int(_Role.LANE_ROTATION), int(_Role.ROTATION))
        diagonal = k.select(is_apart, int(_Role.DIAGONAL), int(_Role.TABLED))
        return k.select(
            entry[layout.FLIP] == 0, diagonal, k.select(rotations.can_split(gate), rotation, int(_Role.OTHER))
        )

    def build(self, gates: Pointer, count: Value, vectors: Value, basis: Basis) -> None:
        """`gates` are placed, and in order of their levels. Call `release` in the end."""
        for counter in (_SWEEP_COUNT, _DIAGONAL_COUNT, _MADE_COUNT, _TABLE_COUNT):
            self.words[counter] = 0
        # In place, a scattered tile would compete with itself for a few sets of the cache.
        self.words[_IS_COPIED] = (basis.used_bits != ((1 << basis.rank) - 1) << self.machine.lane_bits).to(torch.int64)
        self.words[_MOVED_LANES] = basis.used_bits & (self.machine.lanes - 1)
        self.words[_TABLE_BITS] = Tables.bits_for(self.machine, vectors)
        start, waiting = k.variable(0), k.variable(0)
        with k.loop(count) as number:
            gate, following = gates + number * PLACED_WORDS, gates + k.minimum(number + 1, count - 1) * PLACED_WORDS
            gate[SWEEP] = self._role(gate)
            with k.when((number + 1 == count) | (entry_of(following)[layout.LEVEL] != entry_of(gate)[layout.LEVEL])):
                self._add_level(gates, start.get(), number + 1, waiting)
                start.set(number + 1)
        self._close_phases(self._sweep(self._next(_SWEEP_COUNT)), waiting.get(), is_last=True)
        tables = self._tables
        size = (self.words[_TABLE_COUNT] << tables.bits) * (2 * self.machine.tuning.vector_bytes) + _CACHE_LINE
        self.words[_TABLE_ENTRIES] = k.call_c("aligned_alloc", torch.int64, k.constant(_CACHE_LINE), size)
        with k.loop(self.words[_DIAGONAL_COUNT]) as number:
            tables.multiply(self._diagonal(number), self._entries)
        with k.loop(self.words[_TABLE_COUNT]) as number:
            tables.align(number, basis.members, basis.rank.get())

    @property
    def is_copied(self) -> Value:
        return self.words[_IS_COPIED] != 0

    def release(self) -> None:
        layout.release(self._entries)

    @property
    def _first_histogram(self) -> Value:
        return self.words[_SWEEP_COUNT] * ENTRIES

    @property
    def sums_width(self) -> Value:
        histograms = (self.words[_TABLE_COUNT] << self.words[_TABLE_BITS]) * self.machine.lanes
        return (self._first_histogram + histograms) * (self.machine.halves - 1)

    def run(self, tile: Pointer, found: Pointer) -> None:
        machine, tables, positions = self.machine, self._tables, k.allocate(_MAX_DIAGONALS, torch.int64)
        with k.loop(self.words[_SWEEP_COUNT]) as number:
            sweep, sums = self._sweep(number), found + number * ENTRIES
            with k.when(sweep[SWEEP] == int(_Sweep.DENSE)):
                sweep_gate(machine, tile, sweep, sums)
            with k.when(sweep[SWEEP] == int(_Sweep.ROTATIONS)):
                rotations.sweep_rotations(machine, tile, sweep, sums)
            with k.when(sweep[SWEEP] == int(_Sweep.PHASES)):
                histograms = found + self._first_histogram
                sweep_phases(
                    machine,
                    tile,
                    sweep,
                    tables.records,
                    tables.bits,
                    tables.moved_lanes,
                    self._entries,
                    histograms,
                    positions,
                )

    def keep_sums(self, found: Pointer, sums: Pointer) -> None:
        """Hand what the sweeps found to the slots of the gates that vary."""

        def slot(placed: Pointer) -> Pointer:
            return sums + entry_of(placed)[layout.SLOT] * ENTRIES

        def varies(placed: Pointer) -> Value:
            return entry_of(placed)[layout.FAMILY] != int(MatrixFamily.FIXED)

        with k.loop(self.words[_SWEEP_COUNT]) as number:
            sweep, own = self._sweep(number), found + number * ENTRIES
            with k.when((sweep[SWEEP] != int(_Sweep.PHASES)) & (sweep[ENTRY] != 0)), k.when(varies(sweep)):
                with k.when(sweep[SWEEP] == int(_Sweep.DENSE)):
                    store_matrix(load_matrix(own), slot(sweep))
                with k.otherwise():
                    rotations.keep_sums(sweep, own, slot(sweep))
        with k.loop(self.words[_DIAGONAL_COUNT]) as number, k.when(varies(diagonal := self._diagonal(number))):
            self._tables.keep_sums(diagonal, found + self._first_histogram, slot(diagonal))
