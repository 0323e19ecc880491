"""One gate applied to every vector of a tile. For a pair, it also sums cotangent ⊗ conj(state) before the gate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.native import state as layout
from dialects.quantum.native.state import ONE, Accumulator, Amplitudes, Complex, Machine, parity


class _Sweep:
    """`entry` is the gate as queued. `local` has its masks for the tile's vectors, and `base` is the tile's first."""

    def __init__(
        self,
        machine: Machine,
        entry: Pointer,
        local: Pointer,
        tile: Pointer,
        count: Value,
        base: Value,
        is_controlled: bool,
    ) -> None:
        self.machine, self.count = machine, count
        first = Amplitudes(machine, tile)
        self.halves = [Amplitudes(machine, first.vector(count * half)) for half in range(machine.halves)]
        numbers = (entry + layout.MATRIX).view(torch.float64)
        self.matrix = [
            Complex.at(numbers, j).to(machine.real).map(lambda x: k.splat(x, machine.lanes)) for j in range(4)
        ]
        self.flip, self.lane_flip = local[layout.FLIP], entry[layout.FLIP]
        origin = base << machine.lane_bits | ONE

        def wire(word: int) -> tuple[Value, Value]:
            return local[word], machine.odd_lanes(entry[word]) ^ -parity(entry[word] & origin)

        self.target = wire(layout.SIGN)
        self.controls = [wire(layout.CONTROLS + j) for j in range(layout.MOST_CONTROLS * is_controlled)]
        self.zero = k.constant([0.0] * machine.lanes, machine.real)
        self.sums = [Accumulator(self.zero) for _ in range(4 * (machine.halves - 1))]

    @staticmethod
    def ones(wire: tuple[Value, Value], index: Value) -> Value:
        """An integer with a bit for each lane of a vector where the wire is 1."""
        return wire[1] ^ -parity(index & wire[0])

    def mask(self, bits: Value) -> Value:
        return k.lane_mask(bits, self.machine.lanes)

    @contextlib.contextmanager
    def where_active(self, index: Value) -> Iterator[Value | None]:
        """Skips a vector that the controls leave alone, and gives the lanes where they are all 1."""
        if not self.controls:
            yield None
            return
        bits = k.constant((1 << self.machine.lanes) - 1)
        for control in self.controls:
            bits &= self.ones(control, index)
        with k.when(bits != 0):
            yield self.mask(bits)

    def add(self, position: int, cotangent: Complex, state: Complex, lanes: Value | None) -> None:
        total = self.sums[position].get()
        self.sums[position].set(_under(lanes, total.plus_conjugated(cotangent, state), total))

    def finish(self, sums: Pointer) -> None:
        for position, total in enumerate(self.sums):
            total.get().map(k.vector_sum).to(torch.float64).add_to(sums, position)


def _under(active: Value | None, new: Complex, old: Complex) -> Complex:
    return new if active is None else new.where(active, old)


def _within_vectors(sweep: _Sweep, is_diagonal: bool) -> None:
    """Each amplitude's partner, if it has one, is in another lane of the same vector."""
    m00, m01, m10, m11 = sweep.matrix
    with k.loop(sweep.count) as index, sweep.where_active(index) as active:
        is_one = sweep.mask(sweep.ones(sweep.target, index))
        own = [half.load(index) for half in sweep.halves]
        partners = [value.flipped(sweep.lane_flip) for value in own]
        if sweep.sums:
            zeros, ones = (side if active is None else side & active for side in (~is_one, is_one))
            sweep.add(0, own[1], own[0], zeros)
            sweep.add(3, own[1], own[0], ones)
            if not is_diagonal:
                sweep.add(1, own[1], partners[0], zeros)
                sweep.add(2, own[1], partners[0], ones)
        for half, value, partner in zip(sweep.halves, own, partners, strict=True):
            new = m11.where(is_one, m00) * value
            half.store(index, _under(active, new if is_diagonal else new.plus(m10.where(is_one, m01), partner), value))


def _between_vectors(sweep: _Sweep, crosses_lanes: bool) -> None:
    """Each vector has a partner. Unless the gate `crosses_lanes`, one holds the wire's zeros and the other its ones."""
    m00, m01, m10, m11 = sweep.matrix
    upper = -(sweep.flip & -sweep.flip)

    def lined_up(value: Complex) -> Complex:
        return value.flipped(sweep.lane_flip) if crosses_lanes else value

    with k.loop(sweep.count >> 1) as pair:
        first = pair + (pair & upper)
        ones = sweep.ones(sweep.target, first)
        if not crosses_lanes:
            first ^= sweep.flip & ones
        second, is_one = first ^ sweep.flip, sweep.mask(ones)

        def by_value(a: Complex, b: Complex) -> tuple[Complex, Complex]:
            return (b.where(is_one, a), a.where(is_one, b)) if crosses_lanes else (a, b)

        with sweep.where_active(first) as active:
            loaded = [by_value(half.load(first), lined_up(half.load(second))) for half in sweep.halves]
            for position in range(len(sweep.sums)):
                sweep.add(position, loaded[1][position // 2], loaded[0][position % 2], active)
            for half, (x, y) in zip(sweep.halves, loaded, strict=True):
                a, b = by_value(_under(active, (m00 * x).plus(m01, y), x), _under(active, (m10 * x).plus(m11, y), y))
                half.store(first, a)
                half.store(second, lined_up(b))


@k.function
def sweep_gate(
    machine: Machine, entry: Pointer, local: Pointer, tile: Pointer, count: Value, base: Value, sums: Pointer
) -> None:
    for is_controlled in (False, True):
        with k.when((entry[layout.CONTROL_COUNT] != 0) == is_controlled):
            sweep = _Sweep(machine, entry, local, tile, count, base, is_controlled)
            flip = entry[layout.FLIP]
            is_plain = ((flip | entry[layout.SIGN]) & (machine.lanes - 1) == 0) & (not is_controlled)
            with k.when(flip == 0):
                _within_vectors(sweep, is_diagonal=True)
            with k.when((flip != 0) & (sweep.flip == 0)):
                _within_vectors(sweep, is_diagonal=False)
            if not is_controlled:
                with k.when((sweep.flip != 0) & is_plain):
                    _between_vectors(sweep, crosses_lanes=False)
            with k.when((sweep.flip != 0) & ~is_plain):
                _between_vectors(sweep, crosses_lanes=True)
            sweep.finish(sums)
