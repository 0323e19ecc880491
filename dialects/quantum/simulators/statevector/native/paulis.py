"""Kernels for Pauli words. Those that flip the same wires share a pass, and a Walsh transform gives their signs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from bridge import hlo
from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.simulators.schedule import integer_table
from dialects.quantum.simulators.simulator import STATE, Pauli
from dialects.quantum.simulators.statevector.native import support
from dialects.quantum.simulators.statevector.native.numbers import (
    Complex,
    lowest_bit,
    next_around,
    parity,
    spread_around,
)
from dialects.quantum.simulators.statevector.native.state import (
    BLOCK_BITS,
    FIXED,
    FIXED_VALUES,
    ONE,
    Machine,
    State,
    combined,
    for_each_copy,
    summed_in_shares,
)

COLUMNS = FLIPS, SIGNS, YS, PLACE, GROUP_SIZE = range(5)
_BLOCK = 1 << BLOCK_BITS
_MAX_GROUP_SIZE = 128
_BLOCKS_IN_SHARE = 64  # Each share sets every term up anew.
_THREADED_WORK = 1 << 14  # Vectors times terms.
_BLOCKS_BETWEEN_TOTALS = 512  # Bounds the rounding error of sums in float32.


def term_table(terms: Sequence[Pauli]) -> hlo.Tensor:
    groups: dict[tuple[int, int], list[int]] = {}
    for place, term in enumerate(terms):
        groups.setdefault((term.flips, term.ys % 2), []).append(place)
    pieces = [
        group[at : at + _MAX_GROUP_SIZE] for group in groups.values() for at in range(0, len(group), _MAX_GROUP_SIZE)
    ]
    rows = [
        (terms[place].flips, terms[place].signs, terms[place].ys, place, len(piece))
        for piece in pieces
        for place in piece
    ]
    return integer_table(rows, len(COLUMNS))


def _walsh(values: list[Value]) -> list[Value]:
    if len(values) == 1:
        return values
    low, high = _walsh(values[: len(values) // 2]), _walsh(values[len(values) // 2 :])
    return [a + b for a, b in zip(low, high, strict=True)] + [a - b for a, b in zip(low, high, strict=True)]


class _Group:
    """Terms with the same flips, and all an even or all an odd number of Ys."""

    def __init__(self, state: State, rows: Pointer) -> None:
        self.machine, self.rows, self.size = state.machine, rows, rows[GROUP_SIZE]
        machine, flip = state.machine, combined(state.flips, rows[FLIPS])
        self.flip, self.lane_flip = flip >> machine.lane_bits, flip
        self.signs = k.allocate(_MAX_GROUP_SIZE, torch.int64)
        self.vectors = k.allocate(_MAX_GROUP_SIZE * machine.lanes, machine.real)
        self.spectrum = k.allocate(_BLOCK * machine.lanes, machine.real)
        self.zero = k.constant([0.0] * machine.lanes, machine.real)
        self.units = k.allocate(2, machine.real)
        self.units[0], self.units[1] = 1.0, -1.0
        with k.loop(self.size) as term:
            # One Y gives -i and two give -1; what is left of those factors is i or 1.
            is_negative = (self.column(term, YS) + 1) >> 1 & 1
            self.signs[term] = combined(state.signs, self.column(term, SIGNS)) ^ is_negative * ONE

    def column(self, term: Value, column: int) -> Value:
        return self.rows[term * len(COLUMNS) + column]

    def lane_signs(self, term: Value) -> Value:
        is_odd = k.lane_mask(self.machine.odd_lanes(self.signs[term]), self.machine.lanes)
        return k.select(is_odd, self.zero - 1, self.zero + 1)

    @contextlib.contextmanager
    def terms(self, block: Value) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """For each term: its sign on a block, its own vector, and its place in the block's spectrum."""
        lanes, lane_bits = self.machine.lanes, self.machine.lane_bits
        origin = block << (BLOCK_BITS + lane_bits) | ONE
        with k.loop(self.size) as term:
            sign = self.signs[term]
            yield (
                self.units[parity(sign & origin)],
                self.vectors + term * lanes,
                self.spectrum + (sign & (_BLOCK - 1) * lanes),
            )


@contextlib.contextmanager
def _groups(state: State, table: Pointer, count: Value) -> Iterator[_Group]:
    position = k.variable(0)
    with k.repeat_while(lambda: position < count):
        group = _Group(state, table + position * len(COLUMNS))
        yield group
        position.set(position + group.size)


