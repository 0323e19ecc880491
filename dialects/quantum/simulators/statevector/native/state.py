"""How one copy of a register lies in memory: a header, a queue of gates, and the amplitudes.

Amplitudes come in vectors: `lanes` real parts, then as many imaginary parts. Their order is any invertible linear map
of the basis states over GF(2), which the header holds: for each wire, `flips` is the change of index that flips it, and
the parity of `index & signs` is its value. So X, CNOT and swap only rewrite the header.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native.numbers import Complex, each_bit

WIRES = 48
QUBITS, VECTORS, CAPACITY, QUEUED, ORIGIN, COPIES, FIXED, FIXED_VALUES, IS_BLANK = range(9)
"""While a register is blank, it is in the zero state and its amplitudes have not been written."""
FLIPS, SIGNS, LATEST, DEPTHS, HEADER_WORDS = (16 + WIRES * part for part in range(5))
ONE = 1 << 62
"""A bit that counts as set in every index. In a wire's `signs` it inverts the wire."""

# A gate in the queue. A diagonal one has no flip. One on two wires has no controls.
MAX_CONTROLS = 3
FLIP, SECOND_FLIP, SIGN, CONTROLS = range(4)
SECOND_SIGN, MASKS = CONTROLS, CONTROLS + MAX_CONTROLS
CONTROL_COUNT, SLOT, FAMILY, LEVEL, MATRIX = range(MASKS, MASKS + 5)
"""Gates can run in order of their levels. Within one, the diagonal gates come first, and the others share no wire."""
ENTRY_WORDS = MATRIX + 32
MAX_QUEUED = 512

