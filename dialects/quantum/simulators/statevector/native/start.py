"""Writing a blank register's amplitudes. Its first gates on separate wires make a product, at no extra cost."""

from __future__ import annotations

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native import support
from dialects.quantum.simulators.statevector.native.numbers import Accumulator, Complex
from dialects.quantum.simulators.statevector.native.state import (
    ENTRY_WORDS,
    ONE,
    WIRES,
    Amplitudes,
    Machine,
    State,
    matrix_of,
)

_CHUNK_BITS = 7


def _absorb(state: State, factors: Pointer) -> Complex:
    """Take the gates of the first level out of the queue, if they can be factors. Returns their common factor."""
    common, kept = Accumulator(k.constant(0.0)), k.variable(0)
    common.set(Complex.of(1))
    with k.loop(state.header[layout.QUEUED]) as number:
        entry = state.queue + number * ENTRY_WORDS
        flip, value = entry[layout.FLIP], (entry[layout.SIGN] & ONE != 0).to(torch.int64)
        is_factor = (k.count_ones(flip) == 1) & (entry[layout.CONTROL_COUNT] == 0)
        with k.when((entry[layout.LEVEL] == 0) & (is_factor | (flip == 0))):
            same, other = (Complex.at(matrix_of(entry), 2 * row + value) for row in (value, 1 - value))
            with k.when(is_factor):
                same.put(factors, 2 * k.trailing_zeros(flip))
                other.put(factors, 2 * k.trailing_zeros(flip) + 1)
            a, b, c = (entry[word] for word in range(layout.CONTROLS, layout.MASKS))
            with k.when((flip == 0) & (a & b & c & ONE != 0)):
                common.set(common.get() * same)
        with k.otherwise():
            with k.loop(k.select(entry[layout.SECOND_FLIP] == 0, layout.MATRIX + 8, ENTRY_WORDS)) as word:
                state.queue[kept * ENTRY_WORDS + word] = entry[word]
            kept.set(kept + 1)
    state.header[layout.QUEUED] = kept
    return common.get()


def _product(factors: Pointer, first: Value | int, stop: Value | int, bits: Value, start: Complex) -> Complex:
    total = Accumulator(start.re)
    total.set(start)
    with k.loop(first, stop) as bit:
        total.set(total.get() * Complex.at(factors, 2 * bit + (bits >> (bit - first) & 1)))
    return total.get()


def _fill(
    thread: Value, start: Value, stop: Value, machine: Machine, header: Pointer, factors: Pointer, first: Pointer
) -> None:
    state, lane_bits = State(machine, header), machine.lane_bits
    bits = k.trailing_zeros(state.vectors)
    low = k.minimum(bits, _CHUNK_BITS)
    chunk = Amplitudes(machine, k.allocate(2 * machine.lanes << _CHUNK_BITS, machine.real))
    chunk.store(0, Amplitudes(machine, first).load(0))
    with k.loop(low) as bit, k.loop(1 << bit) as j:
        value = chunk.load(j)
        for side in (0, 1):
            chunk.store(j + (side << bit), value * machine.spread(Complex.at(factors, 2 * (lane_bits + bit) + side)))
    with k.loop(start, stop) as number:
        scale = machine.spread(_product(factors, lane_bits + low, lane_bits + bits, number, Complex.of(1)))
        with k.loop(1 << low) as j:
            state.halves[0].store((number << low) + j, chunk.load(j) * scale)


def write_start(state: State) -> None:
    machine, factors = state.machine, k.allocate(4 * WIRES, torch.float64)
    with k.loop(machine.lane_bits + k.trailing_zeros(state.vectors)) as bit:
        Complex.of(1).put(factors, 2 * bit)
        Complex.of(0).put(factors, 2 * bit + 1)
    common, first = _absorb(state, factors), Amplitudes(machine, k.allocate(2 * machine.lanes, machine.real))
    with k.loop(machine.lanes) as lane:
        first.set(lane, _product(factors, 0, machine.lane_bits, lane, common).to(machine.real))
    with k.loop(machine.lane_bits, machine.lane_bits + k.trailing_zeros(state.vectors)) as bit:
        support.fix_bit(state, 1 << bit, *(support.weight(Complex.at(factors, 2 * bit + side)) for side in (0, 1)))
    chunks = k.maximum(state.vectors >> _CHUNK_BITS, 1)
    k.parallel(chunks, _fill, machine, state.header, factors, first.start, worthwhile=state.is_tiled)
    state.header[layout.IS_BLANK] = 0
