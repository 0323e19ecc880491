"""Emptying the queue in few passes over memory.

A pass takes gates whose flips span a subspace small enough for the cache. Each coset of that subspace is a tile,
which is copied out, swept by all those gates and copied back. This is planned at run time, so wires known only then,
loops and branches gain as much as a fixed circuit.
"""

from __future__ import annotations

import contextlib
import itertools

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.schedule import ENTRIES
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native import support, tiles
from dialects.quantum.simulators.statevector.native.bases import Basis
from dialects.quantum.simulators.statevector.native.dense import sweep_gate
from dialects.quantum.simulators.statevector.native.numbers import next_around, parity, spread_around
from dialects.quantum.simulators.statevector.native.plans import MAX_GATES, PLAN_WORDS, Plan
from dialects.quantum.simulators.statevector.native.start import write_start
from dialects.quantum.simulators.statevector.native.state import (
    ENTRY_WORDS,
    MAX_QUEUED,
    Machine,
    State,
    summed_in_shares,
)
from dialects.quantum.simulators.statevector.native.tiles import PLACED_WORDS, RUN_BITS, Tile

_FLIPS = (layout.FLIP, layout.SECOND_FLIP)
_SIGNS = range(layout.SIGN, layout.MASKS)
_MAX_SKIPPED = 40
_MIN_PLANNED_GATES, _MAX_PLANNED_SPARSITY, _MAX_TILED_SPARSITY = 5, 2, 32


def _tile_bits(machine: Machine) -> int:
    return machine.tile_vectors.bit_length() - 1


@k.function
def _must_keep_order(first: Pointer, second: Pointer) -> Value:
    """Two gates commute if neither flips a wire that the other looks at."""
    clash = k.constant(0)
    for a, b in ((first, second), (second, first)):
        for flip, sign in itertools.product(_FLIPS, _SIGNS):
            clash |= parity(a[flip] & b[sign])
    return clash != 0


def _sweep_tiles(
    start: Value,
    stop: Value,
    sums: Pointer,
    machine: Machine,
    header: Pointer,
    planned: Pointer,
    offsets: Pointer,
    pivots: Value,
) -> None:
    state, most, plan = State(machine, header), machine.tile_vectors, Plan(machine, planned)
    copy = k.allocate(2 * machine.lanes * most * machine.halves, machine.real)
    words = Tile.describe(state.halves[0].start, state.vectors)
    words[tiles.SIZE], words[tiles.OFFSETS] = k.minimum(state.vectors, most), offsets.address
    words[tiles.STRIDE] = k.select(plan.is_copied, most, state.vectors)
    # A tile's first vector has no pivot bit, so the tile's number is spread over the other bits.
    base = k.variable(spread_around(start, pivots))
    with k.loop(start, stop) as number:
        following = next_around(base, pivots)
        words[tiles.START] = k.select(plan.is_copied, copy.address, state.halves[0].vector(base).address)
        words[tiles.BASE], words[tiles.UNFETCHED] = base, 0
        with k.when(number + 1 < stop):
            Tile.fetch_next(words, following)
        plan.run(words, sums)
        base.set(following)


def _choose(state: State, basis: Basis, pending: Pointer, count: k.Variable, chosen: Pointer) -> Value:
    """Move gates from `pending` to `chosen`, as long as they fit `basis` and can overtake those left behind."""
    taken, skipped = k.variable(0), k.variable(0)
    with k.loop(count.get()) as position:
        entry = Pointer.at(pending[position], torch.int64)
        is_free, other = k.variable((skipped < _MAX_SKIPPED) & (taken < MAX_GATES)), k.variable(skipped.get())
        with k.repeat_while(lambda: is_free & (other > 0)):
            other.set(other - 1)
            is_free.set(~_must_keep_order(Pointer.at(pending[other], torch.int64), entry))
        with k.loop(len(_FLIPS)) as word, k.when(is_free & (entry[word] != 0) & state.is_tiled):
            is_free.set(basis.include(entry[word]))
        with k.when(is_free):
            chosen[taken] = entry.address
            taken.set(taken + 1)
        with k.otherwise():
            pending[skipped] = entry.address
            skipped.set(skipped + 1)
    count.set(skipped)
    return taken.get()


def _sort_by_level(entries: Pointer, count: Value) -> None:
    def level(position: Value) -> Value:
        return Pointer.at(entries[k.maximum(position, 0)], torch.int64)[layout.LEVEL]

    with k.loop(count) as position:
        at = k.variable(position)
        with k.repeat_while(lambda: level(at - 1) > level(at)):
            entries[at - 1], entries[at] = entries[at], entries[at - 1]
            at.set(at - 1)


