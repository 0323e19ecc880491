"""One gate of any kind, applied to a tile. For a pair, it also sums cotangent ⊗ conj(state) before the gate.

The vectors are taken case by case. Within a case, the gate's wires have the same values in each vector, lane by lane,
so each lane has its own matrix and the loop makes no choices.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import (
    Accumulator,
    Complex,
    load_matrix,
    lowest_bit,
    parity,
    pivots_of,
    span_of,
)
from dialects.quantum.simulators.statevector.native.state import Amplitudes, Machine, matrix_of
from dialects.quantum.simulators.statevector.native.tiles import LANE_FLIP, SECOND_LANE_FLIP, Tile, Vectors, entry_of
from dialects.quantum.simulators.steps import MatrixFamily


@contextlib.contextmanager
def _cases(placed: Pointer, wires: Value | int) -> Iterator[Value]:
    """Bit j is the parity of a vector's index under the sign of the gate's wire j."""
    varying = k.variable(0)
    with k.loop(wires) as j:
        varying.set(varying | (placed[layout.SIGN + j] != 0).to(torch.int64) << j)
    with k.loop(varying + 1) as case, k.when(case & ~varying == 0):
        yield case


def _ones(tile: Tile, placed: Pointer, case: Value, wire: Value | int) -> Value:
    return tile.odd_lanes(entry_of(placed)[layout.SIGN + wire]) ^ -(case >> wire & 1)


class _Case:
    """A gate on one wire. `own` and `other` are what a lane takes from itself and from its partner, and likewise
    `partners_own` and `partners_other` for that partner."""

    def __init__(self, tile: Tile, placed: Pointer, vectors: Vectors, ones: Value, active: Value) -> None:
        machine, entry = tile.machine, entry_of(placed)
        self.tile, self.vectors, self.flip, self.lane_flip = tile, vectors, placed[layout.FLIP], placed[LANE_FLIP]
        self._is_one, self._is_active = k.lane_mask(ones, machine.lanes), k.lane_mask(active, machine.lanes)
        matrix = [machine.spread(number) for number in load_matrix(matrix_of(entry))]
        identity = [machine.spread(Complex.of(number)) for number in (1, 0, 0, 1)]
        self.own, self.other, self.partners_other, self.partners_own = self._by_lane(matrix, identity)
        self._zero, self._varies = identity[1], entry[layout.FAMILY] != int(MatrixFamily.FIXED)
        self._sums = [Accumulator(self._zero.re) for _ in range(4 * (machine.halves - 1))]

    def _by_lane(self, matrix: Sequence[Complex], idle: Sequence[Complex]) -> list[Complex]:
        return [matrix[3 - j].where(self._is_one, matrix[j]).where(self._is_active, idle[j]) for j in range(4)]

    def add(self, loaded: Sequence[Sequence[Complex]], rows: int) -> None:
        if self._sums:
            with k.when(self._varies):
                for row, cotangent in enumerate(loaded[1][:rows]):
                    for total, amplitude in zip(self._sums[2 * row :], loaded[0], strict=False):
                        total.set(total.get().plus_conjugated(cotangent, amplitude))

    def finish(self, sums: Pointer) -> None:
        if self._sums:
            for position, total in enumerate(self._by_lane([total.get() for total in self._sums], [self._zero] * 4)):
                total.map(k.vector_sum).to(torch.float64).add_to(sums, position)


def _within_vectors(case: _Case, is_diagonal: bool) -> None:
    """Each amplitude's partner, if it has one, is in another lane of the same vector."""
    with case.vectors.each() as index:
        case.tile.fetch(1)
        own = [half.load(index) for half in case.tile.halves]
        loaded = [[value] if is_diagonal else [value, value.flipped(case.lane_flip)] for value in own]
        case.add(loaded, rows=1)
        for half, values in zip(case.tile.halves, loaded, strict=True):
            new = case.own * values[0]
            half.store(index, new if is_diagonal else new.plus(case.other, values[1]))


def _between_vectors(case: _Case, crosses_lanes: bool) -> None:
    def lined_up(value: Complex) -> Complex:
        return value.flipped(case.lane_flip) if crosses_lanes else value

    with case.vectors.each() as first:
        case.tile.fetch(2)
        loaded = [(half.load(first), lined_up(half.load(first ^ case.flip))) for half in case.tile.halves]
        case.add(loaded, rows=2)
        for half, (x, y) in zip(case.tile.halves, loaded, strict=True):
            half.store(first, (case.own * x).plus(case.other, y))
            half.store(first ^ case.flip, lined_up((case.partners_own * y).plus(case.partners_other, x)))


