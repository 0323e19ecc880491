"""Emptying the queue in few passes over memory.

A pass takes gates whose flips span a subspace small enough for the cache. Each coset of that subspace is a tile,
which is copied out, swept by all those gates and copied back. This is planned at run time, so wires known only then,
loops and branches gain as much as a fixed circuit.
"""

from __future__ import annotations

import itertools

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.native import state as layout
from dialects.quantum.native.state import (
    ENTRY_WORDS,
    MOST_QUEUED,
    Amplitudes,
    Machine,
    State,
    parity,
    summed_in_shares,
)
from dialects.quantum.native.sweeps import sweep_gate
from dialects.quantum.schedule import ENTRIES

_FLIPS = (layout.FLIP, layout.SECOND_FLIP)
_SIGNS = (layout.SIGN, *range(layout.CONTROLS, layout.CONTROLS + layout.MOST_CONTROLS))
_LOCAL_WORDS = (
    layout.MATRIX
)  # A planned gate mirrors the first words of its entry, with its place in the queue as SLOT.
_MOST_SKIPPED = 40
_CACHE_LINE = 64


def _tile_bits(machine: Machine) -> int:
    return machine.tile_vectors.bit_length() - 1


class _Basis:
    """A subspace of vector indices in reduced echelon form: each member alone has its pivot bit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.members, self.pivots, self.rank = (
            k.allocate(size, torch.int64),
            k.allocate(size, torch.int64),
            k.variable(0),
        )

    def include(self, index: Value) -> Value:
        """Whether `index` is in the subspace, after growing that if there is room."""
        rest = k.variable(index)
        with k.loop(self.rank.get()) as j:
            rest.set(rest ^ k.select(index & self.pivots[j] != 0, self.members[j], 0))
        has_room = self.rank < self.size
        with k.when((rest != 0) & has_room):
            pivot = 1 << (63 - k.unary("ctlz", rest))
            with k.loop(self.rank.get()) as j:
                self.members[j] ^= k.select(self.members[j] & pivot != 0, rest, 0)
            self.members[self.rank], self.pivots[self.rank] = rest, pivot
            self.rank.set(self.rank + 1)
        return (rest == 0) | has_room

    def local_flip(self, flip: Value) -> Value:
        return sum((flip & self.pivots[j] != 0).to(torch.int64) << j for j in range(self.size))  # type: ignore[return-value]

    def local_sign(self, sign: Value) -> Value:
        return sum(parity(sign & self.members[j]) << j for j in range(self.size))  # type: ignore[return-value]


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
    plan: Pointer,
    planned: Value,
    offsets: Pointer,
    pivots: Value,
) -> None:
    state, size = State(machine, header), 1 << _tile_bits(machine)
    tile = Amplitudes(machine, k.allocate(2 * machine.lanes * size * machine.halves, machine.real))
    # A tile's first vector has no pivot bit, so the tile's number is spread over the other bits.
    base, left = k.variable(start), k.variable(pivots)
    with k.repeat_while(lambda: left != 0):
        base.set(base + (base & -(left & -left)))
        left.set(left & (left - 1))
    # The next tile is scattered, so the processor would not fetch its cache lines by itself.
    starts = range(0, 2 * machine.tuning.vector_bytes, _CACHE_LINE)
    lines = size * len(starts) * machine.halves
    ahead = k.allocate(lines + size, torch.int64)
    with k.loop(lines, lines + size) as j:
        ahead[j] = header.address
    with k.loop(start, stop):
        following = ((base | pivots) + 1) & ~pivots
        with k.loop(size) as j:
            for place, (half, line) in enumerate(itertools.product(state.halves, starts)):
                ahead[j * (lines // size) + place] = half.vector(following ^ offsets[j]).address + line
        for number, half in enumerate(state.halves):
            with k.loop(size) as j:
                tile.store(j + number * size, half.load(base ^ offsets[j]))
        with k.loop(planned) as position:
            local = plan + position * _LOCAL_WORDS
            entry = state.queue + local[layout.SLOT] * ENTRY_WORDS
            sweep_gate(
                machine,
                entry,
                local,
                tile.start,
                size,
                base,
                ahead + k.minimum(position * (size // 2), lines),
                sums + position * ENTRIES,
            )
        for number, half in enumerate(state.halves):
            with k.loop(size) as j:
                half.store(base ^ offsets[j], tile.load(j + number * size))
        base.set(following)


def _plan(state: State, basis: _Basis, pending: Pointer, count: k.Variable, plan: Pointer) -> Value:
    """Move gates from `pending` to `plan`, as long as they fit `basis` and can overtake those left behind."""
    planned, skipped = k.variable(0), k.variable(0)
    with k.loop(count.get()) as position:
        number = pending[position]
        entry = state.queue + number * ENTRY_WORDS
        is_free, other = k.variable(skipped < _MOST_SKIPPED), k.variable(skipped.get())
        with k.repeat_while(lambda: is_free & (other > 0)):
            other.set(other - 1)
            is_free.set(~_must_keep_order(state.queue + pending[other] * ENTRY_WORDS, entry))
        for word in _FLIPS:
            with k.when(is_free):
                is_free.set(basis.include(entry[word] >> state.machine.lane_bits))
        with k.when(is_free):
            plan[planned * _LOCAL_WORDS + layout.SLOT] = number
            planned.set(planned + 1)
        with k.otherwise():
            pending[skipped] = number
            skipped.set(skipped + 1)
    count.set(skipped)
    return planned.get()


def _one_pass(state: State, pending: Pointer, count: k.Variable, sums: Pointer) -> None:
    machine, bits = state.machine, _tile_bits(state.machine)
    basis, plan = _Basis(bits), k.allocate(MOST_QUEUED * _LOCAL_WORDS, torch.int64)
    run_bits = min((machine.tuning.run // (2 * machine.tuning.vector_bytes)).bit_length() - 1, bits - len(_FLIPS))
    with k.loop(max(run_bits, 0)) as bit:
        basis.include(1 << bit)
    planned = _plan(state, basis, pending, count, plan)
    with k.loop(bits) as bit:
        basis.include(1 << bit)
    offsets, pivots = k.allocate(1 << bits, torch.int64), k.variable(0)
    offsets[0] = 0
    with k.loop(bits) as bit:
        pivots.set(pivots | basis.pivots[bit])
        with k.loop(1 << bit) as j:
            offsets[j + (1 << bit)] = offsets[j] ^ basis.members[bit]
    with k.loop(planned) as position:
        local = plan + position * _LOCAL_WORDS
        entry = state.queue + local[layout.SLOT] * ENTRY_WORDS
        for word in _FLIPS:
            local[word] = basis.local_flip(entry[word] >> machine.lane_bits)
        for word in _SIGNS:
            local[word] = basis.local_sign(entry[word] >> machine.lane_bits)
    width, found = planned * (ENTRIES * (machine.halves - 1)), k.allocate(MOST_QUEUED * ENTRIES, torch.float64)
    with k.loop(width) as j:
        found[j] = 0.0
    arguments = machine, state.header, plan, planned, offsets, pivots
    summed_in_shares(state.vectors >> bits, found, width, _sweep_tiles, *arguments, is_threaded=state.is_tiled)
    with k.loop(width) as j:
        entry = state.queue + plan[j // ENTRIES * _LOCAL_WORDS + layout.SLOT] * ENTRY_WORDS
        sums[entry[layout.SLOT] * ENTRIES + j % ENTRIES] = found[j]


@k.function
def flush(machine: Machine, header: Pointer, sums: Pointer) -> None:
    """Apply the queued gates. For a pair, each one's sums go to its slot in `sums`."""
    state = State(machine, header)
    with k.when(~state.is_tiled):
        local, nothing = k.allocate(_LOCAL_WORDS, torch.int64), k.allocate(machine.tile_vectors, torch.int64)
        with k.loop(state.vectors) as j:
            nothing[j] = header.address
        with k.loop(header[layout.QUEUED]) as number:
            entry = state.queue + number * ENTRY_WORDS
            for word in (*_FLIPS, *_SIGNS):
                local[word] = entry[word] >> machine.lane_bits
            sweep_gate(
                machine,
                entry,
                local,
                state.halves[0].start,
                state.vectors,
                0,
                nothing,
                sums + entry[layout.SLOT] * ENTRIES,
            )
    with k.otherwise():
        pending, count = k.allocate(MOST_QUEUED, torch.int64), k.variable(header[layout.QUEUED])
        with k.loop(count.get()) as number:
            pending[number] = number
        with k.repeat_while(lambda: count > 0):
            _one_pass(state, pending, count, sums)
    header[layout.QUEUED] = 0
    with k.loop(header[layout.QUBITS]) as wire:
        header[layout.LATEST + wire] = -1
