"""Many diagonal gates in one sweep, by tables of their products.

A table serves gates whose signs span a small space, and its index is the parity of a vector's index under each member
of a basis. So a table is itself a small register, and is filled by applying its gates to ones. For a pair, the
sweep also sums Im(cotangent conj(state)) by each table's index, from which every gate's own sums follow.
"""

from __future__ import annotations

import dataclasses
import itertools

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.dense import sweep_diagonal
from dialects.quantum.simulators.statevector.native.numbers import (
    Accumulator,
    Complex,
    lowest_bit,
    parity,
    store_matrix,
)
from dialects.quantum.simulators.statevector.native.state import Amplitudes, Machine
from dialects.quantum.simulators.statevector.native.tiles import COUNT, EXTRA, RUN_BITS, Tile, entry_of

READS_HOME, WRITES_HOME = EXTRA + 1, EXTRA + 2
"""A sweep of phases can also be what copies a tile out of the register, or back."""

_MAX_BITS, _MAX_TILE_BITS = 10, 16
_BLOCK = 1 << RUN_BITS
_RANK, _FILLED, _MEMBERS = range(3)
_WITHIN_BLOCK = _MEMBERS + _MAX_BITS
_CARRIES = _WITHIN_BLOCK + _BLOCK
TABLE_WORDS = _CARRIES + _MAX_TILE_BITS
_ENTRIES_TO_VECTORS = 3  # Filling a table must cost less than using it.


