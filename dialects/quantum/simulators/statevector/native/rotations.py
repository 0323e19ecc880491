"""A unitary gate on one wire as phases, a real rotation, and phases again.

The phases of many gates merge into a few tables. A rotation then costs a third of a full matrix, and it keeps real and
imaginary parts apart, so that three rotations at once fit the registers.
"""

from __future__ import annotations

import functools
import itertools

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.schedule import ENTRIES
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import (
    Complex,
    load_matrix,
    next_around,
    parity,
    pivots_of,
    span_of,
    store_matrix,
)
from dialects.quantum.simulators.statevector.native.state import Machine, matrix_of
from dialects.quantum.simulators.statevector.native.tiles import COUNT, EXTRA, LANE_FLIP, PLACED_WORDS, Tile, entry_of
from dialects.quantum.simulators.steps import MatrixFamily

MAX_AT_ONCE = 3
_TANGENT, _COSINE, _TWIST = range(3)
_MIN_COSINE = 1e-6  # Three tangents multiply before the cosines bring them back, in float32 too.
_NEGLIGIBLE = 1e-100


def _numbers(placed: Pointer) -> Pointer:
    return (placed + EXTRA).view(torch.float64)


def can_split(placed: Pointer) -> Value:
    entry = entry_of(placed)
    is_plain = (entry[layout.CONTROL_COUNT] == 0) & (entry[layout.FAMILY] != int(MatrixFamily.ANY))
    return is_plain & (placed[layout.FLIP] != 0) & (Complex.at(matrix_of(entry), 0).norm() > _MIN_COSINE**2)


def _length(number: Complex) -> Value:
    """With a sign, so that a real number has no phase."""
    return k.select(number.im == 0, number.re, k.unary("sqrt", number.norm()))


def split(placed: Pointer) -> tuple[Complex, Complex, Complex]:
    """Keep c and t, and return e, a and b, such that the gate is diag(a, b) c [[1, -t], [t, 1]] diag(1, e)."""
    entry = entry_of(placed)
    m00, m01, m10, m11 = load_matrix(matrix_of(entry))
    cosine = _length(m00)
    first = m00.map(lambda part: part / cosine)
    ratio = (m01 * first.conjugate()).map(lambda part: -part / cosine)
    is_turned = ratio.norm() > _NEGLIGIBLE**2
    tangent = k.select(is_turned, _length(ratio), 0.0)
    # With no turn any axis would do, but the gradient needs the gate's own.
    axis = Complex.of(1j).where(entry[layout.FAMILY] == int(MatrixFamily.ABOUT_X), Complex.of(1))
    twist = ratio.map(lambda part: part / tangent).where(is_turned, axis)
    # The larger entry knows its phase better.
    second = m10.where(m10.norm() > m11.norm(), m11 * twist.conjugate())
    sign = k.select(m10.norm() > m11.norm(), cosine * tangent, cosine)
    size = k.select(second.im == 0, k.unary("absf", second.re), _length(second))
    numbers = _numbers(placed)
    numbers[_TANGENT], numbers[_COSINE] = tangent, cosine
    twist.put(numbers + _TWIST, 0)
    return twist, first, second.map(lambda part: part / k.select(sign < 0, -size, size))


def keep_sums(placed: Pointer, found: Pointer, sums: Pointer) -> None:
    """Only the part of cotangent ⊗ conj(state) along the gate's own axis, which is all that its angle feels."""
    along, zero = Complex.at(_numbers(placed) + _TWIST, 0).scaled(found[0] * 0.5), Complex.of(0)
    store_matrix([zero, along.map(Value.__neg__), along.conjugate(), zero], sums)


def _pairs(count: int, gate: int) -> list[tuple[int, int]]:
    return [(j, j | 1 << gate) for j in range(1 << count) if not j >> gate & 1]


def _turns(tile: Tile, gate: Pointer) -> Pointer:
    """For each parity of a vector's index under the gate's sign: each lane's direction of turn, then its tangent."""
    lanes, real = tile.machine.lanes, tile.machine.real
    turns, one = k.allocate(4 * lanes, real), k.constant([1.0] * lanes, real)
    even = k.select(k.lane_mask(tile.odd_lanes(entry_of(gate)[layout.SIGN]), lanes), -one, one)
    for is_odd, direction in enumerate((even, -even)):
        turns[2 * is_odd * lanes] = direction
        turns[(2 * is_odd + 1) * lanes] = direction * _numbers(gate)[_TANGENT].to(real)
    return turns


def _torque(state: list[Value], cotangent: list[Value], pairs: list[tuple[int, int]]) -> Value:
    (x, y), *rest = pairs
    total = cotangent[y] * state[x] - cotangent[x] * state[y]
    for x, y in rest:
        total = total + cotangent[y] * state[x] - cotangent[x] * state[y]
    return total


def _sweep(tile: Tile, gates: list[Pointer], crosses_lanes: bool, sums: Pointer) -> None:
    machine, count, lanes = tile.machine, len(gates), tile.machine.lanes
    flips, signs = ([gate[word] for gate in gates] for word in (layout.FLIP, layout.SIGN))
    offsets, pivots = span_of([flip * (2 * lanes) for flip in flips]), pivots_of(flips)
    lane_flips, tables = span_of([gate[LANE_FLIP] for gate in gates]), [_turns(tile, gate) for gate in gates]
    scale = functools.reduce(Value.__mul__, (_numbers(gate)[_COSINE] for gate in gates)).to(machine.real)
    totals = [k.variable(k.constant([0.0] * lanes, machine.real)) for _ in gates * (machine.halves - 1)]
    index = k.variable(0)

    def lined_up(values: list[Value]) -> list[Value]:
        return [k.flip_lanes(value, lane_flips[j]) if crosses_lanes and j else value for j, value in enumerate(values)]

    with k.loop(tile.size >> count):
        tile.fetch(1 << count)
        turns = [table + 2 * lanes * parity(index & sign) for table, sign in zip(tables, signs, strict=True)]
        places = [index * (2 * lanes) ^ offset for offset in offsets]
        for part, half in itertools.product((0, lanes), tile.halves):
            values = lined_up([(half.start + part).load(place, lanes) for place in places])
            if totals and half is tile.halves[0]:
                others = lined_up([(tile.halves[1].start + part).load(place, lanes) for place in places])
                for j, total in enumerate(totals):
                    total.set(total + _torque(values, others, _pairs(count, j)) * turns[j].load(0, lanes))
            for j, turn in enumerate(turns):
                tangent = turn.load(lanes, lanes)
                for x, y in _pairs(count, j):
                    values[x], values[y] = values[x] - tangent * values[y], values[y] + tangent * values[x]
            for place, value in zip(places, lined_up([value * scale for value in values]), strict=True):
                (half.start + part)[place] = value
        index.set(next_around(index, pivots))
    for j, total in enumerate(totals):
        sums[j * ENTRIES] += k.vector_sum(total).to(torch.float64)


@k.function
def sweep_rotations(machine: Machine, tile: Pointer, first: Pointer, sums: Pointer) -> None:
    """The gates share no wire, and their flips of whole vectors are independent."""
    for count in range(2, MAX_AT_ONCE + 1):
        with k.when(first[COUNT] == count):
            gates, flips = [first + j * PLACED_WORDS for j in range(count)], k.constant(0)
            for gate in gates:
                flips |= gate[LANE_FLIP]
            for crosses_lanes in (False, True):
                with k.when((flips != 0) == crosses_lanes):
                    _sweep(Tile(machine, tile), gates, crosses_lanes, sums)