def _one_pass(state: State, pending: Pointer, count: k.Variable, sums: Pointer) -> None:
    machine, most = state.machine, _tile_bits(state.machine)
    bits, basis = k.minimum(k.trailing_zeros(state.vectors), most), Basis(machine, most)
    with k.loop(RUN_BITS) as bit:
        basis.include(machine.lanes << bit)
    chosen, gates = k.allocate(MAX_GATES, torch.int64), k.allocate(MAX_GATES * PLACED_WORDS, torch.int64)
    taken = _choose(state, basis, pending, count, chosen)
    with k.loop(bits) as bit:
        basis.include(machine.lanes << bit)
    offsets, pivots = k.allocate(1 << most, torch.int64), basis.finish() >> machine.lane_bits
    offsets[0] = 0
    with k.loop(bits) as bit, k.loop(1 << bit) as j:
        offsets[j + (1 << bit)] = offsets[j] ^ basis.members[bit]
    _sort_by_level(chosen, taken)
    with k.loop(taken) as position:
        basis.place(Pointer.at(chosen[position], torch.int64), gates + position * PLACED_WORDS)
    plan = Plan(machine, k.allocate(PLAN_WORDS, torch.int64))
    plan.build(gates, taken, state.vectors, basis)
    found, arguments = layout.zeroed(plan.sums_width), (machine, state.header, plan.words, offsets, pivots)
    summed_in_shares(
        state.vectors >> bits, found, plan.sums_width, _sweep_tiles, *arguments, max_shares=state.vectors >> bits
    )
    if machine.halves > 1:
        plan.keep_sums(found, sums)
    layout.release(found)
    plan.release()


@k.function  # So that a flush without a plan does not allocate the memory for one.
def _in_passes(machine: Machine, header: Pointer, sums: Pointer) -> None:
    state = State(machine, header)
    pending, count = k.allocate(MAX_QUEUED, torch.int64), k.variable(state.header[layout.QUEUED])
    with k.loop(count.get()) as number:
        pending[number] = (state.queue + number * ENTRY_WORDS).address
    with k.repeat_while(lambda: count > 0):
        _one_pass(state, pending, count, sums)


def _flips(entry: Pointer) -> Value:
    return entry[layout.FLIP] | entry[layout.SECOND_FLIP]


def _all_flips(state: State) -> Value:
    flips = k.variable(0)
    with k.loop(state.header[layout.QUEUED]) as number:
        flips.set(flips | _flips(state.queue + number * ENTRY_WORDS))
    return flips.get()


def _is_worth_planning(state: State, flips: Value) -> Value:
    """Passes visit the zeros too, but they use every thread and spare the memory."""
    vectors = support.vectors_left(state, state.header[layout.FIXED] & ~(flips >> state.machine.lane_bits))
    is_large, sparseness = vectors > state.machine.tile_vectors, state.vectors // vectors
    is_busy = (state.header[layout.QUEUED] >= _MIN_PLANNED_GATES) & (sparseness <= _MAX_PLANNED_SPARSITY)
    return k.select(is_large, sparseness <= _MAX_TILED_SPARSITY, is_busy)


def _one_by_one(state: State, sums: Pointer) -> None:
    placed, tile = k.allocate(PLACED_WORDS, torch.int64), Tile.describe(state.halves[0].start, state.vectors)
    with k.loop(state.header[layout.QUEUED]) as number:
        entry = state.queue + number * ENTRY_WORDS
        placed[tiles.ENTRY] = entry.address
        for word in range(layout.MASKS):
            placed[word] = (entry[word] & ~layout.ONE) >> state.machine.lane_bits
        for word in _FLIPS:
            placed[tiles.LANE_FLIP + word] = entry[word] & (state.machine.lanes - 1)
        if state.machine.halves == 1:
            support.free_bits(state, _flips(entry))
            tile[tiles.FIXED], tile[tiles.FIXED_VALUES] = state.header[layout.FIXED], state.header[layout.FIXED_VALUES]
        sweep_gate(state.machine, tile, placed, sums + entry[layout.SLOT] * ENTRIES)
        if state.machine.halves == 1:
            support.note_collapse(state, entry)


@k.function
def flush(machine: Machine, header: Pointer, sums: Pointer) -> None:
    """Apply the queued gates. For a pair, each one's sums go to its slot in `sums`."""
    state = State(machine, header)
    if machine.halves == 1:
        with k.when(header[layout.IS_BLANK] != 0):
            write_start(state)
    if machine.plans:
        with k.when(_is_worth_planning(state, flips := _all_flips(state))):
            support.free_bits(state, flips)
            _in_passes(machine, header, sums)
    with k.otherwise() if machine.plans else contextlib.nullcontext():
        _one_by_one(state, sums)
    header[layout.QUEUED] = 0
    with k.loop(header[layout.QUBITS]) as wire:
        header[layout.LATEST + wire], header[layout.DEPTHS + wire] = -1, 0
