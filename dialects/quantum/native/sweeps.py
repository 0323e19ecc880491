"""One gate applied to the vectors of a tile. For a pair, it also sums cotangent ⊗ conj(state) before the gate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.native import state as layout
from dialects.quantum.native.state import ONE, Accumulator, Amplitudes, Complex, Machine, parity

Wire = tuple[Value, Value]
"""A wire's sign on a tile's vectors, and its values on the first of them as a bit for each lane."""

_SPARE = 63  # More bits than a tile has.


@k.function
def _narrow(steps: Pointer, sign: Value, wanted: Value) -> None:
    """Keep the vectors whose parity under `sign` is `wanted`. See `_Vectors` for `steps`."""
    size, chosen = steps[-1], k.variable(-1)
    with k.loop(size) as j, k.when(parity(steps[j] & sign) != 0):
        chosen.set(j)
    is_wrong = parity(steps[-2] & sign) != wanted
    with k.when(chosen >= 0):
        step = steps[chosen]
        steps[-2] ^= k.select(is_wrong, step, 0)
        steps[chosen], steps[-1] = steps[size - 1], size - 1
        with k.loop(size - 1) as j:
            steps[j] ^= -parity(steps[j] & sign) & step
    with k.when((chosen < 0) & is_wrong):
        steps[-1] = -1


class _Vectors:
    """An affine subspace of a tile: a basis, after its size (-1 if the subspace is empty) and one member."""

    def __init__(self, count: Value, ahead: Pointer) -> None:
        self.ahead = ahead
        self.steps = k.allocate(_SPARE + 2, torch.int64) + 2
        self.steps[-1], self.steps[-2] = k.trailing_zeros(count), 0
        with k.loop(self.steps[-1] + 1) as j:
            self.steps[j] = 1 << j

    def keep(self, sign: Value, wanted: Value | int) -> None:
        _narrow(self.steps, sign, wanted)

    def keep_one_of_each_pair(self, flip: Value) -> None:
        self.keep(flip & -flip, 0)

    @contextlib.contextmanager
    def each(self) -> Iterator[Value]:
        index = k.variable(self.steps[-2])
        with k.loop(1, (1 << (self.steps[-1] + 1) >> 1) + 1) as number:
            Pointer.at(self.ahead[number - 1], torch.int8).prefetch()
            yield index.get()
            index.set(index ^ self.steps[k.trailing_zeros(number)])


class _Sweep:
    """`entry` is the gate as queued. `local` has its masks for the tile's vectors, and `base` is the tile's first."""

    def __init__(
        self, machine: Machine, entry: Pointer, local: Pointer, tile: Pointer, count: Value, base: Value, ahead: Pointer
    ) -> None:
        self.machine, self.entry, self.local, self.vectors = machine, entry, local, _Vectors(count, ahead)
        first = Amplitudes(machine, tile)
        self.halves = [Amplitudes(machine, first.vector(count * half)) for half in range(machine.halves)]
        self.flip, self.lane_flip = local[layout.FLIP], entry[layout.FLIP]
        self._origin = base << machine.lane_bits | ONE
        self.target = self.wire(layout.SIGN)
        self.lane_controls: list[Wire] = []
        zero = k.constant([0.0] * machine.lanes, machine.real)
        self.sums = [Accumulator(zero) for _ in range(4 * (machine.halves - 1))]

    def wire(self, word: int | Value) -> Wire:
        sign = self.entry[word]
        return self.local[word], self.machine.odd_lanes(sign) ^ -parity(sign & self._origin)

    def in_lanes(self, word: int | Value) -> Value:
        return self.entry[word] & (self.machine.lanes - 1) != 0

    def keep_where(self, word: int | Value, value: int) -> None:
        """For a wire that is the same in all lanes."""
        self.vectors.keep(self.local[word], parity(self.entry[word] & self._origin) ^ value)

    def element(self, position: int) -> Complex:
        numbers = (self.entry + layout.MATRIX).view(torch.float64)
        return Complex.at(numbers, position).to(self.machine.real).map(lambda x: k.splat(x, self.machine.lanes))

    def is_one(self, index: Value, *wires: Wire) -> Value:
        """The lanes of a vector where all these wires are 1."""
        bits = functools.reduce(Value.__and__, (lanes ^ -parity(index & sign) for sign, lanes in wires))
        return k.lane_mask(bits, self.machine.lanes)

    def active(self, index: Value) -> Value | None:
        return self.is_one(index, *self.lane_controls) if self.lane_controls else None

    def add(self, position: int, cotangent: Complex, state: Complex, lanes: Value | None) -> None:
        total = self.sums[position].get()
        self.sums[position].set(_under(lanes, total.plus_conjugated(cotangent, state), total))


def _under(active: Value | None, new: Complex, old: Complex) -> Complex:
    return new if active is None else new.where(active, old)


def _swapped_where(is_one: Value, a: Complex, b: Complex) -> tuple[Complex, Complex]:
    """Partners in order of the wire's value, or back."""
    return b.where(is_one, a), a.where(is_one, b)