@contextlib.contextmanager
def _one_wire(tile: Tile, placed: Pointer, sums: Pointer) -> Iterator[_Case]:
    entry, every_lane = entry_of(placed), (1 << tile.machine.lanes) - 1
    wires, flip, first = 1 + entry[layout.CONTROL_COUNT], placed[layout.FLIP], Complex.at(matrix_of(entry), 0)
    # If a vector and its partner differ in the target's case, then the case alone picks one of each pair.
    is_picked = parity(flip & placed[layout.SIGN])
    spares_zeros = (entry[layout.FLIP] == 0) & (first.re == 1) & (first.im == 0)
    if tile.machine.halves > 1:
        spares_zeros &= entry[layout.FAMILY] == int(MatrixFamily.FIXED)
    with _cases(placed, wires) as case:
        ones, active = _ones(tile, placed, case, 0), k.variable(every_lane)
        with k.loop(1, wires) as wire:
            active.set(active & _ones(tile, placed, case, wire))
        with k.when((case & is_picked == 0) & (active & k.select(spares_zeros, ones, -1) != 0)):
            vectors = tile.vectors(lowest_bit(flip) & (is_picked - 1))
            with k.loop(wires) as wire:
                vectors.keep(placed[layout.SIGN + wire], case >> wire & 1)
            with k.when(vectors.exist):
                found = _Case(tile, placed, vectors, ones, active.get())
                yield found
                found.finish(sums)


@k.function
def sweep_diagonal(machine: Machine, tile: Pointer, placed: Pointer, sums: Pointer) -> None:
    with _one_wire(Tile(machine, tile), placed, sums) as case:
        _within_vectors(case, is_diagonal=True)


@k.function
def _sweep_mixing(machine: Machine, tile: Pointer, placed: Pointer, sums: Pointer) -> None:
    with _one_wire(Tile(machine, tile), placed, sums) as case:
        with k.when(case.flip == 0):
            _within_vectors(case, is_diagonal=False)
        for crosses_lanes in (False, True):
            with k.when((case.flip != 0) & ((case.lane_flip != 0) == crosses_lanes)):
                _between_vectors(case, crosses_lanes)


def _lanes_matrices(tile: Tile, placed: Pointer, case: Value) -> Amplitudes:
    machine = tile.machine
    spread = Amplitudes(machine, k.allocate(32 * machine.lanes, machine.real))
    high, low = (_ones(tile, placed, case, wire) for wire in (0, 1))
    with k.loop(machine.lanes) as lane, k.loop(16) as position:
        outcome = (high >> lane & 1) * 2 + (low >> lane & 1)
        number = Complex.at(matrix_of(entry_of(placed)), position ^ outcome * 5)
        spread.set(position * machine.lanes + lane, number.to(machine.real))
    return spread


@k.function
def _sweep_two_wires(machine: Machine, words: Pointer, placed: Pointer) -> None:
    """A 4×4 matrix. Where a flip lies within the lanes, some of the four vectors are the same, and computed once."""
    tile, flips = Tile(machine, words), span_of([placed[layout.SECOND_FLIP], placed[layout.FLIP]])
    lane_flips = span_of([placed[SECOND_LANE_FLIP], placed[LANE_FLIP]])
    pivots, (amplitudes,) = pivots_of([flips[2], flips[1]]), tile.halves
    is_new = [k.constant(True), flips[1] != 0, (flips[2] != 0) & (flips[3] != 0), k.count_ones(pivots) == 2]
    crosses = lane_flips[1] | lane_flips[2] != 0

    def sweep(vectors: Vectors, matrix: Amplitudes, crosses_lanes: bool) -> None:
        def lined_up(value: Complex, j: int) -> Complex:
            return value.flipped(lane_flips[j]) if crosses_lanes and j else value

        with vectors.each() as index:
            tile.fetch(4)
            old = [lined_up(amplitudes.load(index ^ flip), j) for j, flip in enumerate(flips)]
            for row, flip in enumerate(flips):
                with k.when(is_new[row]) if crosses_lanes else contextlib.nullcontext():
                    a, b = (
                        (matrix.load(4 * row + j) * old[j]).plus(matrix.load(4 * row + j + 1), old[j + 1])
                        for j in (0, 2)
                    )
                    amplitudes.store(index ^ flip, lined_up(a.map(Value.__add__, b), row))

    with _cases(placed, 2) as case:
        vectors = tile.vectors(pivots)
        with k.loop(2) as wire:
            vectors.keep(placed[layout.SIGN + wire], case >> wire & 1)
        with k.when(vectors.exist):
            matrix = _lanes_matrices(tile, placed, case)
            for crosses_lanes in (False, True):
                with k.when(crosses == crosses_lanes):
                    sweep(vectors, matrix, crosses_lanes)


def sweep_gate(machine: Machine, tile: Pointer, placed: Pointer, sums: Pointer) -> None:
    entry = entry_of(placed)
    with k.when(entry[layout.FLIP] == 0):
        sweep_diagonal(machine, tile, placed, sums)
    with k.otherwise():
        with k.when(entry[layout.SECOND_FLIP] == 0):
            _sweep_mixing(machine, tile, placed, sums)
        if machine.halves == 1:
            with k.otherwise():
                _sweep_two_wires(machine, tile, placed)