def _max_shares(state: State, terms: Value) -> Value:
    is_worthwhile = state.is_tiled | ((state.vectors * terms >= _THREADED_WORK) & ~state.is_one_of_many)
    return k.select(is_worthwhile, (state.vectors >> BLOCK_BITS) // _BLOCKS_IN_SHARE, 1)


def _overlaps(
    start: Value,
    stop: Value,
    sums: Pointer,
    machine: Machine,
    header: Pointer,
    table: Pointer,
    count: Value,
    half: Value,
) -> None:
    state, lanes = State(machine, header), machine.lanes
    bras = state.half(half)

    def add_block(group: _Group, block: Value, is_odd: int) -> None:
        products = []
        for index in (block * _BLOCK + j for j in range(_BLOCK)):
            bra, ket = bras.load(index ^ group.flip).flipped(group.lane_flip), state.halves[0].load(index)
            products.append(bra.re * ket.im - bra.im * ket.re if is_odd else bra.re * ket.re + bra.im * ket.im)
        for j, component in enumerate(_walsh(products)):
            group.spectrum[j * lanes] = component
        with group.terms(block) as (sign, total, component_at):
            total[0] = total.load(0, lanes) + sign * component_at.load(0, lanes)

    with _groups(state, table, count) as group:
        # In an expectation value a block and its partner give the same, so those with one bit set are left out.
        skipped = k.select(half == STATE, lowest_bit(group.flip >> BLOCK_BITS), 0)
        halving = (skipped != 0).to(torch.int64)
        with k.loop(start >> halving, stop >> halving, _BLOCKS_BETWEEN_TOTALS) as first:
            with k.loop(group.size) as term:
                group.vectors[term * lanes] = group.zero
            last = k.minimum(stop >> halving, first + _BLOCKS_BETWEEN_TOTALS)
            for is_odd in (0, 1):
                with k.when(group.rows[YS] & 1 == is_odd), k.loop(first, last) as number:
                    add_block(group, number + (number & -skipped), is_odd)
            with k.loop(group.size) as term:
                signed = group.vectors.load(term * lanes, lanes) * group.lane_signs(term)
                sums[group.column(term, PLACE)] += k.vector_sum(signed).to(torch.float64) * (1 + halving).to(
                    torch.float64
                )


def paulis(machine: Machine, frame: Frame) -> None:
    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        count = frame.operand_shape(1)[0]
        values = frame.result(1, torch.float64) + copy * count
        with k.loop(count) as place:
            values[place] = 0.0
        arguments = machine, state.header, frame.operand(1, torch.int64), count, frame.operand(2, torch.int64)[0]
        summed_in_shares(
            state.vectors >> BLOCK_BITS, values, count, _overlaps, *arguments, max_shares=_max_shares(state, count)
        )

    for_each_copy(machine, frame, one_copy)


def _add_terms(
    thread: Value,
    start: Value,
    stop: Value,
    machine: Machine,
    header: Pointer,
    table: Pointer,
    count: Value,
    weights: Pointer,
) -> None:
    state, lanes = State(machine, header), machine.lanes
    source, target = state.halves
    with _groups(state, table, count) as group:
        with k.loop(group.size) as term:
            group.vectors[term * lanes] = group.lane_signs(term) * weights[group.column(term, PLACE)].to(machine.real)
        for is_odd in (0, 1):
            with k.when(group.rows[YS] & 1 == is_odd), k.loop(start, stop) as block:
                for j in range(_BLOCK):
                    group.spectrum[j * lanes] = group.zero
                with group.terms(block) as (sign, weight, component):
                    component[0] = component.load(0, lanes) + sign * weight.load(0, lanes)
                for j, factor in enumerate(_walsh([group.spectrum.load(j * lanes, lanes) for j in range(_BLOCK)])):
                    index = block * _BLOCK + j
                    old, added = target.load(index), source.load(index ^ group.flip).flipped(group.lane_flip)
                    added = Complex(-added.im, added.re) if is_odd else added
                    target.store(index, Complex(old.re + factor * added.re, old.im + factor * added.im))


def add_paulis(machine: Machine, frame: Frame) -> None:
    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        table, count = frame.operand(1, torch.int64), frame.operand_shape(1)[0]
        arguments = machine, state.header, table, count, frame.operand(2, torch.float64) + copy * count
        k.parallel(state.vectors >> BLOCK_BITS, _add_terms, *arguments, worthwhile=_max_shares(state, count) > 1)

    for_each_copy(machine, frame, one_copy)


def _weigh_sides(start: Value, stop: Value, sums: Pointer, machine: Machine, header: Pointer, sign: Value) -> None:
    amplitudes, odd = State(machine, header).halves[0], machine.odd_lanes(sign)
    zero, fixed = k.constant([0.0] * machine.lanes, machine.real), header[FIXED]
    free = k.variable(spread_around(start, fixed))
    with k.loop(start, stop, _BLOCKS_BETWEEN_TOTALS) as first:
        totals = k.variable(zero), k.variable(zero)
        with k.loop(first, k.minimum(stop, first + _BLOCKS_BETWEEN_TOTALS)):
            index = free | header[FIXED_VALUES]
            free.set(next_around(free, fixed))
            weight = amplitudes.load(index).norm()
            is_one = k.lane_mask(odd ^ -parity((index << machine.lane_bits | ONE) & sign), machine.lanes)
            totals[0].set(totals[0] + k.select(is_one, zero, weight))
            totals[1].set(totals[1] + k.select(is_one, weight, zero))
        for side, total in enumerate(totals):
            sums[side] += k.vector_sum(total).to(torch.float64)


def wire_probabilities(machine: Machine, frame: Frame) -> None:
    """Both summed apart, since a small one would be lost in ⟨Z⟩."""

    def one_copy(frame: Frame, copy: Value, state: State) -> None:
        chances, sign = frame.result(1, torch.float64) + 2 * copy, state.signs[frame.operand(1, torch.int64)[0]]
        chances[0] = chances[1] = 0.0
        count = support.vectors_left(state, state.header[FIXED])
        shares = k.select(count > machine.tile_vectors, count // _BLOCKS_BETWEEN_TOTALS, 1)
        summed_in_shares(count, chances, 2, _weigh_sides, machine, state.header, sign, max_shares=shares)

    for_each_copy(machine, frame, one_copy)