def _within_vectors(sweep: _Sweep, is_diagonal: bool) -> None:
    """Each amplitude's partner, if it has one, is in another lane of the same vector."""
    m00, m01, m10, m11 = map(sweep.element, range(4))
    with sweep.vectors.each() as index:
        is_one, active = sweep.is_one(index, sweep.target), sweep.active(index)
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
    m00, m01, m10, m11 = map(sweep.element, range(4))
    if crosses_lanes:
        sweep.vectors.keep_one_of_each_pair(sweep.flip)
    else:
        sweep.keep_where(layout.SIGN, 0)

    def lined_up(value: Complex) -> Complex:
        return value.flipped(sweep.lane_flip) if crosses_lanes else value

    with sweep.vectors.each() as first:
        second, is_one, active = first ^ sweep.flip, sweep.is_one(first, sweep.target), sweep.active(first)

        def by_value(a: Complex, b: Complex) -> tuple[Complex, Complex]:
            return _swapped_where(is_one, a, b) if crosses_lanes else (a, b)

        loaded = [by_value(half.load(first), lined_up(half.load(second))) for half in sweep.halves]
        for position in range(len(sweep.sums)):
            sweep.add(position, loaded[1][position // 2], loaded[0][position % 2], active)
        for half, (x, y) in zip(sweep.halves, loaded, strict=True):
            zero, one = (m00 * x).plus(m01, y), (m10 * x).plus(m11, y)
            a, b = by_value(_under(active, zero, x), _under(active, one, y))
            half.store(first, a)
            half.store(second, lined_up(b))


def _one_wire(sweep: _Sweep) -> None:
    """Controls that are the same in all lanes choose the vectors to visit. The others mask lanes."""
    is_masked = k.variable(False)
    with k.loop(layout.CONTROLS, layout.CONTROLS + sweep.entry[layout.CONTROL_COUNT]) as word:
        is_masked.set(is_masked | sweep.in_lanes(word))
        with k.when(~sweep.in_lanes(word)):
            sweep.keep_where(word, 1)
    flip = sweep.entry[layout.FLIP]
    first = Complex.at((sweep.entry + layout.MATRIX).view(torch.float64), 0)
    if not sweep.sums:
        with k.when((flip == 0) & (first.re == 1) & (first.im == 0) & ~sweep.in_lanes(layout.SIGN)):
            sweep.keep_where(layout.SIGN, 1)  # A phase leaves the zeros alone.
    is_plain = ~(sweep.in_lanes(layout.FLIP) | sweep.in_lanes(layout.SIGN) | is_masked)
    with k.when((flip != 0) & is_plain):
        _between_vectors(sweep, crosses_lanes=False)
    for masks in (False, True):
        with k.when(is_masked == masks):
            sweep.lane_controls = [sweep.wire(layout.CONTROLS + j) for j in range(layout.MOST_CONTROLS * masks)]
            with k.when(flip == 0):
                _within_vectors(sweep, is_diagonal=True)
            with k.when((flip != 0) & (sweep.flip == 0)):
                _within_vectors(sweep, is_diagonal=False)
            with k.when((sweep.flip != 0) & ~is_plain):
                _between_vectors(sweep, crosses_lanes=True)


def _two_wires(sweep: _Sweep) -> None:
    """A 4×4 matrix. Where a wire lies within the lanes, two of the four vectors are the same one."""
    other, (amplitudes,) = sweep.local[layout.SECOND_FLIP], sweep.halves
    flips = [k.constant(0), other, sweep.flip, other ^ sweep.flip]
    lane_flips = [
        None,
        sweep.entry[layout.SECOND_FLIP],
        sweep.lane_flip,
        sweep.entry[layout.SECOND_FLIP] ^ sweep.lane_flip,
    ]
    sweep.vectors.keep_one_of_each_pair(sweep.flip)
    sweep.vectors.keep_one_of_each_pair(k.select(other & sweep.flip & -sweep.flip != 0, flips[3], other))
    second, matrix = sweep.wire(layout.SECOND_SIGN), [sweep.element(position) for position in range(16)]

    def lined_up(values: list[Complex]) -> list[Complex]:
        return [value if flip is None else value.flipped(flip) for value, flip in zip(values, lane_flips, strict=True)]

    with sweep.vectors.each() as index:
        high, low = sweep.is_one(index, sweep.target), sweep.is_one(index, second)

        def by_value(a: Complex, b: Complex, c: Complex, d: Complex) -> list[Complex]:
            (a, c), (b, d) = _swapped_where(high, a, c), _swapped_where(high, b, d)
            return [*_swapped_where(low, a, b), *_swapped_where(low, c, d)]

        old, new = by_value(*lined_up([amplitudes.load(index ^ flip) for flip in flips])), []
        for row in (matrix[at : at + 4] for at in range(0, 16, 4)):
            new.append((row[0] * old[0]).plus(row[1], old[1]).plus(row[2], old[2]).plus(row[3], old[3]))
        for flip, value in zip(flips, lined_up(by_value(*new)), strict=True):
            amplitudes.store(index ^ flip, value)


@k.function
def sweep_gate(
    machine: Machine,
    entry: Pointer,
    local: Pointer,
    tile: Pointer,
    count: Value,
    base: Value,
    ahead: Pointer,
    sums: Pointer,
) -> None:
    """`ahead` has `count` addresses, to fetch one with each step, while the arithmetic hides the wait."""
    sweep = _Sweep(machine, entry, local, tile, count, base, ahead)
    with k.when(entry[layout.SECOND_FLIP] == 0):
        _one_wire(sweep)
    if not sweep.sums:
        with k.otherwise():
            _two_wires(sweep)
    for position, total in enumerate(sweep.sums):
        total.get().map(k.vector_sum).to(torch.float64).add_to(sums, position)