BLOCK_BITS = 3
"""Readouts take so many bits' worth of vectors at a time. A smaller register is padded."""
_MIN_TILE = 16  # Vectors: room for a run and a gate on two wires.
_MAX_SHARES, _MIN_SHARES = 64, 8
_SUMS_IN_ALL_SHARES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Sizes are in bytes of state."""

    vector_bytes: int
    tile: int = 128 << 10
    """What stays in the L2 cache while many gates are applied to it. More than this is shared between threads."""
    ahead: int = 4 << 10
    """How far ahead a sweep fetches as it copies a tile."""
    planned: int = 32 << 10
    """A smaller register gets its gates one by one, since planning would cost more than it saves."""
    table: int = 32 << 10
    """The largest table of phases."""


@dataclasses.dataclass(frozen=True)
class Machine:
    """Everything that generated code is specialised to."""

    tuning: Tuning
    real: torch.dtype
    halves: int
    plans: bool = False

    @property
    def lanes(self) -> int:
        return self.tuning.vector_bytes // self.real.itemsize

    @property
    def lane_bits(self) -> int:
        return self.lanes.bit_length() - 1

    @property
    def tile_vectors(self) -> int:
        """Of each half."""
        return max(self.tuning.tile // (2 * self.tuning.vector_bytes * self.halves), _MIN_TILE)

    def spread(self, number: Complex) -> Complex:
        return number.to(self.real).map(lambda part: k.splat(part, self.lanes))

    def odd_lanes(self, sign: Value) -> Value:
        """An integer with bit l set where lane l has odd parity under `sign`."""
        patterns = (sum(1 << lane for lane in range(self.lanes) if lane >> bit & 1) for bit in range(self.lane_bits))
        return functools.reduce(Value.__xor__, (-((sign >> bit) & 1) & pattern for bit, pattern in enumerate(patterns)))


@dataclasses.dataclass(frozen=True, eq=False)
class Amplitudes:
    machine: Machine
    start: Pointer

    def vector(self, index: Value | int) -> Pointer:
        return self.start + index * (2 * self.machine.lanes)

    def load(self, index: Value | int) -> Complex:
        at, lanes = self.vector(index), self.machine.lanes
        return Complex(at.load(0, lanes), at.load(lanes, lanes))

    def store(self, index: Value | int, value: Complex) -> None:
        at = self.vector(index)
        at[0], at[self.machine.lanes] = value.re, value.im

    def _element(self, index: Value) -> Pointer:
        return self.start + (2 * index - (index & (self.machine.lanes - 1)))

    def get(self, index: Value) -> Complex:
        """One amplitude."""
        at = self._element(index)
        return Complex(at[0], at[self.machine.lanes])

    def set(self, index: Value, value: Complex) -> None:
        at = self._element(index)
        at[0], at[self.machine.lanes] = value.re, value.im


class State:
    def __init__(self, machine: Machine, header: Pointer) -> None:
        self.machine, self.header = machine, header
        self.flips, self.signs, self.queue = header + FLIPS, header + SIGNS, header + HEADER_WORDS
        self.vectors = header[VECTORS]
        first = Amplitudes(machine, (self.queue + header[CAPACITY] * ENTRY_WORDS).view(machine.real))
        self.halves = [Amplitudes(machine, first.vector(self.vectors * half)) for half in range(machine.halves)]

    def half(self, number: Value) -> Amplitudes:
        return Amplitudes(self.machine, self.halves[0].vector(self.vectors * number))

    @property
    def is_one_of_many(self) -> Value:
        return self.header[COPIES] > 1

    @property
    def is_tiled(self) -> Value:
        return self.vectors > self.machine.tile_vectors


def matrix_of(entry: Pointer) -> Pointer:
    return (entry + MATRIX).view(torch.float64)


@k.function
def combined(masks: Pointer, wires: Value) -> Value:
    """The XOR of `masks[w]` over each bit w of `wires`."""
    total = k.variable(0)
    with each_bit(wires) as wire:
        total.set(total ^ masks[wire])
    return total.get()


def for_each_copy(machine: Machine, frame: k.Frame, body: Callable[[k.Frame, Value, State], None]) -> None:
    """Run `body(frame, copy, state)` on the first result. Threads share the copies if each is too small to share."""

    def copies(thread: Value, start: Value, stop: Value, address: Pointer) -> None:
        inner = k.Frame(address)
        with k.loop(start, stop) as copy:
            body(inner, copy, State(machine, inner.result(0, torch.int64) + copy * inner.result_shape(0)[1]))

    count, first = frame.result_shape(0)[0], State(machine, frame.result(0, torch.int64))
    is_much = count * first.vectors >= machine.tile_vectors
    k.parallel(count, copies, frame.address, worthwhile=is_much & ~first.is_tiled)


def zeroed(count: Value) -> Pointer:
    """float64 zeros on the heap, for `release`."""
    return Pointer.at(k.call_c("calloc", torch.int64, count + 1, k.constant(8)), torch.float64)


def release(memory: Pointer) -> None:
    k.call_c("free", None, memory.address)


def summed_in_shares(
    count: Value, sums: Pointer, width: Value | int, body: Callable[..., None], *args: Any, max_shares: Value
) -> None:
    """Run `body(start, stop, partial, *args)` over `range(count)`, and add the `width` partial sums to `sums`.

    The shares do not depend on the number of threads, so neither does the rounding.
    """
    work, stride = k.function(body), (k.as_value(width) + 15) & -16

    def run(
        thread: Value, first: Value, last: Value, total: Value, shares: Value, partial: Pointer, step: Value, *rest: Any
    ) -> None:
        with k.loop(first, last) as share:
            work(total * share // shares, total * (share + 1) // shares, partial + share * step, *rest)

    with k.when(max_shares > 1):
        affordable = k.maximum(_SUMS_IN_ALL_SHARES // (stride + 1), _MIN_SHARES)
        shares = 1 << (63 - k.unary("ctlz", k.minimum(k.minimum(max_shares, _MAX_SHARES), affordable)))
        partial = zeroed(shares * stride)
        k.parallel(shares, run, count, shares, partial, stride, *args)
        with k.loop(shares) as share, k.loop(width) as position:
            sums[position] += partial[share * stride + position]
        release(partial)
    with k.otherwise():
        work(0, count, sums, *args)
