"""The bits of a vector's index that are the same for every vector that is not zero.

Wires that no gate has mixed yet, or that were just measured, fix such bits. Sweeps can then leave the zeros out.
"""

from __future__ import annotations

import torch

from bridge import kernels as k
from bridge.kernels import Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import Complex, load_matrix, parity
from dialects.quantum.simulators.statevector.native.state import ONE, State, matrix_of


def fix_bit(state: State, bit: Value, zero: Value, one: Value, inverted: Value | int = 0) -> None:
    """`bit` is of a whole index. `zero` and `one` are the weights of its two values, or the other way round."""
    mask = bit >> state.machine.lane_bits
    with k.when((zero == 0) | (one == 0)):
        state.header[layout.FIXED] |= mask
        state.header[layout.FIXED_VALUES] |= mask & -((zero == 0).to(torch.int64) ^ inverted)


def free_bits(state: State, flips: Value | int) -> None:
    state.header[layout.FIXED] &= ~(flips >> state.machine.lane_bits)
    state.header[layout.FIXED_VALUES] &= state.header[layout.FIXED]


def weight(*numbers: Complex) -> Value:
    """Zero only if they all are, however small they may be."""
    first, *rest = (k.unary("absf", part) for number in numbers for part in (number.re, number.im))
    return sum(rest, first)


def note_collapse(state: State, entry: k.Pointer) -> None:
    """After a gate: one with a row of zeros leaves its wire with one value."""
    fixed, values = (state.header[word] << state.machine.lane_bits for word in (layout.FIXED, layout.FIXED_VALUES))
    sign, matrix = entry[layout.SIGN], load_matrix(matrix_of(entry))
    free = sign & ~(fixed | ONE)
    with k.when((k.count_ones(free) == 1) & (entry[layout.CONTROL_COUNT] == 0)):
        fix_bit(state, free, weight(*matrix[:2]), weight(*matrix[2:]), parity(sign & (values | ONE)))


def vectors_left(state: State, fixed: Value) -> Value:
    return state.vectors >> k.count_ones(fixed)