@dataclasses.dataclass(frozen=True, eq=False)
class Tables:
    """Each has a record, and room for 2^`bits` vectors. Tiles permute the lanes along the bits `moved_lanes`."""

    machine: Machine
    records: Pointer
    bits: Value
    moved_lanes: Value

    @staticmethod
    def bits_for(machine: Machine, vectors: Value) -> Value:
        most = min((machine.tuning.table // (2 * machine.tuning.vector_bytes)).bit_length() - 1, _MAX_BITS)
        fitting = k.minimum(k.trailing_zeros(vectors) - _ENTRIES_TO_VECTORS, most)
        return k.maximum(fitting, 1 + layout.MAX_CONTROLS)

    def record(self, number: Value) -> Pointer:
        return self.records + number * TABLE_WORDS

    def _takes(self, record: Pointer, placed: Pointer) -> Value:
        """Express the gate's signs in the table's basis, if that can grow enough."""
        entry, rank = entry_of(placed), k.variable(record[_RANK])
        with k.loop(layout.SIGN, layout.CONTROLS + entry[layout.CONTROL_COUNT]) as word, k.when(rank <= self.bits):
            rest, coordinates = (
                k.variable(entry[word] & ~layout.ONE & (-self.machine.lanes | self.moved_lanes)),
                k.variable(0),
            )
            with k.loop(rank.get()) as j:
                is_used = (rest & lowest_bit(record[_MEMBERS + j]) != 0).to(torch.int64)
                rest.set(rest ^ record[_MEMBERS + j] & -is_used)
                coordinates.set(coordinates | is_used << j)
            is_new = (rest != 0).to(torch.int64)
            record[_MEMBERS + rank], placed[word] = rest, coordinates | is_new << rank
            rank.set(rank + is_new)
        with k.when(rank <= self.bits):
            record[_RANK] = rank
        return rank <= self.bits

    def place(self, placed: Pointer, first: Value, count: k.Variable) -> None:
        """Give a gate to a table from `first` on, or to a new one."""
        number, is_placed = k.variable(first - 1), k.variable(False)
        with k.repeat_while(lambda: ~is_placed):
            number.set(number + 1)
            record = self.record(number)
            with k.when(number == count):
                record[_RANK], record[_FILLED] = 0, -1
                count.set(count + 1)
            is_placed.set(self._takes(record, placed))
        placed[layout.FLIP], placed[EXTRA], placed[COUNT] = 0, number, self.record(number)[_RANK]

    def multiply(self, placed: Pointer, entries: Pointer) -> None:
        """Enter a gate that was placed. Its table grows only as far as the gates so far need."""
        machine = dataclasses.replace(self.machine, halves=1)
        record, everything = self.record(placed[EXTRA]), Amplitudes(machine, entries)
        table = Amplitudes(machine, everything.vector(placed[EXTRA] << self.bits))
        with k.when(record[_FILLED] < 0):
            table.store(0, machine.spread(Complex.of(1)))
        with k.loop(k.maximum(record[_FILLED], 0), placed[COUNT]) as bit, k.loop(1 << bit) as j:
            table.store(j + (1 << bit), table.load(j))
        record[_FILLED] = placed[COUNT]
        sweep_diagonal(machine, Tile.describe(table.start, 1 << placed[COUNT]), placed, entries.view(torch.float64))

    def align(self, number: Value, tile_basis: Pointer, tile_bits: Value) -> None:
        """Work out how a table's index moves as a sweep counts through a tile."""
        record, total = self.record(number), k.variable(0)
        steps = [_index_in(record, tile_basis[bit]) * self.machine.lanes for bit in range(RUN_BITS)]
        for j, offset in enumerate((0, steps[0], steps[1], steps[0] ^ steps[1])):
            record[_WITHIN_BLOCK + j] = offset
        with k.loop(RUN_BITS, tile_bits) as bit:
            total.set(total ^ _index_in(record, tile_basis[bit]) * self.machine.lanes)
            record[_CARRIES + bit - RUN_BITS] = total
        record[_CARRIES + tile_bits - RUN_BITS] = 0

    def keep_sums(self, placed: Pointer, histograms: Pointer, sums: Pointer) -> None:
        """The imaginary parts of the diagonal, which are all that a gate's angles feel."""
        machine, lanes, entry = self.machine, self.machine.lanes, entry_of(placed)
        weights, zero = histograms + (placed[EXTRA] << self.bits) * lanes, k.constant([0.0] * lanes)
        origin, sides = Tile(machine, Tile.describe(weights, k.constant(0))), Accumulator(zero)
        words = range(layout.SIGN, layout.MASKS)
        wires = [(placed[word], origin.odd_lanes(entry[word])) for word in words]
        wires = [(k.select(entry[w] == layout.ONE, 0, sign), odd) for w, (sign, odd) in zip(words, wires, strict=True)]
        with k.loop(1 << self.record(placed[EXTRA])[_RANK]) as index:
            ones, a, b, c = (odd ^ -parity(index & sign) for sign, odd in wires)
            weight = weights.load(index * lanes, lanes)
            parts = (k.select(k.lane_mask(side & a & b & c, lanes), weight, zero) for side in (~ones, ones))
            sides.set(sides.get().map(Value.__add__, Complex(*parts)))
        total, none = sides.get().map(k.vector_sum), Complex.of(0)
        store_matrix([Complex(none.re, total.re), none, none, Complex(none.re, total.im)], sums)


@k.function
def _index_in(record: Pointer, position: Value) -> Value:
    index = k.variable(0)
    with k.loop(record[_RANK]) as j:
        index.set(index | parity(position & record[_MEMBERS + j]) << j)
    return index.get()


def _flip_all(vectors: list[Accumulator], lane_flip: Value) -> None:
    with k.when(lane_flip != 0):
        for vector in vectors:
            vector.set(vector.get().flipped(lane_flip))


@k.function
def sweep_phases(
    machine: Machine,
    words: Pointer,
    placed: Pointer,
    records: Pointer,
    bits: Value,
    moved_lanes: Value,
    entries: Pointer,
    histograms: Pointer,
    positions: Pointer,
) -> None:
    """`placed` names a range of tables. `positions` has room for a word for each."""
    tile, tables, lanes = Tile(machine, words), Tables(machine, records, bits, moved_lanes), machine.lanes
    first, stop = placed[EXTRA], placed[EXTRA] + placed[COUNT]
    with k.loop(first, stop) as number:
        positions[number] = (number << bits | _index_in(tables.record(number), tile.base << machine.lane_bits)) * lanes
    is_home = [placed[word] != 0 for word in (READS_HOME, WRITES_HOME)]

    def blocks(step: Value, at_home: Value) -> list[Amplitudes]:
        index = tile.base ^ tile.offsets[step * _BLOCK] >> machine.lane_bits
        addresses = (
            k.select(at_home, home.vector(index).address, half.vector(step * _BLOCK).address)
            for home, half in zip(tile.homes, tile.halves, strict=True)
        )
        return [Amplitudes(machine, Pointer.at(address, machine.real)) for address in addresses]

    with k.loop(tile.size >> RUN_BITS) as step:
        with k.when(is_home[0] | is_home[1]):
            soon = (
                step + machine.tuning.ahead // (2 * machine.tuning.vector_bytes * machine.halves * _BLOCK)
            ) * _BLOCK & (tile.size - 1)
            tile.fetch_home(tile.base ^ tile.offsets[soon] >> machine.lane_bits, _BLOCK)
        with k.otherwise():
            tile.fetch(_BLOCK)
        sources, targets = (blocks(step, at_home) for at_home in is_home)
        lane_flips = [k.select(at_home, tile.offsets[step * _BLOCK] & (lanes - 1), 0) for at_home in is_home]
        factors = [Accumulator(k.constant([0.0] * lanes, machine.real)) for _ in range(_BLOCK)]
        weights, carry = [], _CARRIES + k.trailing_zeros(step + 1)
        if machine.halves == 1:
            for j, factor in enumerate(factors):
                factor.set(sources[0].load(j))
            _flip_all(factors, lane_flips[0])
        else:
            for j, factor in enumerate(factors):
                factor.set(machine.spread(Complex.of(1)))
                weights.append(k.variable((sources[1].load(j) * sources[0].load(j).conjugate()).im))
            with k.when(lane_flips[0] != 0):
                for weight in weights:
                    weight.set(k.flip_lanes(weight, lane_flips[0]))
        with k.loop(first, stop) as number:
            record, position = tables.record(number), positions[number]
            positions[number] = position ^ record[carry]
            places = [position, *(position ^ record[_WITHIN_BLOCK + j] for j in range(1, _BLOCK))]
            for factor, place in zip(factors, places, strict=True):
                factor.set(factor.get() * Amplitudes(machine, entries + 2 * place).load(0))
            for weight, place in zip(weights, places, strict=False):
                histograms[place] = histograms.load(place, lanes) + weight.to(torch.float64)
        _flip_all(factors, lane_flips[1])
        if machine.halves == 1:
            for j, factor in enumerate(factors):
                targets[0].store(j, factor.get())
            return
        moved = lane_flips[0] ^ lane_flips[1]
        for is_moved in (False, True):
            with k.when((moved != 0) == is_moved):
                for (j, factor), (source, target) in itertools.product(
                    enumerate(factors), zip(sources, targets, strict=True)
                ):
                    target.store(j, factor.get() * (source.load(j).flipped(moved) if is_moved else source.load(j)))
